import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from lymphoseg.stats.comparison import DICE_MARGINS, add_verdicts, compare_arms
from lymphoseg.studies.claims import Claims, summarize_training
from lymphoseg.study.project import RESULTS

NOISE = np.random.default_rng(0).normal(0, 0.01, 30)


def run_test(differences):
    first = pd.DataFrame({"patient": range(len(differences)), "dice": differences})
    row = {"family": ""} | compare_arms(first, first.assign(dice=0), "dice", DICE_MARGINS)
    return add_verdicts(pd.DataFrame([row])).iloc[0]


@pytest.mark.parametrize(
    ("differences", "published", "expected"),
    [
        (NOISE + 0.05, 0.1, "reproduced"),
        (NOISE - 0.05, -0.1, "reproduced"),
        (NOISE - 0.05, 0.1, "not reproduced"),
        (NOISE, 0.1, "not reproduced"),
        (NOISE, -0.1, "not reproduced"),
        (50 * (NOISE - NOISE.mean()), 0.1, "inconclusive"),
    ],
)
def test_verdict_on_a_difference(differences, published, expected):
    claims = Claims()
    claims.add_difference("", published, run_test(differences), ["a"])
    assert claims.table.verdict.item() == expected


@pytest.mark.parametrize(
    ("differences", "expected"),
    [(NOISE, "reproduced"), (NOISE + 0.1, "not reproduced"), (np.append(NOISE, [-0.6] * 2), "inconclusive")],
    ids=["equivalent", "different", "equivalent by ranks only"],
)
def test_verdict_on_equivalence(differences, expected):
    claims = Claims()
    claims.add_equivalence("", 0, run_test(differences), ["a"])
    assert claims.table.verdict.item() == expected


def test_unconverged_arm_and_synthetic_cohort_get_no_verdict():
    for claims, expected in (
        (Claims(["b"]), "at this budget"),
        (Claims(["b"], is_synthetic=True), "on these data"),
    ):
        claims.add_difference("", 0.1, run_test(NOISE - 0.05), ["a", "b"])
        claims.add_difference("", 0.1, None, ["a", "b"])
        assert claims.table.verdict.tolist() == [f"not testable {expected}", "not run"]


def test_convergence_needs_a_plateau_and_enough_validations():
    curves = {
        "level": [0.2, 0.5, 0.7, 0.8, 0.8, 0.79],
        "rising": [0.2, 0.5, 0.7, 0.8, 0.81, 0.82],
        "short": [0.8] * 5,
    }
    histories = pd.concat(
        pd.DataFrame(
            {
                "model": model,
                "step": np.arange(1, len(scores) + 1),
                "seconds": 1,
                "dice": scores,
                "pq": scores,
            }
        )
        for model, scores in curves.items()
    )
    assert summarize_training(histories, []).converged.to_dict() == {
        "level": True,
        "rising": False,
        "short": False,
    }


@pytest.mark.usefixtures("in_process_notebooks")
def test_text_follows_the_results_and_escapes_the_cohort_name(tmp_path, monkeypatch, run_command):
    directory = shutil.copytree(RESULTS / "frozen-to-paraffin", tmp_path / "results" / "frozen-to-paraffin")
    for module in ("notebook", "manuscript"):
        monkeypatch.setattr(f"lymphoseg.studies.{module}.RESULTS", directory.parent)
    monkeypatch.setattr("lymphoseg.studies.runner.FIGURES", tmp_path / "figures")

    provenance = json.loads((directory / "provenance.json").read_text())
    (directory / "provenance.json").write_text(json.dumps(provenance | {"cohort": "<i>a|b [@x] *c*.csv"}))
    history = pd.read_csv(directory / "history.csv")
    history.assign(step=history.step * 1000).to_csv(directory / "history.csv", index=False)
    permutations = pd.read_csv(directory / "permutations.csv")
    permutations.assign(demonstration=False, p=0.005).to_csv(directory / "permutations.csv", index=False)
    grid = pd.read_csv(directory / "grid.csv")
    grid["split"] = grid.groupby("arm").split.rank("dense")  # all arms get the same splits
    correct_counts = grid.arm.map({"paraffin": 80, "frozen": 60, "translated": 40}) + np.random.default_rng(
        0
    ).integers(9, size=len(grid))
    grid.assign(slides=100, right=correct_counts).to_csv(directory / "grid.csv", index=False)

    run_command("reproduce", "frozen-to-paraffin", "--out", tmp_path / "out")
    page = (tmp_path / "out" / "paper.html").read_text()
    verdicts = pd.read_csv(tmp_path / "out" / "frozen-to-paraffin" / "beside-the-paper.csv").verdict
    assert verdicts[:2].tolist() == ["reproduced", "not reproduced"]
    assert "Translation worsened the classification" in page
    assert "&lt;i&gt;a|b [@x] *c*.csv" in page.replace("\N{WORD JOINER}", "")
    assert "<i>" not in page
    assert "public" not in re.sub(r'src="[^"]*"', "", page[: page.index('id="supplement"')])
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r'id="([^"]+)"', page))
