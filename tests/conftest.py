import gc
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import nbformat
import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import settings
from platformdirs import user_cache_path

import lymphoseg as ls
from lymphoseg.cli import main
from lymphoseg.data.synthetic import write_outcome_cohort, write_synthetic_cohort
from lymphoseg.io.images import read_image, resample_image, sample_image

gc.set_threshold(200_000)  # as in the command line, where it shortens imports by a third
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Each test gets an empty cache, but pretrained weights, the font list and build tools are fetched once.
for name, directory in {"HF_HOME": "huggingface", "MPLCONFIGDIR": "matplotlib", "UV_CACHE_DIR": "uv"}.items():
    os.environ.setdefault(name, str(user_cache_path(directory)))

DATA = Path(os.environ.get("LYMPHOSEG_DATA") or Path(__file__).parents[2] / "shared" / "data")


def pytest_collection_modifyitems(items):
    "Start with the longest test, and give the tests that import TensorFlow to the same worker."
    first_files = {"test_runner.py", "test_benchmarks.py", "test_stardist_parity.py", "test_public.py"}
    items.sort(key=lambda item: item.path.name not in first_files)


def require_data(path):
    "Return `path` of the public data. Without it, the test is skipped, or fails in CI."
    if not path.exists():
        stop_test = pytest.fail if os.environ.get("CI") else pytest.skip
        stop_test(f"{path} does not exist; set LYMPHOSEG_DATA")
    return path


def write_small_outcome_cohort(directory, shape):
    "Call `write_outcome_cohort`, and list a second and third field only for the cases C1 to C9."
    cohort_path, cases_path = write_outcome_cohort(directory, shape)
    table = pd.read_csv(cohort_path)
    table[~table.image.str.match(r"C\d\d_[23]")].to_csv(cohort_path, index=False)
    return cohort_path, cases_path


@pytest.fixture(scope="session")
def public_cohort():
    return ls.Cohort.read(require_data(DATA / "nuclei" / "cohort.csv"))


@pytest.fixture(scope="session")
def public_test_fields(public_cohort):
    return [row.read() for row in public_cohort.where("split", "test")]


@pytest.fixture(scope="session")
def keras_stardist():
    return require_data(DATA.parent / "keras-stardist")


@pytest.fixture(scope="session")
def sample():
    "The bundled sample at 0.5 µm/px, mirrored to 300 × 500."
    return np.pad(
        resample_image(read_image(sample_image()).pixels, 0.5), ((0, 44), (0, 244), (0, 0)), "symmetric"
    )


@pytest.fixture
def field(tmp_path, sample):
    "A small crop of real tissue, as a TIFF that stores its pixel size."
    path = tmp_path / "field.tif"
    tifffile.imwrite(path, sample[:120, :160], resolution=(1e4 / 0.5,) * 2, resolutionunit="CENTIMETER")
    return path


@pytest.fixture
def cohort(tmp_path):
    return write_synthetic_cohort(tmp_path / "cohort")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "caches" / uuid4().hex))


@pytest.fixture
def in_process_notebooks(monkeypatch):
    "Execute study notebooks without a Jupyter kernel."
    from notebook_executor import execute_in_process

    monkeypatch.setattr("lymphoseg.studies.runner._execute_notebook", execute_in_process)


@pytest.fixture
def override_smoke_profile(tmp_path_factory, monkeypatch):
    "Return a function that overrides keys of the smoke profile with the given lines."

    def override_smoke_profile(*lines):
        path = tmp_path_factory.mktemp("settings") / "settings.ini"
        path.write_text("\n".join(["[smoke]", *lines]))
        monkeypatch.setenv("LYMPHOSEG_SETTINGS", str(path))

    return override_smoke_profile


@pytest.fixture
def coarse_tuning(monkeypatch):
    "Tune over 3 thresholds and calibrate int8 on one patch, in tests of other parts of training."
    monkeypatch.setattr("lymphoseg.training.validation._PROBABILITIES", np.array([0.3, 0.5, 0.7]))
    monkeypatch.setattr("lymphoseg.training.validation._OVERLAPS", (0.3,))
    monkeypatch.setattr("lymphoseg.models.quantization._CALIBRATION_PATCHES", {(0, 0): (1, 1, 1)})


@pytest.fixture
def blank_figures(monkeypatch):
    "Build and save figures without rendering their content, in tests that do not read them."
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda figure, renderer: None)
    monkeypatch.setattr(
        "matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda engine, figure: None
    )


@pytest.fixture
def run_command(capsys):
    "Run a command that must succeed, and return its output."

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out + printed.err

    return run_command


@pytest.fixture
def run_failing_command(capsys):
    "Run a command that must fail with one line per problem, and return the first."

    def run_failing_command(*arguments):
        assert main([str(argument) for argument in arguments]) == 1
        lines = [
            line for line in capsys.readouterr().err.splitlines() if not line.startswith("note: skipped ")
        ]
        assert all(line.startswith("error: ") for line in lines)
        assert len(set(lines)) == len(lines)
        return lines[0]

    return run_failing_command


@pytest.fixture(scope="session")
def formats():
    return require_data(DATA / "formats")


@pytest.fixture
def read_guide_commands():
    "Return the arguments of each command in a guide, with fewer training steps."

    def read_guide_commands(guide):
        cells = nbformat.read(Path(__file__).parents[1] / "nbs" / "guides" / f"{guide}.ipynb", 4).cells
        lines = re.findall(r"^lymphoseg (.*)$", "\n".join(cell.source for cell in cells), re.M)
        assert lines
        return [shlex.split(re.sub(r"--steps \d+", "--steps 40", line)) for line in lines]

    return read_guide_commands


@pytest.fixture
def write_slide():
    "Write a lossless pyramid with 256-pixel tiles."

    def write_slide(path, pixels, mpp, ome=False, planar=False):
        tags = {"tile": (256, 256), "compression": "zlib", "photometric": "rgb" if pixels.ndim == 3 else None}
        tags |= {"planarconfig": "separate"} if planar else {}
        sizes = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
        first = {"metadata": {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}} if ome else sizes
        with tifffile.TiffWriter(path, ome=ome) as file:
            for level, more in ((pixels, {"subifds": 1} | first), (pixels[::4, ::4], {"subfiletype": 1})):
                file.write(level.transpose(2, 0, 1) if planar else level, **tags, **more)
        return path

    return write_slide


@pytest.fixture
def corrupt_tile():
    "Corrupt one tile of a slide."

    def corrupt_tile(path, tile):
        with tifffile.TiffFile(path) as tiff:
            offset = tiff.pages.first.dataoffsets[tile]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes(500))
        return path

    return corrupt_tile


@pytest.fixture
def cluster():
    "A Dask scheduler on loopback, and two worker processes with one thread each."
    from distributed import LocalCluster

    with LocalCluster(n_workers=0, host="127.0.0.1", processes=True, dashboard_address=None) as scheduler:
        command = [Path(sys.executable).with_name("dask"), "worker", scheduler.scheduler_address]
        command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        variables = os.environ | {
            "OMP_NUM_THREADS": "1",
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        workers = [subprocess.Popen(command, env=variables) for _ in range(2)]
        try:
            scheduler.wait_for_workers(2, timeout=120)
            yield SimpleNamespace(address=scheduler.scheduler_address, workers=workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
