import cv2
import numpy as np
import pandas as pd
import pytest

import lymphoseg as ls
from lymphoseg.inference.quality import assess_field, assess_slide, is_dark_field, validate_illumination
from lymphoseg.inference.slide import SlideSegmenter
from lymphoseg.inference.tissue import Overview
from lymphoseg.io.slides import open_slide
from lymphoseg.models.architectures.unet import UNet
from lymphoseg.models.recipes import Recipe
from lymphoseg.models.registry import load_model


def create_table(count, area_um2):
    return pd.DataFrame({"area_um2": np.full(count, area_um2), "touches_border": False})


def place_on_background(pixels, value):
    "Return 128 × 128 of `pixels` on a canvas of 512 × 512."
    return np.pad(pixels[:128, :128], ((192, 192), (192, 192), (0, 0)), constant_values=value)


def create_fluorescence(sample, background, color):
    is_nucleus = sample[..., :1] < 110
    noise = np.random.default_rng(0).normal(0, 2, sample.shape) * (background > 0)
    return (is_nucleus * color + background + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("glass", [(242, 242, 242), (240, 232, 221), (170, 170, 170), (205, 220, 240)])
def test_tinted_glass_is_not_tissue(tmp_path, sample, write_slide, glass):
    pixels = place_on_background(sample, 255) / 255 * glass
    pixels += np.random.default_rng(0).normal(0, 1.5, pixels.shape)
    with open_slide(write_slide(tmp_path / "a.tif", pixels.clip(0, 255).astype(np.uint8), 0.5)) as slide:
        assert Overview(slide).tissue.mean() == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.parametrize("name", ["01_3.png", "01_5.png", "05_4.png", "11_3.png"])
def test_pale_stroma_is_not_tinted_glass(public_cohort, name):
    (row,) = [row for row in public_cohort if row.path.name == name]
    with row.open_slide() as slide:
        assert Overview(slide).tissue.mean() > 0.5


@pytest.mark.parametrize("background", [0, 6, 40])
@pytest.mark.parametrize("color", [(0, 0, 200), (60, 60, 60), (150, 200, 90)])
def test_brightfield_model_rejects_fluorescence(sample, background, color):
    with pytest.raises(ls.InputError, match="dark-field"):
        ls.segment(create_fluorescence(sample, background, color), 0.5)


def test_brightfield_model_rejects_fluorescence_slide(tmp_path, sample, write_slide):
    path = write_slide(tmp_path / "a.tif", create_fluorescence(sample, 0, (0, 0, 200)), 0.5)
    with open_slide(path) as slide, pytest.raises(ls.InputError, match=r"a\.tif: .*dark-field"):
        SlideSegmenter(slide, Overview(slide), load_model("default"), 256)


def test_one_channel_model_accepts_fluorescence(sample):
    recipe = Recipe("fluorescence", UNet(channels=1))
    validate_illumination(create_fluorescence(sample, 6, (60, 60, 60)), 0.5, recipe)


def test_fill_and_dark_tissue_are_not_dark_field(sample):
    assert not is_dark_field(place_on_background(sample, 0), 0.5)
    assert not is_dark_field(sample // 4, 0.5)
    assert not is_dark_field((255 * (sample / 255) ** 3).astype(np.uint8), 0.5)
    assert not is_dark_field(np.zeros_like(sample), 0.5)


@pytest.mark.parametrize(
    ("count", "area_um2", "expected"),
    [
        (200, 25, ""),
        (200, 4, "small nuclei"),
        (200, 200, "large nuclei"),
        (0, 25, "low density"),
        (2000, 4, "small nuclei; high density"),
    ],
)
def test_implausible_nuclei_are_flagged(sample, count, area_um2, expected):
    flags = assess_field(sample, 0.5, create_table(count, area_um2), load_model("default").recipe)
    assert flags == {"quality_flags": expected}


def test_blur_and_little_tissue_are_flagged(tmp_path, sample, write_slide):
    recipe = load_model("default").recipe
    table = create_table(30, 25)
    images = {
        "": sample,
        "blur": cv2.GaussianBlur(sample, (0, 0), 3),
        "little tissue": place_on_background(sample, 242),
    }
    for expected, pixels in images.items():
        assert assess_field(pixels, 0.5, table, recipe) == {"quality_flags": expected}
        with open_slide(write_slide(tmp_path / "a.tif", pixels, 0.5)) as slide:
            assert assess_slide(slide, Overview(slide), table, recipe) == {"quality_flags": expected}
