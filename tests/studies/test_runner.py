import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import notebook_executor
import pandas as pd
import pytest

from lymphoseg.errors import InputError
from lymphoseg.studies.notebook import Study
from lymphoseg.studies.runner import _execute_notebook
from lymphoseg.study.project import FIGURES, PROJECT, PUBLISHED


@pytest.fixture
def run_installed(tmp_path):
    "Return a function that runs a program of a new environment with the wheel and this one's dependencies."
    uv = Path(sys.executable).with_name("uv")
    environment = tmp_path / "environment"
    subprocess.run([uv, "build", "-q", "--wheel", "--out-dir", tmp_path, PROJECT], check=True)
    venv.create(environment)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([uv, "pip", "install", "-q", "--no-deps", "--python", environment, wheel], check=True)
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    # numba validates its cache against the source's hash, so the checkout's spares a compilation.
    for path in PROJECT.glob("lymphoseg/**/__pycache__/*.nb[ci]"):
        cache_directory = site_packages / path.parent.relative_to(PROJECT)
        cache_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, cache_directory)
    # PYTHONPATH could select the checkout instead of the wheel, and --record would then write to it.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_installed(program, *arguments, expected_status=0):
        command = [environment / "bin" / program, *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert process.returncode == expected_status, process.stderr
        return process.stdout + process.stderr

    return run_installed


def test_wheel_segments_and_rebuilds_committed_tables(tmp_path, field, run_installed):
    assert "needs a checkout" in run_installed("lymphoseg", "reproduce", "--record", expected_status=1)
    assert "in 1 of 1 images" in run_installed("lymphoseg", "segment", field, "--out", "nuclei")
    out = tmp_path / "it's {a} directory"
    # One study runs in a Jupyter kernel, and then all of them in one process.
    assert "rebuilt from recorded" in run_installed("lymphoseg", "reproduce", "slide-speed", "--out", out)
    run_installed("python", "-P", notebook_executor.__file__, "reproduce", "--out", out)

    committed = sorted(path.relative_to(FIGURES) for path in FIGURES.glob("*/*"))
    assert (
        sorted(path.relative_to(out) for path in out.glob("*/[!.]*") if path.suffix != ".ipynb") == committed
    )
    page = (out / "paper.html").read_text()
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r'id="([^"]+)"', page))
    assert page.count("<img") == len(list(FIGURES.glob("*/*.png")))
    index = pd.read_csv(PUBLISHED / "index.csv").dropna(subset="file")
    for name in set(index.paper + "/" + index.file) & set(map(str, committed)):
        assert f'href="#{name}"' in page
        assert name in (FIGURES / "README.md").read_text()
    assert "[@" not in page
    # The sample is segmented again, and may differ by a nucleus on another processor.
    for path in committed:
        if path.suffix == ".md" and path.parent.name != "sample":
            assert (out / path).read_text() == (FIGURES / path).read_text()
    expected_count = len(pd.read_csv(FIGURES / "sample" / "nuclei.csv"))
    assert len(pd.read_csv(out / "sample" / "nuclei.csv")) == pytest.approx(expected_count, rel=0.03)

    differing = set(pd.read_csv(out / "audit" / "differences.csv", dtype=str).printed)
    assert {"-0.015", "-1.32", "0.21", "-0.31", "0.68", "0.0013", "0.836", "0.821"} <= differing
    assert not {"0.47", "0.345", "0.0483"} & differing


@pytest.mark.usefixtures("in_process_notebooks")
def test_table_that_differs_from_committed_is_an_error(tmp_path, monkeypatch, run_failing_command):
    (tmp_path / "figures" / "slide-speed").mkdir(parents=True)
    (tmp_path / "figures" / "slide-speed" / "slides.md").write_text("other")
    monkeypatch.setattr("lymphoseg.studies.runner.FIGURES", tmp_path / "figures")
    assert "slides.md differ" in run_failing_command("reproduce", "slide-speed", "--out", tmp_path / "out")


