import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lymphoseg.stats.agreement import compute_paired_agreement
from lymphoseg.stats.groups import compare_groups, describe_comparisons


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    areas = rng.normal(40, 10, 12)
    columns = {
        "patient": [*"abcdefghijkl"] * 2,
        "preparation": np.repeat(["CRYO", "FFPE"], 12),
        "grade": ["high", "low"] * 12,
        "area": np.r_[areas - 1, areas] + rng.normal(0, 0.3, 24),
        "noise": rng.normal(0, 1, 24),
    }
    return pd.DataFrame(columns)


def test_preparations_are_paired_by_patient(patients):
    first, second = patients.area.to_numpy().reshape(2, 12)[:, 1:]
    tests = compare_groups(patients.drop(0).sample(frac=1, random_state=0), "preparation", ["area", "noise"])
    area = tests.iloc[0]
    assert area.p == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert area.p_adjusted == pytest.approx(2 * area.p)
    assert area.effect_size_low < area.effect_size < area.effect_size_high < 0
    assert area.lower_limit == pytest.approx(np.mean(first - second) - 1.96 * np.std(first - second, ddof=1))
    assert (area.agreement, tests.verdict.tolist()) == ("poor to excellent", ["different", "inconclusive"])
    assert describe_comparisons(tests)[-1].endswith("in only one group: a")


def test_effect_size_follows_the_rank_test(patients):
    patients["skewed"] = np.r_[1 + np.arange(11) / 20, -30, np.zeros(12)]
    (test,) = compare_groups(patients, "preparation", ["skewed"]).itertuples()
    assert (test.test, test.verdict) == ("Wilcoxon", "different")
    assert test.mean_first < test.mean_second
    assert 0 < test.effect_size_low < test.effect_size < test.effect_size_high
    assert test.effect_size == pytest.approx(test.difference / patients.skewed[:12].std())


def test_other_groups_are_compared_within_each_preparation(patients):
    tests = compare_groups(patients, "grade", ["area"])
    assert tests[["within", "design", "n_first"]].to_numpy().tolist() == [
        ["CRYO", "unpaired", 6],
        ["FFPE", "unpaired", 6],
    ]


def test_icc_penalizes_a_constant_bias():
    values = pd.Series([1.0, 2, 3, 4, 5])
    # Without residual error, ICC(A,1) is var / (var + bias² / 2).
    assert compute_paired_agreement(values + 2, values)["icc"] == pytest.approx(2.5 / 4.5)
    assert compute_paired_agreement(values, values)["icc"] == 1
    assert compute_paired_agreement(0 * values, 0 * values)["agreement"] == "undefined"
