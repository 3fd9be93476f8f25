import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from skimage.segmentation import expand_labels

import lymphoseg as ls
from lymphoseg.data.samples import AnnotatedImage
from lymphoseg.data.splits import select_holdout
from lymphoseg.data.synthetic import generate_field
from lymphoseg.io.labels import write_labels
from lymphoseg.models.architectures.resnet import ResNet
from lymphoseg.models.architectures.unet import UNet
from lymphoseg.models.model import Thresholds, build_network
from lymphoseg.models.recipes import GEOMETRY_ONLY, Recipe, Schedule, override_recipe
from lymphoseg.training import trainer
from lymphoseg.training.annotator_bias import BIAS_MODULE_NAME

TINY_UNET = UNet(depth=1, filters=8, features=16)
UNTRAINED_RESNET = ResNet(pretrained=False)


def create_recipe(step_count=4, network=TINY_UNET, **fields):
    """Return a recipe of two epochs."""
    schedule = Schedule(
        steps=step_count, steps_per_epoch=step_count // 2, batch=4, crop=64, learning_rate=5e-3
    )
    return Recipe("tiny", network, schedule=schedule, **fields)


def write_recipe(recipe, directory):
    path = directory / "recipe.json"
    path.write_bytes(msgspec.json.encode(recipe))
    return path


def set_cohort_columns(cohort, **columns):
    cohort.table.assign(**columns).to_csv(cohort.path, index=False)


def interrupt_third_step(step, _):
    if step == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "recipe",
    [
        create_recipe(200, augmentation=GEOMETRY_ONLY, rays=16, scaling="percentile"),
        create_recipe(80, UNTRAINED_RESNET, grid=(4, 4), mpp=0.3),
    ],
)
def test_trained_model_segments_nuclei(cohort, tmp_path, run_command, recipe):
    model_directory = tmp_path / "model"
    run_command("train", cohort.path, "--recipe", write_recipe(recipe, tmp_path), "--out", model_directory)
    assert sorted(path.name for path in model_directory.glob("[!.]*")) == [
        "history.csv",
        "int8.onnx",
        "model.json",
        "validation.csv",
        "weights.safetensors",
    ]
    pixels, labels = generate_field(99, (200, 200))
    assert ls.evaluate(labels, ls.segment(pixels, 0.25, model_directory).labels)["f1"] > 0.8


@pytest.mark.parametrize(
    ("network", "overrides"),
    [
        (TINY_UNET, {}),
        (UNTRAINED_RESNET, {}),
        (TINY_UNET, {"schedule.muon": True, "align": True}),
        (UNTRAINED_RESNET, {"schedule.muon": True, "habits": True}),
    ],
)
@pytest.mark.usefixtures("coarse_tuning")
def test_interrupted_run_resumes_to_identical_weights(cohort, tmp_path, network, overrides):
    recipe = override_recipe(
        create_recipe(network=network), overrides | {"schedule.batch": 2, "schedule.crop": 32}
    )
    complete_directory = tmp_path / "complete"
    resumed_directory = tmp_path / "resumed"
    expected = ls.train(cohort, complete_directory, recipe)
    with pytest.raises(KeyboardInterrupt):
        ls.train(cohort, resumed_directory, recipe, on_step=interrupt_third_step)
    with pytest.raises(ls.InputError, match="not a model directory"):
        ls.load_model(resumed_directory)
    with pytest.raises(ls.InputError, match="other data or settings"):
        ls.train(cohort, resumed_directory, create_recipe(6))
    steps = []
    resumed = ls.train(cohort, resumed_directory, recipe, on_step=lambda step, _: steps.append(step))
    assert steps == [3, 4]
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)
    expected_losses = pd.read_csv(complete_directory / "history.csv").loss.tolist()
    assert pd.read_csv(resumed_directory / "history.csv").loss.tolist() == expected_losses


@pytest.mark.usefixtures("coarse_tuning")
def test_command_resumes_run_started_from_python(cohort, tmp_path, run_command):
    recipe = create_recipe()
    with pytest.raises(KeyboardInterrupt):
        ls.train(cohort, tmp_path / "model", recipe, on_step=interrupt_third_step)
    run_command("train", cohort.path, "--recipe", write_recipe(recipe, tmp_path), "--out", tmp_path / "model")
    assert pd.read_csv(tmp_path / "model" / "history.csv").step.tolist() == [2, 4]


def test_cross_validation_tunes_thresholds_on_held_out_patients(cohort, tmp_path, monkeypatch):
    training_patients = []
    held_out_patients = []
    fit_weights = trainer.fit_weights

    def record_training(recipe, training, *arguments, **options):
        training_patients.append({image.patient for image in training})
        return fit_weights(recipe, training, *arguments, **options)

    def record_tuning(folds):
        held_out_patients.extend({image.patient for image in images} for _, images in folds)
        return Thresholds(0.77)

    monkeypatch.setattr(trainer, "fit_weights", record_training)
    monkeypatch.setattr(trainer, "tune_thresholds", record_tuning)
    set_cohort_columns(cohort, split=["train"] * 6 + ["test"] * 2)
    ls.train(cohort.path, tmp_path / "model", create_recipe(), folds=3)
    assert ls.load_model(tmp_path / "model").thresholds.probability == 0.77
    assert sorted(patient for patients in held_out_patients for patient in patients) == ["S1", "S2", "S3"]
    assert training_patients == [{"S1", "S2", "S3"} - patients for patients in held_out_patients]
    assert not list((tmp_path / "model").glob("checkpoint*"))


