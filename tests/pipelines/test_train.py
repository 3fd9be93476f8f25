import pytest
import tifffile

import lymphoseg as ls
from lymphoseg.data.synthetic import generate_smear, write_smear_cohort
from lymphoseg.models.recipes import RECIPES, override_recipe


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mask-rcnn", {"network.pretrained": False, "network.features": 8, "network.regions": 8}),
        (
            "deeplabv3plus",
            {
                "network.pretrained": False,
                "network.encoder": "tu-resnet18.tv_in1k",
                "network.depth": 4,
                "network.features": 8,
            },
        ),
        ("wbc-attention", {"network.filters": 4, "colours": "macenko"}),
        ("nnunet", {"shrink": 8}),
    ],
)
@pytest.mark.usefixtures("coarse_tuning")
def test_white_cell_recipe_trains_and_segments(name, overrides, tmp_path):
    cohort = write_smear_cohort(tmp_path / "smears", 3)
    recipe = override_recipe(
        RECIPES[name], {"shrink": 2, "schedule.batch": 2, "schedule.crop": 64} | overrides
    )
    ls.train(cohort, tmp_path / "model", recipe, steps=2)
    model = ls.load_model(tmp_path / "model")
    assert (model.recipe.color_reference is None) == (name == "nnunet")
    assert ls.segment(generate_smear(9)[0][:101], model=model).labels.shape == (101, 128)
    file_names = {path.name for path in (tmp_path / "model").iterdir()}
    assert file_names == {"model.json", "weights.safetensors", "history.csv", "validation.csv"}


def test_color_reference_ignores_validation_images(tmp_path):
    cohort = write_smear_cohort(tmp_path / "smears", 4)
    overrides = {"network.filters": 2, "schedule.steps": 1, "schedule.batch": 2, "schedule.crop": 32}
    recipe = override_recipe(RECIPES["wbc-unet"], overrides)
    expected = ls.train(cohort, tmp_path / "first", recipe, ["C1"]).recipe.color_reference
    tifffile.imwrite(cohort.path.parent / "C1.tif", generate_smear(0)[0] // 2)
    assert ls.train(cohort, tmp_path / "second", recipe, ["C1"]).recipe.color_reference == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "cell-types", "--steps", 5], "--steps does not apply"),
        (["--recipe", "cut", "--validate-on", "S1"], "--validate-on does not apply"),
        (["--recipe", "cut-small", "--processes", 2], "--processes does not apply"),
        (["--recipe", "bag-of-features", "--seed", 0], "--seed does not apply"),
        (["--from", "default", "--rays", 16], "also need --recipe"),
        (["--from", "default", "--recipe", "cut"], "--from does not apply"),
        (["--from", "default", "--folds", 2], "cannot be combined"),
    ],
)
def test_inapplicable_option_is_rejected(tmp_path, run_failing_command, options, message):
    assert message in run_failing_command(
        "train", tmp_path / "cohort.csv", "--out", tmp_path / "model", *options
    )


@pytest.mark.parametrize(
    ("recipe", "columns", "message"),
    [
        ("cut", {"preparation": "CRYO"}, "needs CRYO and FFPE"),
        ("bag-of-features", {"diagnosis": ["a", "b"] * 4}, "has the diagnoses 'a' and 'b'"),
        ("bag-of-features", {"diagnosis": "a"}, "at least two classes"),
        ("cell-types", {}, "no column called 'cell_type'"),
    ],
)
def test_unsuitable_cohort_is_rejected(cohort, tmp_path, run_failing_command, recipe, columns, message):
    cohort.table.assign(**columns).to_csv(cohort.path, index=False)
    assert message in run_failing_command(
        "train", cohort.path, "--recipe", recipe, "--out", tmp_path / "model"
    )


def test_options_override_translator_recipe(cohort, tmp_path):
    cohort.table["mpp"] = 0.5
    translator = ls.train(cohort, tmp_path / "translator", "cut-small", steps=1, seed=3)
    assert translator.recipe.steps == 1
    assert translator.recipe.seed == 3
