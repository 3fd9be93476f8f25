"""Files written by release 0.1.0 open without loss and give that release's outputs.

These tests use only the user-facing interface, so a refactoring must not require changes to them.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
import tifffile

import lymphoseg as ls
from lymphoseg.models.recipes import load_recipe

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"
ORIGINAL_DIRECTORY = "/data/lab"
MODEL_NAMES = ["stardist-unet", "foreground-unet"]
RECIPE_PATHS = sorted((FIXTURE_DIRECTORY / "recipes").glob("*.json"))

# On another processor, float32 rounding can move a boundary pixel, which is 0.3% of a nucleus.
INFERENCE_TOLERANCE = 0.02


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Work in a copy of the fixtures, whose summaries refer to the copied inputs."""
    directory = tmp_path.resolve() / "lab"
    shutil.copytree(FIXTURE_DIRECTORY, directory)
    for path in directory.rglob("summary.csv"):
        path.write_text(path.read_text("utf-8").replace(ORIGINAL_DIRECTORY, str(directory)), "utf-8")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("LYMPHOSEG_PRECISION", "float32")


def count_leaf_values(value):
    """Return the multiset of scalars in nested containers, with booleans distinct from 0 and 1."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(count_leaf_values, value), Counter())
    return Counter([(value, isinstance(value, bool))])


def assert_no_value_lost(recipe, stored_fields):
    """Compare values only, because a migration may rename keys."""
    missing_values = count_leaf_values(stored_fields) - count_leaf_values(msgspec.to_builtins(recipe))
    assert not missing_values


def assert_table_matches(actual, expected_path, tolerance=1e-6, columns=None):
    """Compare `columns`, by default all stored ones. `actual` may have additional columns."""
    expected = pd.read_csv(expected_path, usecols=columns)
    pd.testing.assert_frame_equal(
        actual[expected.columns], expected, check_dtype=False, rtol=tolerance, atol=tolerance
    )


def assert_labels_match(actual, expected_path):
    expected = tifffile.imread(expected_path)
    scores = ls.evaluate(expected, actual)
    assert expected.max() > 0
    assert scores["f1"] == 1
    assert scores["pq"] > 1 - INFERENCE_TOLERANCE


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_gives_stored_labels_and_measurements(name):
    nuclei = ls.segment("cohort/images/P1.png", mpp=0.25, model=ls.load_model(name))
    assert_labels_match(nuclei.labels, f"expected/{name}.labels.tif")
    assert_table_matches(nuclei.table(), f"expected/{name}.nuclei.csv", INFERENCE_TOLERANCE)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_retains_recipe_values(name):
    description = json.loads(Path(name, "model.json").read_text("utf-8"))
    assert_no_value_lost(ls.load_model(name).recipe, description["recipe"])


@pytest.mark.parametrize("path", RECIPE_PATHS, ids=lambda path: path.stem)
def test_recipe_file_retains_values(path):
    assert_no_value_lost(load_recipe(str(path)), json.loads(path.read_text("utf-8")))


def test_model_retains_training_fingerprints(run_command, run_failing_command):
    run_command("segment", "training/cohort.csv", "--model", "stardist-unet", "--out", "results")
    assert "patient" in run_failing_command(
        "evaluate", "training/cohort.csv", "results", "--out", "scores.csv"
    )


def test_results_retain_training_fingerprints(run_failing_command):
    assert "patient" in run_failing_command(
        "evaluate", "training/cohort.csv", "training/segmented", "--out", "scores.csv"
    )


def test_translator_gives_stored_image(run_command):
    run_command(
        "translate", "cohort/images/P2.png", "--mpp", 0.25, "--model", "translator", "--out", "translated"
    )
    actual = tifffile.imread("translated/P2.translated.tif").astype(int)
    expected = tifffile.imread("expected/P2.translated.tif").astype(int)
    assert np.abs(actual - expected).mean() < 0.1


def test_slide_classifier_gives_stored_diagnoses(run_command):
    run_command(
        "classify", "cohort/frozen", "--mpp", 0.25, "--model", "slide-classifier", "--out", "diagnoses.csv"
    )
    assert_table_matches(pd.read_csv("diagnoses.csv"), "expected/diagnoses.csv", INFERENCE_TOLERANCE)


def test_cell_classifier_gives_stored_types(run_command):
    run_command(
        "screen", "cohort/smears", "--model", "cell-classifier", "--flag", "lobed", "--out", "cells.csv"
    )
    # The measurement columns depend on the bundled segmenter, which may be retrained.
    columns = ["image", "flagged", "cell_type", "flag_probability", "seen_in_training"]
    assert_table_matches(pd.read_csv("cells.csv"), "expected/cells.csv", 0.05, columns)


def test_cohort_table_is_valid_and_gives_stored_measurements(run_command):
    run_command("cohort", "cohort/cohort.csv")
    run_command("measure", "cohort/cohort.csv", "--out", "results")
    for path in Path("measured").glob("*.csv"):
        assert_table_matches(pd.read_csv(Path("results", path.name)), path)


def test_cohort_table_retains_every_column():
    stored = pd.read_csv("cohort/cohort.csv", dtype=str, keep_default_na=False).drop(columns="mpp")
    table = ls.Cohort.read("cohort/cohort.csv").table
    assert table[stored.columns].to_dict("list") == stored.to_dict("list")


def test_evaluate_reads_stored_results(run_command):
    run_command("evaluate", "cohort/test.csv", "segmented", "--failures", "--out", "scores.csv")
    assert_table_matches(pd.read_csv("scores.csv"), "expected/scores.csv")


def test_compare_reads_stored_scores(run_command):
    run_command("compare", "expected/comparison-scores.csv", "--out", "tests.csv")
    assert_table_matches(pd.read_csv("tests.csv"), "expected/comparison.csv")


def test_measure_reads_stored_results(run_command):
    run_command("measure", "segmented", "--mpp", 0.25, "--out", "results")
    for name in ("P1", "P2", "P3"):
        actual = pd.read_csv(f"results/{name}.nuclei.csv")
        assert_table_matches(actual, f"segmented/{name}.nuclei.csv", columns=["id", "area_um2"])


@pytest.mark.parametrize("directory", ["segmented", "measured"])
def test_prognosis_reads_stored_results(run_command, directory):
    options = ["--time", "time", "--event", "event", "--horizon", 250, "--measurements", directory]
    run_command("prognosis", "cohort/cases.csv", *options, "--out", "prognosis")
    assert_table_matches(pd.read_csv("prognosis/tests.csv"), f"expected/prognosis-{directory}.csv")


@pytest.mark.parametrize("directory", ["segmented", "measured"])
def test_analyze_reads_stored_results(run_command, directory):
    run_command("analyze", directory, "--out", "analysis")
    expected = pd.read_csv(f"{directory}/summary.csv")
    assert len(pd.read_parquet("analysis/nuclei.parquet")) == expected.nuclei.sum()


def test_segment_rerun_reuses_stored_names(run_command):
    stored_directory = FIXTURE_DIRECTORY / "segmented"
    run_command("segment", "cohort/test.csv", "--model", "stardist-unet", "--tile", 128, "--out", "segmented")
    for pattern in ("*.tif", "*.csv", "*.geojson", "*.png", "*.html"):
        names = {path.name for path in Path("segmented").glob(pattern)}
        assert names == {path.name for path in stored_directory.glob(pattern)}
    for path in stored_directory.glob("*.labels.tif"):
        assert_labels_match(tifffile.imread(Path("segmented", path.name)), path)
    columns = ["name", "patient", "preparation", "mpp", "model", "nuclei", "mean_area_um2", "tissue_mm2"]
    summary = pd.read_csv("segmented/summary.csv")
    assert_table_matches(summary, stored_directory / "summary.csv", INFERENCE_TOLERANCE, columns)


def test_segment_appends_to_stored_results(run_command):
    shutil.copy("segmented/summary.csv", "stored-summary.csv")
    run_command(
        "segment", "cohort/images/P5.png", "--mpp", 0.25, "--model", "stardist-unet", "--out", "segmented"
    )
    summary = pd.read_csv("segmented/summary.csv")
    assert summary.name.tolist() == ["P1", "P2", "P3", "P5"]
    assert_table_matches(summary.head(3), "stored-summary.csv")


@pytest.mark.parametrize(
    ("study", "expected_text"),
    [("cryo-ffpe", ["fold 3.1", "70% repeat 2", "35% repeat 2"]), ("frozen-to-paraffin", ["translator"])],
)
@pytest.mark.usefixtures("in_process_notebooks")
def test_settings_file_defines_profile(run_command, monkeypatch, study, expected_text):
    monkeypatch.setenv("LYMPHOSEG_SETTINGS", str(Path("settings.ini").resolve()))
    output = run_command("reproduce", study, "--profile", "lab", "--dry-run")
    for text in expected_text:
        assert text in output
