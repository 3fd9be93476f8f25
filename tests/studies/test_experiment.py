import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import nbformat
import pandas as pd
import pytest
import torch

import lymphoseg as ls
from lymphoseg.data.cohort import validate_samples
from lymphoseg.data.synthetic import write_synthetic_cohort
from lymphoseg.models.model import Thresholds
from lymphoseg.models.recipes import override_recipe
from lymphoseg.studies.experiment import Experiment, Split
from lymphoseg.studies.notebook import Study
from lymphoseg.studies.profile import load_profile
from lymphoseg.study.project import PROJECT
from lymphoseg.training.checkpoint import CHECKPOINT_FILE

SMOKE = load_profile("smoke")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return validate_samples(write_synthetic_cohort(tmp_path_factory.mktemp("cohort"), patients=3))


@pytest.fixture
def experiment(tmp_path):
    with Experiment(SMOKE, tmp_path / "cache") as experiment:
        yield experiment


def write_marker(precision, output_directory):
    (output_directory / "marker").touch()
    return precision


def copy_marker(input_directory, output_directory):
    (output_directory / "marker").write_bytes((input_directory / "marker").read_bytes())


def count_nuclei(sample, model, predictor):
    return {"counts": [{"nucleus_count": sample.read().labels.max()}]}


def test_job_runs_after_its_requirements_and_inherits_their_keys(experiment):
    jobs = []
    for value in (1, 2):
        first = experiment.add_job("first", partial(write_marker, None), value)
        jobs.append(experiment.add_job("second", partial(copy_marker, first.directory), requires=[first]))
    assert jobs[0].key != jobs[1].key
    experiment.dry_run = True
    experiment.run()
    experiment.dry_run = False
    assert not experiment.cache_directory.exists()
    experiment.run()
    assert all((job.directory / "marker").exists() for job in jobs)
    assert "4 other jobs: 4 cached." in experiment.describe_plan()


def test_code_change_invalidates_job_keys(experiment, samples, monkeypatch):
    def plan_keys():
        trial = experiment.add_trial("arm", experiment.add_model("arm", ls.load_model()), samples)
        return {trial.model_job.key, trial.scoring_job.key}

    keys = plan_keys()
    assert plan_keys() == keys
    monkeypatch.setattr("lymphoseg.jobs._compute_code_hash", lambda _: "other code")
    assert plan_keys().isdisjoint(keys)


def test_provenance_records_the_precisions_of_cached_jobs(tmp_path):
    for precision in ("int8", None):  # the second experiment finds the job cached
        with Experiment(SMOKE, tmp_path) as experiment:
            experiment.add_job("job", partial(write_marker, precision))
            experiment.run()
        assert experiment.describe_environment()["precision"] == "int8"
    experiment.used_precisions.add("float32")
    assert experiment.describe_environment()["precision"] == "float32 and int8"


def test_scorer_rows_are_labeled_by_sample(experiment, samples):
    model = ls.load_model()
    model_job = experiment.add_model("arm", model)
    trial = experiment.add_trial("arm", model_job, samples[::2], scorer=count_nuclei)
    experiment.run()
    table = trial.read_table("counts")
    assert table.patient.tolist() == ["S1", "S2", "S3"]
    assert table.nucleus_count.tolist() == [sample.read().labels.max() for sample in samples[::2]]
    assert not trial.has_table("scores")
    environment = experiment.describe_environment()
    assert environment["precision"] == experiment.precision
    assert environment["models"] == {"arm": model.checksum}


@pytest.mark.usefixtures("coarse_tuning")
def test_development_guide_adds_a_study(cohort, tmp_path, override_smoke_profile):
    override_smoke_profile("default.schedule.steps = 2")
    page = nbformat.read(PROJECT / "nbs" / "guides" / "develop.ipynb", 4)
    section = "\n".join(cell.source for cell in page.cells).partition("## Add a study")[2]
    namespace = globals() | {
        "Study": Study,
        "out": tmp_path / "out",
        "profile": "smoke",
        "cohort": cohort.path,
    }
    for source in re.findall(r"```python\n(.*?)```", section, re.S):
        exec(source, namespace)
    assert pd.read_csv(tmp_path / "out" / "scores.csv").patient.nunique() == 1


def test_training_patient_is_not_scored(experiment, samples):
    model = replace(ls.load_model(), training_patients={"other id": [samples[0].fingerprint]})
    with pytest.raises(ls.InputError, match=r"trained or tuned on a test patient \(S1\)"):
        experiment.add_trial("arm", experiment.add_model("arm", model), samples)


