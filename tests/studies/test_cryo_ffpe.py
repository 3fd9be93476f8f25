import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import lymphoseg as ls
from lymphoseg.cli import main
from lymphoseg.data.samples import AnnotatedImage
from lymphoseg.data.synthetic import generate_field, write_synthetic_cohort
from lymphoseg.io.labels import read_labels, write_labels
from lymphoseg.models.model import build_network
from lymphoseg.models.preprocessing import preprocess_image
from lymphoseg.models.recipes import RECIPES, override_recipe
from lymphoseg.studies.cryo_ffpe import (
    STAND_IN,
    generate_cross_validation_splits,
    generate_percentage_splits,
    plan_experiment,
)
from lymphoseg.studies.experiment import Experiment
from lymphoseg.studies.profile import load_profile
from lymphoseg.training.batches import BatchSampler

CROSS_VALIDATION_PROFILE = replace(load_profile("smoke"), training_percentages=[])


@pytest.fixture
def shorten_training(override_smoke_profile):
    "Return a function that limits the smoke profile's arms to two steps each."

    def shorten(*arms):
        override_smoke_profile(
            *(f"{arm}.schedule.{key} = 2" for arm in arms for key in ("steps", "steps_per_epoch"))
        )

    return shorten


@pytest.mark.usefixtures("in_process_notebooks", "coarse_tuning", "blank_figures")
def test_smoke_profile_runs_the_study_from_pixels(tmp_path, run_command, shorten_training):
    shorten_training("deeplabv3", "default")  # only the accuracy of custom-stardist is asserted
    run_command("reproduce", "cryo-ffpe", "--profile", "smoke", "--out", tmp_path)
    directory = tmp_path / "cryo-ffpe" / "smoke"
    for name in [f"table-{number}.{suffix}" for number in range(1, 6) for suffix in ("csv", "md", "tex")]:
        assert "profile smoke, cohort synthetic" in (directory / name).read_text()
    for name in [f"figure-{number}.{suffix}" for number in range(1, 7) for suffix in ("png", "pdf")]:
        assert (directory / name).exists()
    assert "not run" in (directory / "table-1.md").read_text()
    tests = pd.read_csv(directory / "tests.csv")
    assert set(tests.design) == {"paired"}
    assert set(tests.family) == {"paper: preparations", "paper: models", "additions"}
    assert pd.read_csv(directory / "table-4.csv").set_index("model").dice["custom-stardist"].min() > 0.6
    assert json.loads((directory / "results" / "provenance.json").read_text())["cohort"] == "synthetic"

    with Experiment(load_profile("smoke"), tmp_path / "cache") as experiment:
        plan_experiment(experiment, write_synthetic_cohort(tmp_path / "cohort", patients=6))
        assert "20 cached, 0 to train" in list(experiment.describe_plan())[-1]


@pytest.mark.usefixtures("in_process_notebooks", "coarse_tuning", "blank_figures")
def test_guide_commands_run(tmp_path, monkeypatch, run_command, read_guide_commands, shorten_training):
    shorten_training("custom-stardist")
    write_synthetic_cohort(tmp_path / "fields", patients=6)
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "output" / "cryo-ffpe" / "smoke"
    commands = read_guide_commands("study")
    assert any("--dry-run" in command for command in commands)
    for command in commands:
        output = run_command(*command)
        if "--dry-run" in command:
            assert " 0 cached" in output
            assert not directory.exists()
    assert "cohort cohort.csv" in (directory / "table-2.md").read_text()


# Whether a patient's FFPE and CRYO images have instance labels. None means that there is no such image.
LABEL_KINDS = st.sampled_from(
    [(True, True), (True, None), (None, True), (False, True), (False, None), (None, False)]
)


@given(
    st.lists(LABEL_KINDS, max_size=20),
    st.sampled_from([None, 2, 3, 5]),
    st.sampled_from([1, 3]),
    st.integers(0, 9),
)
def test_splits_have_disjoint_patients(kinds, outer_fold_count, inner_fold_count, seed):
    kinds = [(True, True)] * 10 + kinds
    patients = {
        preparation: {
            f"P{number}": kind[index] for number, kind in enumerate(kinds) if kind[index] is not None
        }
        for index, preparation in enumerate(["FFPE", "CRYO"])
    }
    folds = list(generate_cross_validation_splits(patients, outer_fold_count, inner_fold_count, seed))
    for split in [*folds, *generate_percentage_splits(patients, [80, 20], 2, seed)]:
        subsets = [split.training, split.validation, split.test]
        assert all(subsets)
        assert len(frozenset.union(*subsets)) == sum(map(len, subsets))
        assert all(patients[split.trained_on][patient] for patient in split.training | split.validation)
    cryo_folds = [split for split in folds if split.trained_on == "CRYO" and split.inner_fold == 1]
    test_patients = [patient for split in cryo_folds for patient in split.test]
    assert sorted(test_patients) == sorted(f"P{number}" for number in range(len(kinds)))


def test_full_size_deeplab_takes_a_training_step():
    recipe = RECIPES["deeplabv3"]
    network = build_network(recipe)
    assert round(sum(weights.numel() for weights in network.parameters()) / 1e6, 1) == 69.5
    stem = next(network.parameters())
    initial_stem = stem.detach().clone()
    images = torch.rand(2, 3, 32, 32)
    recipe.network.compute_loss(network(images), {"foreground": (images[:, :1] > 0.5).float()}).backward()
    torch.optim.Adam([stem], 3e-4).step()
    assert stem.isfinite().all()
    assert not stem.equal(initial_stem)


