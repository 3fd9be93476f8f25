import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution

import pandas as pd
import pytest
import rdata
import tifffile

import lymphoseg as ls
from lymphoseg.data import public
from lymphoseg.io.files import get_cache_directory
from lymphoseg.models.registry import OFFICIAL_MODELS

NAME = "2D_versatile_he"


@pytest.fixture
def server(tmp_path, monkeypatch):
    "The address at which `tmp_path` is served."
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def archive(tmp_path):
    "A zipped stardist model, like the official one but small."
    from stardist.models import Config2D, StarDist2D

    model = StarDist2D(Config2D(n_channel_in=3, unet_n_depth=1, unet_n_filter_base=2), "model", str(tmp_path))
    model.keras_model.save_weights(str(tmp_path / "model" / "weights_best.h5"))
    (tmp_path / "model" / "thresholds.json").write_text('{"prob": 0.692, "nms": 0.3}')
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "model")
    return tmp_path / "model.zip"


def test_official_url_and_checksum_match_stardist():
    registry = distribution("stardist").locate_file("stardist/models/__init__.py").read_text()
    assert any(all(part in line for part in (NAME, *OFFICIAL_MODELS[NAME])) for line in registry.splitlines())


def test_concurrent_downloads_fill_cache_for_offline_use(server, archive, monkeypatch):
    monkeypatch.setitem(
        OFFICIAL_MODELS, NAME, (f"{server}/model.zip", hashlib.sha256(archive.read_bytes()).hexdigest())
    )
    with ThreadPoolExecutor(2) as workers:
        assert [model.thresholds.probability for model in workers.map(ls.load_model, [NAME] * 2)] == [
            0.692
        ] * 2
    archive.unlink()
    assert ls.load_model(NAME).name == NAME
    assert not any(path.is_symlink() for path in get_cache_directory().rglob("*"))


@pytest.mark.parametrize(("file", "cause"), [("other.zip", "checksum"), ("missing.zip", "download failed")])
def test_failed_download_leaves_no_files(server, tmp_path, monkeypatch, file, cause):
    (tmp_path / "other.zip").write_text("other")
    monkeypatch.setitem(OFFICIAL_MODELS, NAME, (f"{server}/{file}", OFFICIAL_MODELS[NAME][1]))
    with pytest.raises(ls.InputError, match=cause):
        ls.load_model(NAME)
    assert not any(path.is_file() for path in get_cache_directory().rglob("*"))


@pytest.fixture
def mirror(server, tmp_path, sample, monkeypatch):
    "Originals on a local server, and an index that lists them."
    tifffile.imwrite(tmp_path / "a.tif", sample)
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in [(2, 2), (12, 2), (12, 7), (2, 7)])
    (tmp_path / "a.xml").write_text(
        f"<Annotations><Annotation><Region>{vertices}</Region></Annotation></Annotations>"
    )
    rdata.write_rda(tmp_path / "t.rda", {"t": pd.DataFrame({"time": [1.5, 2.0]})})
    rows = []
    for path, original in (
        ("nuclei/a.webp", "a.tif"),
        ("nuclei/a_labels.png", "a.xml"),
        ("tables/t.csv", "t.rda"),
    ):
        content = (tmp_path / original).read_bytes()
        blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        rows.append(
            (
                path,
                f"{server}/{original}",
                "" if original == "a.xml" else hashlib.sha256(content).hexdigest(),
                blob,
                False,
            )
        )
    pd.DataFrame(rows, columns=public.Source._fields).to_csv(tmp_path / "sources.csv", index=False)
    (tmp_path / "nuclei.csv").write_text("image,labels,patient,mpp\na.webp,a_labels.png,A,0.5\n")
    monkeypatch.setattr(public, "INDEX_DIRECTORY", tmp_path)
    monkeypatch.setenv("LYMPHOSEG_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def test_fetch_converts_files_and_reports_credits_and_differing_labels(mirror, sample, run_command):
    printed = run_command("fetch", "nuclei")
    assert "CC BY-NC-SA" in printed
    assert "recorded results: a_labels.png" in printed
    field = next(iter(ls.Cohort.read(mirror / "nuclei" / "cohort.csv"))).read()
    assert (field.pixels == sample).all()
    assert field.labels.sum() == 50
    run_command("fetch", "tables")
    assert pd.read_csv(mirror / "tables" / "t.csv").time.tolist() == [1.5, 2]


@pytest.mark.parametrize("original", ["a.tif", "a.xml"])
def test_fetch_discards_files_with_wrong_checksum(mirror, tmp_path, run_failing_command, original):
    (tmp_path / original).write_text("changed")
    assert "checksum" in run_failing_command("fetch", "nuclei")
    assert {path.name for path in (mirror / "nuclei").iterdir()} <= {"a.webp"}
