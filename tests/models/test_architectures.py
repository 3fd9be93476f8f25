"""An architecture is one self-contained module."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch

import lymphoseg as ls
from lymphoseg.data.samples import AnnotatedImage
from lymphoseg.data.synthetic import generate_field
from lymphoseg.models import architectures
from lymphoseg.models.architectures import base
from lymphoseg.models.architectures.maskrcnn import _convert_detections, _convert_labels_to_target
from lymphoseg.models.model import build_network
from lymphoseg.models.recipes import GEOMETRY_ONLY, RECIPES, Recipe, override_recipe
from lymphoseg.training.trainer import fit_model

TOY_MODULE = """
import torch
from lymphoseg.models.networks import Network, Outputs
from lymphoseg.models.architectures.base import Architecture, register_architecture

class ToyNetwork(Network):
    def __init__(self, kernel_size):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 1, kernel_size, padding="same")

    def forward(self, images):
        return Outputs(foreground=self.conv(images))

@register_architecture
class Toy(Architecture, frozen=True, tag="toy"):
    kernel_size: int = 5

    def build_network(self, recipe):
        return ToyNetwork(self.kernel_size)

    def compute_targets(self, foreground, instances, recipe):
        return {"sign": 2 * foreground - 1}

    def compute_loss(self, outputs, targets):
        return torch.nn.functional.soft_margin_loss(outputs.foreground.float(), targets["sign"])
"""


@pytest.fixture
def toy_module(tmp_path, monkeypatch):
    """Add a module to the architectures package without importing it."""
    (tmp_path / "toy.py").write_text(TOY_MODULE)
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    monkeypatch.setattr(base, "_ARCHITECTURES", dict(base._ARCHITECTURES))
    yield
    sys.modules.pop(f"{architectures.__name__}.toy", None)


@pytest.mark.usefixtures("toy_module")
def test_new_module_is_discovered_trained_saved_and_used(tmp_path):
    fields = {
        "name": "toy",
        "network": {"type": "toy", "kernel_size": 3},
        "augmentation": msgspec.to_builtins(GEOMETRY_ONLY),
        "schedule": {"steps": 40, "steps_per_epoch": 40, "batch": 2, "crop": 48, "learning_rate": 0.1},
    }
    training, validation, test = (
        AnnotatedImage(f"P{seed}", *generate_field(seed, (96, 96)), True, 0.25) for seed in range(3)
    )
    model, _ = fit_model(msgspec.convert(fields, Recipe), [training], [validation], tmp_path / "checkpoint")
    model.save(tmp_path / "model")
    loaded = ls.load_model(tmp_path / "model")
    assert loaded.recipe.network.kernel_size == 3
    assert ls.evaluate(test.labels, ls.segment(test.pixels, model=loaded).labels)["dice"] > 0.8


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"type": "vit"}, "unknown network type 'vit'.*resnet"),
        ({"depth": 3}, "key 'type'"),
        ("unet", "key 'type'"),
        ({"type": "unet", "depth": 99}, "depth"),
        ({"type": "unet", "encoder": "x"}, "unknown field `encoder`"),
    ],
)
def test_invalid_network_settings_are_rejected(network, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert({"name": "invalid", "network": network}, Recipe)


def test_builtin_tag_cannot_be_replaced():
    @base.register_architecture
    class Duplicate(base.Architecture, frozen=True, tag="resnet"):
        pass

    assert base.get_architecture("resnet") is type(RECIPES["default"].network)


def test_loading_default_model_imports_no_slow_library():
    program = "import sys, lymphoseg; lymphoseg.load_model(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"segmentation_models_pytorch", "torchvision", "numba"} & set(modules)


def count_million_parameters(module):
    return round(sum(parameter.numel() for parameter in module.parameters()) / 1e6, 1)


def test_deeplab_parameter_counts():
    with torch.device("meta"):
        paper_network = build_network(RECIPES["deeplabv3"])
        small_network = build_network(RECIPES["deeplabv3-small"])
    assert count_million_parameters(paper_network.layers.encoder) == 63.8
    assert count_million_parameters(paper_network) == 69.5
    assert count_million_parameters(small_network) == 1.4
    assert small_network(torch.empty(2, 3, 64, 64, device="meta")).foreground.shape == (2, 1, 64, 64)


def test_unetplusplus_output_has_input_size():
    network = {"type": "unet++", "encoder": "tu-resnet18.tv_in1k", "depth": 3}
    recipe = msgspec.convert({"name": "small", "network": network}, Recipe)
    assert build_network(recipe)(torch.rand(2, 3, 32, 40)).foreground.shape == (2, 1, 32, 40)


@pytest.mark.parametrize("encoder", ["tu-efficientnet_b0.ra_in1k", "tu-mobilenetv3_large_100.ra_in1k"])
def test_depthwise_gradients_equal_those_of_torch(encoder):
    torch.manual_seed(0)
    network = build_network(override_recipe(RECIPES["deeplabv3"], {"network.encoder": encoder}))
    layers = [layer for layer in network.modules() if type(layer).__name__ == "_DepthwiseConv2d"]
    assert {(2, 1), (1, 2)} <= {(layer.stride[0], layer.dilation[0]) for layer in layers}
    for layer in layers:
        inputs = torch.randn(2, layer.in_channels, 7, 10, requires_grad=True)
        outputs = layer.train()(inputs)
        expected_outputs = layer.eval()(inputs)
        output_gradient = torch.randn_like(outputs)
        torch.testing.assert_close(outputs, expected_outputs)
        torch.testing.assert_close(
            torch.autograd.grad(outputs, (inputs, layer.weight), output_gradient),
            torch.autograd.grad(expected_outputs, (inputs, layer.weight), output_gradient),
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize("margin", [0, 2])
def test_mask_rcnn_paints_its_training_target_without_a_shift(margin):
    from torchvision.models.detection.roi_heads import project_masks_on_boxes

    labels = torch.zeros(32, 32)
    labels[8:20, 11:17] = 1
    target = _convert_labels_to_target(labels)
    boxes = target["boxes"] + margin * torch.tensor([-1, -1, 1, 1])
    masks = project_masks_on_boxes(target["masks"].float(), boxes, torch.zeros(1, dtype=torch.long), 28)
    candidates = _convert_detections({"boxes": boxes, "masks": masks[:, None], "scores": torch.ones(1)})
    np.testing.assert_array_equal(candidates.paint((32, 32)), labels)