@pytest.mark.usefixtures("coarse_tuning")
def test_evaluation_rejects_training_patients_and_accepts_test_patients(
    cohort, tmp_path, run_command, run_failing_command
):
    set_cohort_columns(cohort, split=["train"] * 4 + ["validation"] * 2 + ["test"] * 2)
    model_directory = tmp_path / "model"
    assert set(ls.train(cohort.path, model_directory, create_recipe()).training_patients) == {
        "S1",
        "S2",
        "S3",
    }
    scores_path = tmp_path / "scores.csv"
    for split in ("train", "validation", "test"):
        run_command(
            "segment", cohort.path, "--split", split, "--model", model_directory, "--out", tmp_path / split
        )
    for split in ("train", "validation"):
        message = run_failing_command("evaluate", cohort.path, tmp_path / split, "--out", scores_path)
        assert "trained or tuned on this patient" in message
    run_command("evaluate", cohort.path, tmp_path / "test", "--out", scores_path)
    assert pd.read_csv(scores_path).patient.tolist() == ["S4", "S4"]

    # A new image of a training patient is rejected, by the patient's other images or by id alone.
    table = cohort.table.iloc[[0, 6, 7]].assign(patient="S1")
    table.to_csv(cohort.path, index=False)
    image_path = cohort.path.parent / table.image.iloc[0]
    run_command("segment", image_path, "--mpp", 0.25, "--out", tmp_path / "test")
    assert image_path.stem in (tmp_path / "test" / "summary.csv").read_text()
    assert "trained or tuned" in run_failing_command(
        "evaluate", cohort.path, tmp_path / "test", "--out", scores_path
    )
    table.iloc[1:].to_csv(cohort.path, index=False)
    assert "S1: the model was trained or tuned" in run_failing_command(
        "evaluate", cohort.path, tmp_path / "test", "--out", scores_path
    )
    table.iloc[1:].assign(patient="S9").to_csv(cohort.path, index=False)
    run_command("evaluate", cohort.path, tmp_path / "test", "--out", scores_path)


@given(
    st.lists(st.text("abcdef", min_size=1, max_size=2), min_size=2).filter(lambda ids: len(set(ids)) > 1),
    st.floats(0, 1),
    st.integers(0, 9),
)
def test_holdout_is_nonempty_proper_subset(patients, fraction, seed):
    assert set() < select_holdout(patients, fraction, seed) < set(patients)


def test_annotator_bias_is_learned_and_excluded_from_model(tmp_path):
    pixels, labels = generate_field(0, (128, 128))
    dilated = AnnotatedImage("A", pixels, expand_labels(labels, 3), True, 0.25)
    exact = AnnotatedImage("B", pixels, labels, True, 0.25)
    recipe = create_recipe(60, UNTRAINED_RESNET, grid=(4, 4), annotator_bias=True, augmentation=GEOMETRY_ONLY)
    model, _ = trainer.fit_weights(recipe, [dilated, exact], [exact], tmp_path / "checkpoint")
    offsets = load_file(tmp_path / "checkpoint")[f"network/{BIAS_MODULE_NAME}.offsets"]
    assert (offsets[0] - offsets[1]).min() > 0.2
    assert model.weights.keys() == build_network(recipe).state_dict().keys()


def test_failed_imagenet_download_stops_training(cohort, tmp_path, monkeypatch, run_failing_command):
    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    assert "ImageNet weights" in run_failing_command("train", cohort.path, "--out", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"patient": "one"}, [], "two patients"),
        ({"mpp": ""}, [], "pixel size is unknown"),
        ({"labels": "small.tif"}, [], "small.tif: shape (5, 5) differs"),
        ({"labels": "binary.tif"}, [], "binary.tif: the file is a binary mask"),
        ({"labels": "missing.tif"}, [], "missing.tif: no such file"),
        ({}, ["--validate-on", "S9"], "S9"),
        ({}, ["--recipe", "unet"], "unknown recipe 'unet'"),
        ({}, ["--folds", "5"], "cannot make 5 folds"),
        ({}, ["--folds", "2", "--recipe", "deeplabv3"], "no thresholds"),
        ({}, ["--rays", "2"], "rays"),
        ({}, ["--steps", "0"], "steps"),
        ({}, ["--grid", "8"], "grid of 2 or 4"),
    ],
)
def test_invalid_training_input_is_rejected(cohort, tmp_path, run_failing_command, columns, options, message):
    write_labels(cohort.path.parent / "small.tif", np.ones((5, 5), int))
    write_labels(cohort.path.parent / "binary.tif", generate_field(0)[1] > 0)
    set_cohort_columns(cohort, **columns)
    assert message in run_failing_command("train", cohort.path, "--out", tmp_path / "model", *options)
    assert not (tmp_path / "model").exists()


def test_existing_model_is_not_overwritten(cohort, tmp_path, run_failing_command):
    ls.load_model().save(tmp_path / "model")
    assert "already holds a model" in run_failing_command("train", cohort.path, "--out", tmp_path / "model")
