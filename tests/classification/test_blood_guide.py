import shutil

import pandas as pd
import pytest

from lymphoseg.data.synthetic import write_smear_cohort
from lymphoseg.metrics.failures import FAILURE_TYPES
from lymphoseg.models.recipes import RECIPES, override_recipe


@pytest.mark.usefixtures("coarse_tuning")
def test_guide_commands_succeed(tmp_path, monkeypatch, run_command, run_failing_command, read_guide_commands):
    monkeypatch.chdir(tmp_path)
    small_recipe = override_recipe(RECIPES["white-cells"], {"schedule.batch": 2, "schedule.crop": 64})
    monkeypatch.setitem(RECIPES, "white-cells", small_recipe)
    cohort = write_smear_cohort(tmp_path / "smears", 12)
    cohort.path.unlink()
    table = cohort.table.replace({"lobed": "blast", "round": "=1+1"})
    table = table.assign(
        image="smears/" + table.image, labels="smears/" + table.labels, split=["train"] * 10 + ["test"] * 2
    )
    table.to_csv("cohort.csv", index=False)
    for command in read_guide_commands("blood"):
        run_command(*command)

    assert set(FAILURE_TYPES) <= set(pd.read_csv("scores.csv"))
    cells = pd.read_csv("flagged.csv").sort_values("area_px2").groupby("image").last()
    image_numbers = [int(name.removeprefix("smears/C").removesuffix(".tif")) for name in cells.index]
    assert cells.flagged.tolist() == [number % 2 == 0 for number in image_numbers]
    assert set(cells.cell_type) == {"blast", "'=1+1"}
    assert cells.seen_in_training.sum() == 10

    screen = ["screen", "smears", "--out", "again.csv", "--flag"]
    train = ["train", "cohort.csv", "--recipe", "cell-types"]
    assert "knows no type called 'x'" in run_failing_command(*screen, "x", "--model", "types")
    assert "not a cell classifier" in run_failing_command(*screen, "blast", "--model", "model")
    assert "already holds a model" in run_failing_command(*train, "--out", "model")
    shutil.copy("model/weights.safetensors", "types")
    assert "do not fit" in run_failing_command(*screen, "blast", "--model", "types")
