import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from conftest import write_small_outcome_cohort
from hypothesis import given
from hypothesis import strategies as st

import lymphoseg as ls
from lymphoseg.data.samples import Sample
from lymphoseg.data.synthetic import generate_cases
from lymphoseg.models.model import build_network
from lymphoseg.models.recipes import RECIPES, Recipe, Schedule, UNet, override_recipe
from lymphoseg.stats.prognosis import analyze_predictors, censor_at_horizon
from lymphoseg.studies.morphometry import find_regions, generate_disjoint_splits


@pytest.mark.usefixtures("in_process_notebooks", "blank_figures")
def test_smoke_profile_detects_only_the_simulated_effect(
    tmp_path, run_command, monkeypatch, override_smoke_profile
):
    monkeypatch.setenv("LYMPHOSEG_DATA", str(tmp_path))
    override_smoke_profile("morphometry_splits = 1")
    monkeypatch.setattr("lymphoseg.studies.morphometry.write_outcome_cohort", write_small_outcome_cohort)
    run_command("reproduce", "morphometry", "--profile", "smoke", "--arms", "unetplusplus", "--out", tmp_path)
    directory = tmp_path / "morphometry" / "smoke"
    assert all((directory / f"table-{number}.tex").exists() for number in range(1, 5))
    assert all((directory / f"figure-{number}.pdf").exists() for number in range(2, 7))
    assert "Synthetic" in (directory / "table-4.md").read_text()
    assert pd.read_csv(directory / "table-2.csv").f1.min() > 0.8
    assert list(tmp_path.glob("cache/*/tensorboard/events.*"))
    tests = pd.read_csv(directory / "all-numeric.csv").set_index(["endpoint", "test"])
    effect = tests.loc["tumour-specific", "sd_area_um2"]
    assert effect.auc_p_adjusted < 0.05
    assert effect.hr_low > 1

    measured = pd.read_csv(directory / "results" / "measured.csv")
    measured = measured.query("model == 'unetplusplus' and fold == 1 and regions == 'first'")
    null_cases = generate_cases(46, effect=0).set_index("patient")
    null_outcome = censor_at_horizon(null_cases.time, null_cases.cause == "tumour", 250)
    null_analysis = analyze_predictors(null_outcome, measured.set_index("patient").select_dtypes(float))
    assert null_analysis.numeric.auc_p_adjusted.min() > 0.05


@given(st.integers(3, 90), st.integers(0, 9))
def test_splits_have_disjoint_patients(patient_count, seed):
    splits = list(generate_disjoint_splits([f"P{number}" for number in range(patient_count)], 3, seed))
    partitions = [[split.training, split.validation, split.test] for split in splits]
    partitions.append([split.test for split in splits])
    for subsets in partitions:
        assert all(subsets)
        assert len(frozenset.union(*subsets)) == sum(map(len, subsets))


def test_full_size_unetplusplus_has_finite_gradients():
    recipe = RECIPES["unetplusplus"]
    network = build_network(recipe)
    assert sum(weights.numel() for weights in network.layers.encoder.parameters()) > 45e6
    images = torch.rand(2, 3, 32, 32)
    targets = {"foreground": (images[:, :1] > 0.5).float(), "weight": images[:, 1:2]}
    recipe.network.compute_loss(network(images), targets).backward()
    assert 0 < next(network.parameters()).grad.abs().sum() < np.inf


@pytest.mark.parametrize("annotator_bias", [False, True])
@pytest.mark.usefixtures("coarse_tuning")
def test_two_process_training_matches_single_process(cohort, tmp_path, monkeypatch, annotator_bias):
    monkeypatch.setenv("LYMPHOSEG_PRECISION", "float32")
    schedule = Schedule(steps=20, steps_per_epoch=10, batch=4, crop=64)
    recipe = Recipe("tiny", UNet(depth=1, filters=4, features=8), schedule=schedule)
    recipe = override_recipe(recipe, {"habits": annotator_bias})
    models = [ls.train(cohort, tmp_path / str(count), recipe, processes=count) for count in (1, 2)]
    torch.manual_seed(0)
    initial_weights = build_network(recipe).state_dict()
    single_update, distributed_update = (
        torch.cat([(model.weights[name] - values).ravel() for name, values in initial_weights.items()])
        for model in models
    )
    # Each process normalizes the ray loss over its part of the batch, so the updates differ slightly.
    assert torch.cosine_similarity(single_update, distributed_update, dim=0) > 0.98
    assert not single_update.equal(distributed_update)
    with pytest.raises(ls.InputError, match="not by 3"):
        ls.train(cohort, tmp_path / "3", recipe, processes=3)


def test_slide_regions_have_the_published_area(tmp_path, write_slide):
    slide = write_slide(tmp_path / "a.tif", np.zeros((1800, 1800), np.uint8), 0.5)
    regions_path = tmp_path / "a.json"
    shapes = shapely.box(900, 900, 1800, 1800) | shapely.box(0, 0, 850, 850)
    regions_path.write_text(shapely.to_geojson(shapes))
    regions = list(find_regions(Sample(patient="P", image=slide, regions=regions_path)))
    assert [region.box.top for region in regions] == pytest.approx([127, 1052], abs=2)
    assert all(np.prod(region.box.shape) * 0.25 == pytest.approx(118_500, rel=0.01) for region in regions)
