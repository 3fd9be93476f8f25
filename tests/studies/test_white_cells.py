import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lymphoseg.data.synthetic import write_smear_cohort
from lymphoseg.errors import InputError
from lymphoseg.models.model import Thresholds, build_network
from lymphoseg.models.recipes import RECIPES
from lymphoseg.studies.experiment import Experiment
from lymphoseg.studies.notebook import Study
from lymphoseg.studies.white_cells.measurement import plan_experiment, score_cells
from lymphoseg.studies.white_cells.protocol import WHOLE_CELLS, Task
from lymphoseg.study.project import RESULTS
from lymphoseg.training.optimizers import create_optimizer, set_learning_rate


def test_splits_partition_the_patients(tmp_path):
    cohort = write_smear_cohort(tmp_path / "smears", 12)
    patients = sorted(cohort.table.patient)
    task = Task.from_cohort(WHOLE_CELLS, cohort)
    fold_splits = task.split_by_fold(3, 0).values()
    site_splits = task.split_by_site(0).values()
    for split in (task.split_hold_out(0), *fold_splits, *site_splits):
        assert sorted([*split.training, *split.validation, *split.test]) == patients
    for splits in (fold_splits, site_splits):
        assert sorted(patient for split in splits for patient in split.test) == patients


@pytest.mark.parametrize("predicted_id", [0, 2])  # a miss, and one object whose id is not 1
def test_every_image_has_every_score(tmp_path, predicted_id):
    sample, *_ = write_smear_cohort(tmp_path, 2)
    sample = sample._replace(part="cell")
    labels = (sample.read().labels == 1) * predicted_id
    prediction = SimpleNamespace(decode=lambda _: (labels, np.ones(2)))
    scores = score_cells(sample, SimpleNamespace(thresholds=Thresholds()), lambda *_: prediction)["scores"]
    values = scores[["dice", "pq", "aji", "f1", "precision", "pixel_precision", "centroid_precision"]]
    assert values.notna().all(axis=None)
    assert ((values > 0) == bool(predicted_id)).all(axis=None)


def test_stardist_of_the_paper_has_one_learning_rate():
    recipe = RECIPES["wbc-stardist"]
    optimizer = create_optimizer(build_network(recipe), recipe.schedule)
    set_learning_rate(optimizer, 3e-4)
    assert {group["lr"] for group in optimizer.param_groups} == {3e-4}


@pytest.mark.usefixtures("in_process_notebooks", "coarse_tuning", "blank_figures")
def test_study_runs_on_smoke_profile(tmp_path, run_command, override_smoke_profile):
    # Only the accuracy of wbc-unet is asserted.
    override_smoke_profile("cells.wbc-stardist.schedule.steps = 6")
    arms = "wbc-stardist,wbc-unet,wbc-attention"
    run_command("reproduce", "white-cells", "--profile", "smoke", "--arms", arms, "--out", tmp_path)
    directory = tmp_path / "white-cells" / "smoke"
    tables = [f"table-{number}.csv" for number in range(1, 7)]
    figures = [f"figure-{number}.png" for number in range(2, 8)]
    for name in [*tables, *figures, "confusion.csv", "sites.csv", "tissue.csv"]:
        assert (directory / name).exists(), name
    table = pd.read_csv(directory / "table-3.csv").set_index("model")
    assert table.dice["wbc-unet"] > 0.5
    assert table.source.str.contains("synthetic").all()
    assert "in 2 folds of patients" in (tmp_path / "paper-smoke.html").read_text()
    for path in (RESULTS / "white-cells").glob("*.csv"):
        # Only the smoke profile monitors the validation loss.
        columns = pd.read_csv(directory / "results" / path.name).columns.drop("validation_loss", "ignore")
        assert list(columns) == list(pd.read_csv(path)), path.name


def plan_runs(tmp_path, override_smoke_profile, skipped_runs):
    override_smoke_profile(f"cell_skipped_runs = {json.dumps(skipped_runs)}")
    study = Study("white-cells", tmp_path / "output", "smoke")
    with Experiment(study.profile, tmp_path / "cache", dry_run=True) as experiment:
        trials = plan_experiment(experiment, study, ["wbc-unet", "mask-rcnn"])
    return {(item.task.name, item.protocol, item.trial.arm) for item in trials}


def test_skipped_runs_match_every_value_and_keep_the_first_hold_out(tmp_path, override_smoke_profile):
    skipped_runs = [{"model": "mask-rcnn"}, {"model": "wbc-unet", "task": "cell nuclei"}]
    assert plan_runs(tmp_path, override_smoke_profile, skipped_runs) == {
        ("whole cells", "hold-out", "mask-rcnn"),
        ("whole cells", "hold-out", "wbc-unet"),
        ("whole cells", "cross-validation", "wbc-unet"),
        ("tissue nuclei", "hold-out", "wbc-unet"),
    }


def test_misspelled_skipped_run_is_an_error(tmp_path, override_smoke_profile):
    with pytest.raises(InputError, match="the task 'tissue'; choose from whole cells"):
        plan_runs(tmp_path, override_smoke_profile, [{"task": "tissue"}])
