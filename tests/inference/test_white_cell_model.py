import numpy as np
import pandas as pd
import tifffile
from conftest import DATA, require_data

import lymphoseg as ls
from lymphoseg.data.cohort import load_annotated_images

CROP_SIZE = 256


def read_held_out_images(model, count):
    "Read evenly spaced public images that `model` was not trained on."
    cohort = ls.Cohort.read(require_data(DATA / "wbc" / "cohort.csv")).where("site", "CellaVision", "BCISC")
    training_fingerprints = model.training_fingerprints
    samples = [
        sample
        for sample, image in load_annotated_images(cohort, need_mpp=False)
        if image.fingerprint not in training_fingerprints
    ]
    return [sample._replace(part="cell").read() for sample in samples[:: len(samples) // count][:count]]


def create_mosaic(images):
    "Arrange a crop of each of 16 images, and its labels, in a 4 × 4 grid."
    pixels = np.zeros((4 * CROP_SIZE, 4 * CROP_SIZE, 3), np.uint8)
    truth = np.zeros(pixels.shape[:2], np.int32)
    for index, image in enumerate(images):
        row, column = divmod(index, 4)
        window = np.s_[row * CROP_SIZE : (row + 1) * CROP_SIZE, column * CROP_SIZE : (column + 1) * CROP_SIZE]
        pixels[window] = image.pixels[:CROP_SIZE, :CROP_SIZE]
        labels = image.labels[:CROP_SIZE, :CROP_SIZE]
        truth[window] = np.where(labels, labels + 10 * index, 0)
    return pixels, truth


def test_bundled_model_segments_mosaic_of_held_out_crops(tmp_path, run_command, write_slide):
    model = ls.load_model("white-cells")
    images = read_held_out_images(model, 16)
    pixels, truth = create_mosaic(images)
    tifffile.imwrite(tmp_path / "mosaic.tif", pixels)
    write_slide(tmp_path / "slide.tif", pixels, None)
    inputs = [tmp_path / "mosaic.tif", tmp_path / "slide.tif"]
    run_command("segment", *inputs, "--model", "white-cells", "--tile", 256, "--out", tmp_path / "out")
    for name in ("mosaic", "slide"):
        scores = ls.evaluate(truth, tifffile.imread(tmp_path / "out" / f"{name}.labels.tif"))
        assert scores["dice"] > 0.93
        assert scores["f1"] > 0.9
        assert "area_px2" in pd.read_csv(tmp_path / "out" / f"{name}.nuclei.csv")
    assert "area_um2" in ls.segment(images[0].pixels, 0.1, model).table()


def test_bundled_model_detects_nothing_on_glass():
    glass = np.random.default_rng(0).integers(238, 243, (300, 300, 3), np.uint8)
    assert len(ls.segment(glass, model="white-cells")) == 0