@pytest.mark.usefixtures("in_process_notebooks")
def test_profile_run_records_its_provenance(cohort, tmp_path, run_command):
    run_command(
        "reproduce", "default-model", "--profile", "smoke", "--cohort", cohort.path, "--out", tmp_path
    )
    directory = tmp_path / "default-model" / "smoke"
    assert json.loads((directory / "results" / "provenance.json").read_text())["profile"] == "smoke"
    assert "profile smoke, cohort cohort.csv" in (directory / "scores.md").read_text()
    assert pd.read_csv(directory / "results" / "scores.csv").patient.nunique() == 4


def test_input_error_in_a_kernel_is_raised_again(tmp_path):
    source = "from lymphoseg.errors import InputError\nraise InputError('the cause')"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, tmp_path / "study.ipynb")
    with pytest.raises(InputError, match="the cause"):
        _execute_notebook(tmp_path / "study.ipynb", {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "no study called"),
        (["--cohort", "cohort.csv"], "needs --profile, one of smoke, laptop"),
        (["--profile", "smoke", "--cohort", "cohort.csv", "--record"], "would copy crops"),
        (["--rerun", "a job"], "exactly one study"),
        (["--profile", "huge"], "no profile called"),
        (["default-model", "--profile", "laptop"], "public data are not there"),
    ],
)
@pytest.mark.usefixtures("in_process_notebooks")
def test_invalid_request_writes_nothing(tmp_path, monkeypatch, run_failing_command, arguments, message):
    monkeypatch.setenv("LYMPHOSEG_DATA", str(tmp_path))
    assert message in run_failing_command("reproduce", *arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_record_refuses_uncommitted_source(tmp_path, monkeypatch, run_failing_command):
    monkeypatch.setattr("lymphoseg.studies.runner.get_commit", lambda: "abc1234-dirty")
    monkeypatch.setattr("lymphoseg.studies.runner.run_studies", None)  # a failed guard must not record
    assert "abc1234-dirty" in run_failing_command(
        "reproduce", "--profile", "smoke", "--record", "--out", tmp_path
    )


def test_arms_are_not_added_to_a_record_that_is_joined_by_run(tmp_path, monkeypatch, run_failing_command):
    monkeypatch.setattr("lymphoseg.studies.runner.get_commit", lambda: "abc1234")
    monkeypatch.setattr("lymphoseg.studies.runner.run_studies", None)  # a failed guard must not record
    arguments = ["white-cells", "--profile", "smoke", "--record", "--arms", "wbc-unet", "--out", tmp_path]
    assert "--arms cannot be added" in run_failing_command("reproduce", *arguments)


def test_recorded_arm_replaces_only_its_own_rows(tmp_path, monkeypatch, run_command):
    for module in ("runner", "notebook", "manuscript"):
        monkeypatch.setattr(f"lymphoseg.studies.{module}.RESULTS", tmp_path / "results")
    monkeypatch.setattr("lymphoseg.studies.runner.FIGURES", tmp_path / "figures")
    monkeypatch.setattr("lymphoseg.studies.runner.JOBS", tmp_path / "jobs")
    monkeypatch.setattr("lymphoseg.studies.runner.get_commit", lambda: "abc1234")

    def record_scores(dice, *arguments):
        def write_results(path, parameters):
            study = Study("cryo-ffpe", parameters["out"], "smoke")
            table = pd.DataFrame({"model": ["a", "b", "c"], "dice": dice})
            study.save_results({"scores": table}, {"recipes": {"b": {}}, "models": {}})
            return nbformat.v4.new_notebook()

        monkeypatch.setattr("lymphoseg.studies.runner._execute_notebook", write_results)
        run_command(
            "reproduce", "cryo-ffpe", "--profile", "smoke", "--record", "--out", tmp_path / "out", *arguments
        )
        return Study("cryo-ffpe", tmp_path / "report").read_results("scores").dice.tolist()

    assert record_scores(0.5) == [0.5, 0.5, 0.5]
    assert record_scores(0.7, "--arms", "b") == [0.5, 0.7, 0.5]
    assert record_scores(0.6) == [0.6, 0.6, 0.6]
