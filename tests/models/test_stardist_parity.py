"Our StarDist against the `stardist` package."

import json
import shutil

import numpy as np
import pytest
import stardist
import torch

import lymphoseg as ls
from lymphoseg.data.synthetic import generate_field
from lymphoseg.inference.backends import StarDistBackend
from lymphoseg.instances.polygons import Polygons, rasterize_polygons, suppress_polygons
from lymphoseg.instances.targets import compute_object_probability, compute_ray_lengths
from lymphoseg.models.model import load_network
from lymphoseg.models.registry import load_converted_model


@pytest.fixture(scope="module")
def labels():
    labels = generate_field(0, (150, 170))[1]
    shifted = np.roll(labels, (9, 13), (0, 1))
    return np.where(labels, labels, np.where(shifted, shifted + labels.max(), 0)).astype(np.int32)


@pytest.mark.parametrize(("ray_count", "grid"), [(32, (1, 1)), (8, (2, 4)), (64, (2, 2))])
def test_ray_targets_match(labels, ray_count, grid):
    np.testing.assert_allclose(
        compute_ray_lengths(labels, ray_count, grid),
        stardist.star_dist(labels, ray_count, grid=grid),
        atol=1e-3,
    )


def test_probability_targets_match(labels):
    np.testing.assert_allclose(compute_object_probability(labels), stardist.edt_prob(labels), atol=1e-6)


@pytest.mark.parametrize("overlap", [0.2, 0.4, 0.7])
def test_suppression_and_rasterization_match(overlap):
    rng = np.random.default_rng(0)
    labels = generate_field(0, (300, 300))[1]
    probability = compute_object_probability(labels) * rng.uniform(0.9, 1, labels.shape).astype(np.float32)
    points = np.argwhere(probability > 0.5)
    lengths = compute_ray_lengths(labels)[*points.T] * np.float32(1.2)
    scores = probability[*points.T]
    expected_points, expected_scores, expected_lengths, _ = stardist.nms.non_maximum_suppression_sparse(
        lengths, scores, points, nms_thresh=overlap
    )
    expected = stardist.polygons_to_label(expected_lengths, expected_points, labels.shape, expected_scores)
    actual = rasterize_polygons(
        suppress_polygons(Polygons(points.astype(np.float32), lengths, scores), labels.shape, overlap),
        labels.shape,
    )
    assert ls.evaluate(expected, actual, match_iou=0.9)["f1"] >= 0.99


def test_segmentations_match(public_test_fields, keras_stardist):
    model = ls.load_model(keras_stardist)
    reference = StarDistBackend(keras_stardist)
    crops = [image.pixels[:384, :384] for image in public_test_fields]
    f1_scores = [
        ls.evaluate(reference(pixels)[0], ls.segment(pixels, model=model).labels, match_iou=0.8)["f1"]
        for pixels in crops
    ]
    assert np.mean(f1_scores) >= 0.98


def test_converted_copy_is_reused_until_the_model_changes(keras_stardist, tmp_path, monkeypatch):
    directory = shutil.copytree(keras_stardist, tmp_path / "lab model", copy_function=shutil.copyfile)
    expected = load_converted_model(directory)
    with monkeypatch.context() as patch:
        patch.setattr("lymphoseg.models.keras.import_stardist", None)
        model = load_converted_model(directory)
    assert (model.name, model.checksum, model.has_current_graph) == ("lab model", expected.checksum, True)
    (directory / "thresholds.json").write_text('{"prob": 0.77}')
    assert load_converted_model(directory).thresholds.probability == 0.77


def test_reference_flag_runs_stardist_backend(field, keras_stardist, tmp_path, run_command):
    run_command("segment", field, "--model", keras_stardist, "--reference", "--out", tmp_path / "out")
    assert "keras-stardist (stardist)" in (tmp_path / "out" / "summary.csv").read_text()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "settings",
    [
        {"n_channel_in": 1, "grid": (1, 1), "n_rays": 8},
        {"grid": (2, 4), "unet_batch_norm": True, "unet_dropout": 0.2},
        {"grid": (4, 4), "unet_kernel_size": (5, 2), "unet_pool": (2, 3), "unet_n_conv_per_depth": 3},
        {
            "net_conv_after_unet": 0,
            "unet_n_conv_per_depth": 1,
            "unet_activation": "elu",
            "unet_last_activation": "tanh",
        },
        {"n_classes": 2, "unet_prefix": "u_", "unet_expansion": 1.5, "unet_activation": "leaky_relu"},
    ],
)
def test_imported_unet_outputs_match_keras(tmp_path, settings):
    from stardist.models import Config2D, StarDist2D

    config = Config2D(
        **{"n_channel_in": 3, "unet_n_depth": 2, "unet_n_filter_base": 4, "net_conv_after_unet": 8} | settings
    )
    keras = StarDist2D(config, "model", str(tmp_path)).keras_model
    rng = np.random.default_rng(0)
    keras.set_weights([weights + rng.uniform(0, 0.03, weights.shape) for weights in keras.get_weights()])
    keras.save_weights(str(tmp_path / "model" / "weights_last.h5"))
    images = rng.random((1, 96, 144, config.n_channel_in), np.float32)
    model = ls.load_model(tmp_path / "model")
    with torch.no_grad():
        logits, rays, *_ = load_network(model.recipe, model.weights).eval()(
            torch.from_numpy(images).permute(0, 3, 1, 2)
        )
    for actual, expected in zip((logits.sigmoid(), rays), keras(images), strict=False):
        np.testing.assert_allclose(actual.permute(0, 2, 3, 1), expected, rtol=1e-3, atol=1e-4)
    assert ls.segment(images[0], model=model).labels.shape == (96, 144)
    (tmp_path / "model" / "weights_last.h5").unlink()
    with pytest.warns(UserWarning, match="Keras 3"):
        keras.save_weights(str(tmp_path / "model" / "weights_best.weights.h5"))
    torch.testing.assert_close(ls.load_model(tmp_path / "model").weights, model.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_dim": 3}, "3D"),
        ({"n_rays": 16}, "has shape .* but config.json describes"),
        ({"unet_n_depth": 2}, "layers"),
        ({"n_channel_in": 5}, "5 channels"),
    ],
)
def test_unsupported_configuration_is_rejected(tmp_path, keras_stardist, overrides, message):
    shutil.copy(keras_stardist / "weights_best.h5", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((keras_stardist / "config.json").read_text()) | overrides)
    )
    with pytest.raises(ls.InputError, match=message):
        ls.load_model(tmp_path)