def test_arms_are_identified_by_checksum(experiment, tmp_path):
    model = ls.load_model()
    models = {
        "a/model": model,
        "b/model": replace(model, thresholds=Thresholds(0.7)),
        "copy": model,
        "deeplabv3": replace(model, thresholds=Thresholds(0.8)),
    }
    for name, value in models.items():
        value.save(tmp_path / name)
    arms = experiment.select_arms([str(tmp_path / name) for name in models])
    checksums = [ls.load_model(tmp_path / name).checksum for name in ("a/model", "b/model", "deeplabv3")]
    assert [arm.name for arm in arms.models] == [
        f"model-{checksums[0][:8]}",
        f"model-{checksums[1][:8]}",
        f"deeplabv3-{checksums[2][:8]}",
    ]


def test_dry_run_does_not_load_the_pretrained_arm(tmp_path, monkeypatch):
    monkeypatch.setattr("lymphoseg.studies.experiment.load_model", pytest.fail)
    with Experiment(SMOKE, tmp_path / "cache", dry_run=True) as experiment:
        experiment.select_arms(["pretrained-stardist", "custom-stardist"])
        experiment.run()
    assert experiment.not_run == {"pretrained-stardist": "a dry run does not download its weights"}
    assert not list(tmp_path.iterdir())


def test_pretrained_arm_is_not_run_without_its_weights(experiment, monkeypatch):
    def fail_download(name):
        raise ls.InputError("the download failed")

    monkeypatch.setattr("lymphoseg.studies.experiment.load_model", fail_download)
    arms = experiment.select_arms(["pretrained-stardist", "custom-stardist"])
    assert arms.models == []
    assert list(experiment.not_run) == ["pretrained-stardist"]


def add_training_trial(experiment, samples):
    recipe = override_recipe(SMOKE.build_recipe("custom-stardist"), {"schedule.steps_per_epoch": 10})
    split = Split("all", frozenset({"S1"}), frozenset({"S2"}), frozenset({"S3"}))
    model_job = experiment.add_training("model", recipe, split, samples)
    test_samples = [sample for sample in samples if sample.patient in split.test]
    return experiment.add_trial(recipe.name, model_job, test_samples, split=split)


def collect_untimed_results(experiment):
    tables = [experiment.collect_scores(), experiment.collect_histories()]
    return [table.drop(columns=table.filter(like="seconds").columns) for table in tables]


def test_cluster_that_loses_a_worker_matches_local_results(experiment, samples, tmp_path, cluster):
    add_training_trial(experiment, samples)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        experiment.run()
    finally:
        torch.set_num_threads(thread_count)

    with Experiment(SMOKE, tmp_path / "shared", cluster.address) as remote, ThreadPoolExecutor(1) as pool:
        model_job = add_training_trial(remote, samples).model_job
        client = remote.workers.client
        process_ids = client.run(os.getpid)
        future = pool.submit(remote.run)
        while not (model_job.directory / CHECKPOINT_FILE).exists() and not future.done():
            time.sleep(0.01)
        (busy_address,) = [address for address, tasks in client.processing().items() if tasks]
        os.kill(process_ids[busy_address], signal.SIGKILL)
        assert not model_job.done
        future.result()

    actual_tables = collect_untimed_results(remote)
    for actual, expected in zip(actual_tables, collect_untimed_results(experiment), strict=True):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.usefixtures("coarse_tuning")
def test_recording_resumes_without_weights_after_a_code_change(tmp_path, samples, monkeypatch):
    monkeypatch.setattr("lymphoseg.studies.experiment.JOBS", tmp_path)
    recipe = override_recipe(SMOKE.build_recipe("custom-stardist"), {"schedule.steps": 2})
    split = Split("all", frozenset({"S1"}), frozenset({"S2"}), frozenset({"S3"}))

    def run_recording(commit, test_samples):
        monkeypatch.setattr("lymphoseg.jobs._compute_code_hash", lambda _: commit)
        monkeypatch.setattr("lymphoseg.studies.experiment.get_commit", lambda: commit)
        for path in tmp_path.rglob("*.safetensors"):
            path.unlink()
        with Experiment(SMOKE, tmp_path / "study") as experiment:
            trial = experiment.add_trial(
                "arm", experiment.add_training("arm", recipe, split, samples), test_samples
            )
            experiment.run()
        provenance = experiment.describe_environment()
        return trial, {environment["commit"] for environment in provenance["environments"]}, experiment

    run_recording("first", samples[-1:])
    trial, commits, experiment = run_recording("second", samples[-1:])
    assert commits == {"first"}
    assert experiment.describe_environment()["retrained"] == []
    assert trial.read_model().recipe == trial.read_settings()[0] == recipe
    assert experiment.describe_environment()["retrained"] == ["arm"]
    _, commits, _ = run_recording("third", samples[-2:])  # a pending scoring job needs the weights
    assert commits == {"third"}
