import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from bringup.pipeline.scoring.verdicts import Verdict, against_baseline, against_reference


@pytest.mark.parametrize(("reference", "threshold"), [(95.0, 91.80), (94.52, 91.32)])
def test_the_whole_set_has_tensorrt_llms_threshold_and_no_doubt(reference, threshold):
    above, below = (against_reference(threshold + d, reference, 1319) for d in (0.01, -0.01))
    assert (above["verdict"], below["verdict"]) == (Verdict.PASS, Verdict.FAIL)


def test_few_problems_can_fail_but_hardly_pass():
    verdicts = [against_reference(score, 95, 200)["verdict"] for score in (86, 92, 95)]
    assert verdicts == [Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS]
    assert against_reference(100, 95, 16)["verdict"] == Verdict.INCONCLUSIVE


@given(st.integers(1, 1500), st.integers(0, 1500))
def test_the_paired_p_value_is_scipys(lost, gained):
    expected = binomtest(lost, lost + gained, alternative="greater").pvalue
    assert against_baseline(lost, gained, 3000, 2)["p_value"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("lost", "gained", "problems", "verdict"),
    [
        (0, 0, 1319, Verdict.PASS),
        (27, 26, 1319, Verdict.PASS),
        (36, 17, 1319, Verdict.FAIL),  # 1.4 points, which no reference's threshold would see
        (0, 0, 16, Verdict.INCONCLUSIVE),
        (10, 8, 200, Verdict.INCONCLUSIVE),
    ],
)
def test_paired_verdicts(lost, gained, problems, verdict):
    assert against_baseline(lost, gained, problems, 2)["verdict"] == verdict
