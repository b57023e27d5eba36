"""Whether a score has dropped. Scores and drops are in points, from 0 to 100."""

import math
from enum import IntEnum
from statistics import NormalDist

ALPHA = 0.05  # the chance of failing a model that has not changed
Z_ALPHA, Z_BETA = NormalDist().inv_cdf(1 - ALPHA), NormalDist().inv_cdf(0.8)
SIGMA, ALL_PROBLEMS = 50, 1319  # TensorRT-LLM's, for GSM8K


class Verdict(IntEnum):
    FAIL = -1
    INCONCLUSIVE = 0
    PASS = 1


def against_reference(score: float, reference: float, problems: int) -> dict[str, float]:
    """TensorRT-LLM's test. With fewer problems, a pass must rule out the drop that all would."""
    noise, least_noise = (SIGMA * math.sqrt(2 / n) for n in (problems, ALL_PROBLEMS))
    threshold, drop = reference - Z_ALPHA * noise, reference - score
    is_clear = drop + Z_BETA * noise <= (Z_ALPHA + Z_BETA) * least_noise
    verdict = _verdict(score < threshold, is_clear)
    return {"verdict": verdict, "score": score, "reference": reference, "threshold": threshold}


def against_baseline(lost: int, gained: int, problems: int, tolerance: float) -> dict[str, float]:
    """McNemar's exact one-sided test, and Agresti and Min's 95% bound on the drop."""
    flips, padded = lost + gained, problems + 2
    ways, as_extreme = 1, 0
    for fewer in range(gained + 1):
        as_extreme += ways
        ways = ways * (flips - fewer) // (fewer + 1)
    p_value = as_extreme / 2**flips
    noise = math.sqrt(flips + 1 - (lost - gained) ** 2 / padded)
    bound = 100 * (lost - gained + Z_ALPHA * noise) / padded
    return {
        "verdict": _verdict(p_value < ALPHA, bound <= tolerance),
        "drop": 100 * (lost - gained) / problems,
        "drop_at_most": bound,
        "p_value": p_value,
        "lost": lost,
        "gained": gained,
    }


def _verdict(has_dropped: bool, is_clear: bool) -> Verdict:
    return Verdict.FAIL if has_dropped else Verdict.PASS if is_clear else Verdict.INCONCLUSIVE
