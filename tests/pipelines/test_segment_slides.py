"""Streamed segmentation of whole slides."""

import json
import re
import shutil

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest
import shapely
import tifffile

import lymphoseg as ls
from lymphoseg.data.synthetic import generate_field
from lymphoseg.inference.predictor import Predictor
from lymphoseg.instances.boxes import Box
from lymphoseg.io.annotations import read_annotations
from lymphoseg.io.labels import read_labels, read_origin
from lymphoseg.io.slides import is_slide, open_slide
from lymphoseg.pipelines.batch import Batch

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tissue(sample):
    "The sample image, mirrored to 600 × 1000."
    return np.pad(sample, ((0, 300), (0, 500), (0, 0)), "symmetric")


@pytest.fixture
def predictor_calls(monkeypatch):
    "The precision of each `Predictor` call in this process."
    calls = []
    original_call = Predictor.__call__

    def record_call(predictor, *arguments):
        calls.append(predictor.precision)
        return original_call(predictor, *arguments)

    monkeypatch.setattr(Predictor, "__call__", record_call)
    return calls


def read_output_labels(directory, name="slide"):
    return read_labels(directory / f"{name}.labels.tif").labels


def assert_labels_agree(expected, actual, match_iou=0.8):
    assert ls.evaluate(expected, actual, match_iou=match_iou)["f1"] >= 0.995


@pytest.mark.parametrize(
    ("mpp", "tile_size"), [(0.5, 192), (0.5, 320), (0.5, 700), (0.3, 256), (0.25, 256), (0.17, 300)]
)
def test_tiled_labels_match_whole_image(tissue, write_slide, tmp_path, out, mpp, tile_size):
    height, width = min(701, int(176 / mpp)), min(903, int(226 / mpp))
    pixels = cv2.resize(tissue, None, None, 0.5 / mpp, 0.5 / mpp)[:height, :width]
    ls.segment_files(write_slide(tmp_path / "slide.tif", pixels, mpp), out, tile=tile_size)
    labels = read_output_labels(out)
    assert_labels_agree(ls.segment(pixels, mpp).labels, labels)

    assert (read_annotations(out / "slide.geojson").draw(Box.from_shape(labels.shape)) == labels).all()
    table = pd.read_csv(out / "slide.nuclei.csv").drop(columns="score")
    pd.testing.assert_frame_equal(table, ls.measure(labels, mpp, pixels), check_dtype=False, atol=1e-6)
    assert (tifffile.imread(out / "slide.labels.tif", level=1) == labels[::4, ::4]).all()


