"""Option errors, messages and import cost of the command line."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--mpp", "40"], "outside"),
        (["--mpp", "nan"], "outside"),
        (["--model", "unknown"], "no such model"),
        (["--split", "test"], "cohort table"),
        (["--mpp", "text"], "--mpp"),
        (["--tile", "8"], "--tile"),
    ],
)
def test_invalid_option_is_reported(field, tmp_path, run_failing_command, options, expected):
    assert expected in run_failing_command("segment", field, "--out", tmp_path / "out", *options)


def test_skipped_input_is_one_note(field, tmp_path, run_command):
    output = run_command("segment", field, field, "--out", tmp_path / "out")
    assert output.count("note: skipped field.tif: a duplicate of another input\n") == 1
    assert "in 1 of 1 images" in output


def test_heavy_imports_are_lazy(field, cohort):
    script = f"""
import sys, lymphoseg.cli, lymphoseg as ls
assert "numpy" not in sys.modules
ls.evaluate([1], [1]), ls.measure([1])
assert "torch" not in sys.modules
ls.segment({str(field)!r})
assert lymphoseg.cli.main(["cohort", {str(cohort.path)!r}]) == 0
import lymphoseg.studies.runner
assert not {{"tensorflow", "stardist", "torch"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
