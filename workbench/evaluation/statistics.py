"""Give a score its 95% interval, and compare two variants on the same rows."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]

ALPHA = 0.05


def interval(scores: Scores) -> tuple[float, float]:
    """Return Wilson's interval for scores of 0 and 1, and Student's for any others."""
    count, mean = len(scores), float(scores.mean())
    if _are_binary(scores):
        z = NormalDist().inv_cdf(1 - ALPHA / 2)
        centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
        reach = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
        return max(0, centre - reach), min(1, centre + reach)
    if count < 2:
        return math.nan, math.nan
    reach = _critical_t(count - 1) * float(scores.std(ddof=1)) / math.sqrt(count)
    return mean - reach, mean + reach


def paired_p_value(one: Scores, other: Scores) -> float:
    """Return the two-sided p of McNemar's exact test for scores of 0 and 1, and else of a paired t-test."""
    differences = one - other
    if not differences.any() or len(differences) < 2:
        return 1.0
    if _are_binary(one) and _are_binary(other):
        wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
        total = wins + losses
        log_all = math.lgamma(total + 1) - total * math.log(2)
        shares = (
            math.exp(log_all - math.lgamma(k + 1) - math.lgamma(total - k + 1))
            for k in range(min(wins, losses) + 1)
        )
        return min(1, 2 * sum(shares))
    error = float(differences.std(ddof=1)) / math.sqrt(len(differences))
    return _t_tails(abs(float(differences.mean())) / error, len(differences) - 1) if error else 0.0


def are_significant(p_values: list[float]) -> list[bool]:
    """Judge several comparisons by Holm's method, since one of many would pass by chance."""
    found = [False] * len(p_values)
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[at] > ALPHA / (len(p_values) - rank):
            break
        found[at] = True
    return found


def _are_binary(scores: Scores) -> bool:
    return bool(np.isin(scores, (0, 1)).all())


def _t_tails(t: float, freedom: int) -> float:
    """Return the chance that Student's t is beyond ±t, by its finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    sine, cosine = math.sin(angle), math.cos(angle)
    steps = np.arange(2 + freedom % 2, freedom - 1, 2)
    series = 1 + float(np.cumprod(cosine**2 * (steps - 1) / steps).sum())
    if freedom % 2 == 0:
        return max(0, 1 - sine * series)
    return max(0, 1 - 2 / math.pi * (angle + (sine * cosine * series if freedom > 1 else 0)))


def _critical_t(freedom: int) -> float:
    low, high = 0.0, 13.0
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if _t_tails(middle, freedom) > ALPHA else (low, middle)
    return high