def test_percentile_normalization_is_per_slide(
    public_test_fields, keras_stardist, write_slide, tmp_path, out
):
    first, second = (field.pixels[:300, :400] for field in public_test_fields[:2])
    pixels = np.hstack([first, second // 2 + 120])
    ls.segment_files(write_slide(tmp_path / "slide.tif", pixels, 0.25), out, model=keras_stardist, tile=256)
    assert_labels_agree(ls.segment(pixels, model=keras_stardist).labels, read_output_labels(out))


def test_nucleus_on_tile_corner_is_detected_once(write_slide, tmp_path, out):
    pixels, expected = generate_field(1, (512, 512))
    interior = expected[250:, 250:]
    nucleus_id = interior[interior > 0][3000]
    centroid = np.argwhere(expected == nucleus_id).mean(axis=0).round().astype(int)
    pixels = np.roll(pixels, 256 - centroid, (0, 1))
    expected = np.roll(expected, 256 - centroid, (0, 1))
    ls.segment_files(write_slide(tmp_path / "slide.tif", pixels, 0.25), out, tile=256)
    predicted = read_output_labels(out)
    assert len(set(predicted[254:258, 254:258].ravel())) == 1
    assert ls.evaluate(expected == nucleus_id, predicted == predicted[256, 256])["dice"] > 0.85


def test_glass_and_scanner_fill_are_skipped(sample, write_slide, tmp_path, out, predictor_calls):
    pixels = np.random.default_rng(0).integers(238, 243, (2048, 2048, 3), np.uint8)
    pixels[1400:] = 0
    summary = ls.segment_files(write_slide(tmp_path / "glass.tif", pixels, 0.5), out, model="fast", tile=256)
    assert summary.nuclei[0] == 0
    assert json.loads((out / "glass.geojson").read_text())["features"] == []

    predictor_calls.clear()
    pixels[1400:] = 240
    pixels[700:1000, 700:1200] = sample
    summary = ls.segment_files(write_slide(tmp_path / "slide.tif", pixels, 0.5), out, model="fast", tile=256)
    assert len(predictor_calls) <= 6
    assert summary.nuclei[1] == pytest.approx(len(ls.segment(sample, 0.5, "fast")), rel=0.1)
    assert summary.tissue_mm2[1] == pytest.approx(0.15 * 0.25, rel=0.1)


@pytest.mark.parametrize("layout", ["ome", "planar", "12-bit", "rgba", "grayscale"])
def test_tiff_layout_preserves_pixels(tissue, write_slide, tmp_path, layout):
    tissue[:256] //= 20  # A dark window must not be rescaled.
    stored, options = {
        "ome": (tissue, {"ome": True}),
        "planar": (tissue, {"ome": True, "planar": True}),
        "12-bit": (tissue.astype(np.uint16) << 4, {}),
        "rgba": (np.dstack([tissue, np.full(tissue.shape[:2], 255, np.uint8)]), {}),
        "grayscale": (tissue[..., 0], {}),
    }[layout]
    expected = tissue[..., :1] if layout == "grayscale" else tissue
    path = write_slide(tmp_path / "é slide.TIF", stored, 0.4, **options)
    assert is_slide(path)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(0.4)
        for box in (Box(5, 9, 200, 300), Box(250, 700, 600, 1000)):
            assert (slide.read(box) == expected[box.get_slices()]).all()


def test_regions_limit_segmentation(tissue, write_slide, tmp_path, out, run_command, run_failing_command):
    slide = write_slide(tmp_path / "slide.tif", tissue, 0.5)
    region = shapely.Polygon([(100, 50), (900, 80), (500, 550)])
    regions_path = tmp_path / "slide.geojson"
    regions_path.write_text(shapely.to_geojson(region))
    run_command("segment", slide, "--model", "fast", "--regions", regions_path, "--out", out)
    table = ls.segment(tissue, 0.5, "fast").table()
    expected_count = shapely.intersects_xy(region, table.x_um * 2 + 0.5, table.y_um * 2 + 0.5).sum()
    summary = pd.read_csv(out / "summary.csv").iloc[0]
    assert summary.nuclei == pytest.approx(expected_count, abs=2)
    assert summary.tissue_mm2 == pytest.approx(region.area / 4e6, rel=0.05)

    regions_path.write_text(shapely.to_geojson(shapely.box(5000, 0, 6000, 900)))
    assert "outside" in run_failing_command("segment", slide, "--regions", regions_path, "--out", out)


def test_interrupted_run_resumes_and_finished_run_is_reused(
    sample, write_slide, tmp_path, out, predictor_calls
):
    slide = write_slide(tmp_path / "slide.tif", sample, 0.5)
    ls.segment_files(slide, tmp_path / "expected", tile=320)
    tile_count = len(predictor_calls)
    finished_count = 3
    assert tile_count > finished_count

    def raise_interrupt(completed, total):
        if completed == finished_count:
            raise KeyboardInterrupt

    for tile_size in (192, 320):
        with pytest.raises(KeyboardInterrupt):
            ls.segment_files(slide, out, tile=tile_size, on_tile=raise_interrupt)
    assert all(path.name.startswith(".") for path in out.iterdir())
    predictor_calls.clear()
    for _ in range(2):
        ls.segment_files(slide, out, tile=320)
        assert len(predictor_calls) == tile_count - finished_count
        for name in ("slide.geojson", "slide.nuclei.csv", "summary.csv", "report.html"):
            assert (out / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
    assert [path.name for path in out.glob(".*")] == [".lymphoseg.jsonl"]


def test_recorded_precision_is_the_one_used(
    sample, write_slide, field, tmp_path, out, predictor_calls, monkeypatch
):
    slide = write_slide(tmp_path / "slide.tif", sample[:260, :260], 0.5)
    for setting in ("", "float32"):
        monkeypatch.setenv("LYMPHOSEG_PRECISION", setting)
        summary = ls.segment_files([slide, field], out)
        origins = [read_origin(path) for path in out.glob("*.labels.tif")]
        assert set(summary.precision) == {origin["precision"] for origin in origins} == {predictor_calls[-1]}
        assert set(summary.model_checksum) == {ls.load_model("default").checksum}
    assert predictor_calls[-1] == "float32"


def test_damaged_tile_is_reported_and_rest_segmented(
    tissue, write_slide, corrupt_tile, field, tmp_path, out, run_failing_command
):
    slide = corrupt_tile(write_slide(tmp_path / "slide.tif", tissue, 0.5), 5)
    for _ in range(2):
        assert "slide.tif: the file is damaged at x 256 y 256" in run_failing_command(
            "segment", slide, field, "--model", "fast", "--out", out
        )
    labels = read_output_labels(out)
    assert not labels[270:500, 270:500].any()
    assert labels.max() > 0.8 * len(ls.segment(tissue, 0.5, "fast"))
    assert len(pd.read_csv(out / "summary.csv")) == 2
    assert "Incomplete" in (out / "report.html").read_text()


def test_invalid_slides_are_rejected(tissue, write_slide, tmp_path, out, run_failing_command, monkeypatch):
    valid_path = write_slide(tmp_path / "valid.tif", tissue, 0.5)
    valid_content = valid_path.read_bytes()
    for name, content, expected in [
        ("half.tif", valid_content[: len(valid_content) // 2], "truncated"),
        ("a.vsi", valid_content, "convert it to OME-TIFF"),
        ("a.ndpi", b"text", "cannot be read"),
        ("a.svs", b"text", "cannot be read"),
        ("a.mrxs", b"", "cannot be read"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert re.search(
            f"{name}: .*{expected}",
            run_failing_command("segment", tmp_path / name, "--mpp", 0.5, "--out", out),
        )
    assert "--mpp" in run_failing_command(
        "segment", write_slide(tmp_path / "no-mpp.tif", tissue, None), "--out", out
    )
    monkeypatch.setattr("lymphoseg.io.slides.MAX_SLIDE_PIXELS", 1000)
    assert "over the limit" in run_failing_command("segment", valid_path, "--out", out)
    assert not out.exists()


def test_slides_are_distributed_over_cluster(sample, write_slide, tmp_path, cluster, predictor_calls):
    slides = [
        write_slide(tmp_path / "a.tif", sample, 0.5),
        write_slide(tmp_path / "b.tif", sample[:260], 0.5),
    ]
    ls.segment_files(slides, tmp_path / "remote", model="fast", scheduler=cluster.address)
    assert not predictor_calls
    ls.segment_files(slides, tmp_path / "local", model="fast")
    for name in "ab":
        expected = read_output_labels(tmp_path / "local", name)
        assert_labels_agree(expected, read_output_labels(tmp_path / "remote", name), match_iou=0.5)


def test_aperio_slides(formats, out, run_command, run_failing_command):
    path = formats / "cmu-1-small-region.svs"
    run_command("segment", path, "--model", "fast", "--out", out)
    summary = pd.read_csv(out / "summary.csv").iloc[0]
    assert (summary.mpp, summary.mpp_source) == (0.499, "file")
    assert_labels_agree(ls.segment(path, model="fast").labels, read_output_labels(out, path.stem))
    assert "--mpp" in run_failing_command("segment", formats / "frozen-no-mpp.svs", "--out", out)
    with open_slide(formats / "frozen-no-mpp.svs") as slide:
        assert slide.read(Box(0, 0, 50, 60), level=1).shape == (50, 60, 3)


def test_dicom_slide(formats, tmp_path, out, run_failing_command):
    # The real file lacks a tag that the standard requires, so OpenSlide opens it only once that is added.
    assert "slide.dcm: cannot be read" in run_failing_command(
        "segment", formats / "slide.dcm", "--mpp", 0.25, "--out", out
    )
    dataset = pydicom.dcmread(formats / "slide.dcm")
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    directory = tmp_path / "series"
    directory.mkdir()
    dataset.save_as(directory / "a.dcm")
    shutil.copy(directory / "a.dcm", directory / "b.dcm")
    assert len(Batch(directory).samples) == 1
    with open_slide(directory / "a.dcm") as slide:
        assert slide.read(Box(0, 0, 500, 500)).std() > 10
