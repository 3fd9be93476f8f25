import json
import subprocess
import sys
from contextlib import chdir
from functools import partial
from unittest.mock import patch

import pandas as pd
import pytest

import lymphoseg as ls
from lymphoseg.cli import main
from lymphoseg.studies.benchmarks import timing
from lymphoseg.studies.benchmarks.profiling import profile_stages


def run_python_in_process(script, arguments, directory=None):
    "Replace `timing._run_python`, so that TensorFlow and torch are imported once."
    arguments = [str(argument) for argument in arguments]
    if script == timing._LAUNCHER_SCRIPT:
        _, _, script, *arguments = arguments
    with chdir(directory or "."), patch.object(sys, "argv", ["-c", *arguments]):
        if script == timing.LYMPHOSEG_SCRIPT:
            assert main(arguments) in (0, None)  # a nested cyclopts call returns the command's own value
        elif script == timing._PROFILER_SCRIPT:
            return json.dumps(profile_stages(lambda: main(arguments)))
        else:
            exec(script, {})
    return "1024"  # the launcher's output: peak memory in KiB


@pytest.mark.usefixtures("in_process_notebooks", "blank_figures")
def test_speed_studies_run_on_smoke_profile(
    tmp_path, monkeypatch, keras_stardist, run_command, override_smoke_profile
):
    override_smoke_profile("speed_large_side = 256", "codebooks = [4]", "slide_splits = 1")
    monkeypatch.setattr("lymphoseg.studies.benchmarks.analysis._PREDICTOR_COUNT", 2)
    monkeypatch.setattr("lymphoseg.studies.benchmarks.analysis._PATCH_COUNT", 2)
    monkeypatch.setattr("lymphoseg.studies.benchmarks.slides._FIELD_REPEAT_COUNT", 1)
    monkeypatch.setattr(timing, "_run_python", run_python_in_process)
    monkeypatch.setattr(timing, "can_limit_to_avx2", lambda: False)
    run_command(
        "reproduce", "speed", "slide-speed", "--profile", "smoke", "--arms", keras_stardist, "--out", tmp_path
    )
    ratios = pd.read_csv(tmp_path / "speed" / "smoke" / "ratios.csv")
    assert ratios.job.nunique() == 11
    assert ratios.source.str.contains("synthetic").all()
    assert pd.read_csv(tmp_path / "slide-speed" / "smoke" / "slides.csv").nuclei.min() > 100


@pytest.mark.skipif(not timing.can_limit_to_avx2(), reason="requires cpuid faulting and a C compiler")
def test_avx2_process_detects_no_newer_instructions():
    source = "__import__('numpy')._core._multiarray_umath.__cpu_features__"
    features = timing.call_with_avx2(partial(eval, source, {}))
    assert features["AVX2"]
    assert not features["AVX512F"]


def test_profile_attributes_inference_to_the_network(sample):
    ls.segment(sample[:64, :64], 0.5)
    seconds = profile_stages(lambda: ls.segment(sample, 0.5))
    assert max(seconds, key=seconds.get) == "network"


def test_peak_memory_excludes_the_parent_process():
    usage = timing.measure_subprocess("import sys; data = b'x' * int(sys.argv[1])", 50_000_000)
    assert 50 < usage.peak_mb < 100


def test_command_runs_in_its_working_directory(tmp_path):
    timing.wrap_script("import pathlib, sys; pathlib.Path(sys.argv[1]).touch()", "created")(tmp_path)
    assert (tmp_path / "created").exists()


def test_failing_command_is_not_timed():
    assert timing.measure_subprocess(timing.LYMPHOSEG_SCRIPT, "--version").seconds > 0
    with pytest.raises(subprocess.CalledProcessError):
        timing.measure_subprocess("raise SystemExit(1)")