def test_nine_images_at_batch_size_eight_give_full_batches():
    images = [AnnotatedImage(str(seed), *generate_field(seed, (64, 64)), True, 0.25) for seed in range(9)]
    sampler = BatchSampler(
        images,
        override_recipe(RECIPES["deeplabv3"], {"schedule.crop": 32, "schedule.crops_per_image": 1}),
        16,
    )
    assert (sampler.schedule.batch, sampler.schedule.steps_per_epoch) == (8, 2)
    with ThreadPoolExecutor(1) as workers:
        assert [len(sampler.get_batch(step, workers).images) for step in range(4)] == [8] * 4


@pytest.mark.parametrize("profile", ["laptop", "gpu", "workstation", "paper"])
def test_deeplab_works_at_the_pixel_size_of_the_paper(profile):
    recipe = load_profile(profile).build_recipe("deeplabv3")
    pixels = preprocess_image(np.zeros((1000, 1000, 3), np.uint8), recipe, 0.25)
    assert 250 / len(pixels) == pytest.approx(0.16, abs=0.005)


def test_stand_in_trains_only_on_other_data(tmp_path, monkeypatch):
    monkeypatch.setenv("LYMPHOSEG_DATA", str(tmp_path))
    cohort = write_synthetic_cohort(tmp_path / "cohort", patients=6)
    with Experiment(CROSS_VALIDATION_PROFILE, tmp_path / "cache") as experiment:
        with pytest.raises(ls.InputError, match="consep and dsb2018, are not fetched"):
            plan_experiment(experiment, cohort, [STAND_IN])
        for name in ("consep", "dsb2018"):
            path = write_synthetic_cohort(tmp_path / name, patients=3).path
            table = pd.read_csv(path)
            table["split"] = np.where(table.patient == "S3", "test", "train")
            table.assign(patient=name + table.patient).to_csv(path, index=False)
        samples = plan_experiment(experiment, cohort, [STAND_IN])
    (trial,) = experiment.trials
    assert trial.test_samples == samples
    _, training_samples = experiment._trainings[trial.model_job.key]
    patients = {sample.patient for sample in training_samples}
    assert len(patients) == 2  # of each data set, one trains, one validates and one is its test split
    assert patients <= {"consepS1", "consepS2", "dsb2018S1", "dsb2018S2"}


def test_change_invalidates_only_the_affected_jobs(tmp_path):
    cohort = write_synthetic_cohort(tmp_path / "cohort", patients=6)

    def plan_keys(profile=CROSS_VALIDATION_PROFILE):
        with Experiment(profile, tmp_path) as experiment:
            plan_experiment(experiment, cohort, ["custom-stardist"])
        trials = experiment.trials
        return {trial.model_job.key for trial in trials}, {trial.scoring_job.key for trial in trials}

    model_keys, scoring_keys = plan_keys()
    assert len(model_keys) == 4
    cohort.table.iloc[:] = cohort.table.iloc[::-1].to_numpy()
    assert plan_keys() == (model_keys, scoring_keys)

    settings = CROSS_VALIDATION_PROFILE.raw_settings | {"all.schedule.steps": "61"}
    longer_model_keys, _ = plan_keys(replace(CROSS_VALIDATION_PROFILE, raw_settings=settings))
    assert longer_model_keys.isdisjoint(model_keys)

    path = cohort.path.parent / "S1_CRYO_labels.tif"
    labels = read_labels(path).labels
    write_labels(path, np.where(labels == 1, 0, labels))
    changed_model_keys, changed_scoring_keys = plan_keys()
    # One CRYO model trains on S1, and both models of the other fold are tested on it.
    assert len(changed_model_keys - model_keys) == 1
    assert len(changed_scoring_keys - scoring_keys) == 3


def test_model_directory_is_an_arm_labeled_by_its_name(tmp_path):
    cohort = write_synthetic_cohort(tmp_path / "cohort", patients=6)
    ls.load_model().save(tmp_path / "external")
    with Experiment(CROSS_VALIDATION_PROFILE, tmp_path) as experiment:
        plan_experiment(experiment, cohort, [str(tmp_path / "external")])
        experiment.run()
    assert experiment.collect_scores().model.tolist() == ["external"] * 12


def test_drafted_cohort_passes_validation(cohort, tmp_path, run_command):
    def get_identifiers(samples):
        return {(sample.patient, sample.preparation, sample.labels.name) for sample in samples}

    draft = tmp_path / "draft.csv"
    run_command("segment", cohort.path, "--out", cohort.path.parent / "nuclei")
    run_command(
        "cohort", cohort.path.parent, "--out", draft, "--pattern", "{patient}_{preparation}", "--mpp", 0.25
    )
    assert get_identifiers(ls.Cohort.read(draft)) == get_identifiers(cohort)
    assert "no problems" in run_command("cohort", draft)


def test_cohort_validation_lists_every_error_by_row(cohort, capsys):
    directory = cohort.path.parent
    (directory / "S1_FFPE.tif").unlink()
    write_labels(directory / "S2_FFPE_labels.tif", np.ones((5, 5)))
    tifffile.imwrite(directory / "S4_CRYO.tif", tifffile.imread(directory / "S3_CRYO.tif"))
    assert main(["cohort", str(cohort.path), "--profile", "paper"]) == 1
    stderr = capsys.readouterr().err
    expected = [
        "row 2: ",
        "no such file",
        "row 4: ",
        "differs from",
        "row 9: ",
        "share this image",
        "too few",
    ]
    assert [text for text in expected if text not in stderr] == []
