"""Summarize a run's timings, and judge them against a target."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from workbench.benchmarking.load import Timing
from workbench.types.checking import refuse_unknown
from workbench.types.errors import InputError

ENOUGH_REQUESTS = 20  # with fewer, not even one lies beyond the 95th percentile
MAX_ERROR_SHARE = 0.05
_NEVER_S = 1e18  # numpy cannot interpolate toward infinity
# A target for one of these is an upper bound. Each has the wait that it measures, and its quantile.
LATENCIES = {
    "first_token_s": ("first_token", 0.5),
    "first_token_p95_s": ("first_token", 0.95),
    "latency_s": ("ended", 0.5),
    "latency_p95_s": ("ended", 0.95),
}
SPEEDS = ("tokens_per_s", "request_tokens_per_s", "requests_per_s")


def check_target(given: object) -> dict[str, float]:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and given):
        raise InputError("target must be a mapping such as {'first_token_p95_s': 1}.", option="target")
    refuse_unknown(map(str, given), [*LATENCIES, *SPEEDS], " in target")
    for name, bound in given.items():
        if isinstance(bound, bool) or not (isinstance(bound, Real) and 0 < float(bound) < math.inf):
            raise InputError(
                f"The target for {name} must be a number above 0, not {bound!r}.", option="target"
            )
    return {name: float(bound) for name, bound in given.items()}


def figures_of(timings: list[Timing], target: dict[str, float], *, generates: bool) -> dict[str, Any]:
    """Return a run's columns. The latencies are those of the calls that were answered."""
    answered = [timing for timing in timings if not timing.failure]
    seconds = max(timing.ended for timing in timings) - timings[0].due
    counts = [timing.count("completion_tokens" if generates else "prompt_tokens") for timing in answered]
    speeds = [
        (count / timing.num_requests - 1) / (timing.ended - timing.first_token)
        for timing, count in zip(answered, counts, strict=True)
        if timing.first_token and count and count > timing.num_requests
    ]
    figures = {
        "tokens_per_s": math.nan if None in counts else sum(filter(None, counts)) / seconds,
        "request_tokens_per_s": _quantile(speeds, 0.5),
        **{name: _quantile(_waits(answered, end), share) for name, (end, share) in LATENCIES.items()},
        "requests_per_s": len(answered) / seconds,
        "requests": len(timings),
        "errors": len(timings) - len(answered),
        "few_requests": len(answered) < ENOUGH_REQUESTS,
    }
    meets = all(_meets(name, bound, figures, answered) for name, bound in target.items())
    return figures | {"meets_target": meets if target else None}


def _meets(name: str, bound: float, figures: dict[str, Any], answered: list[Timing]) -> bool:
    """Judge one figure. A failed call counts as one that was too slow."""
    if figures["errors"] > MAX_ERROR_SHARE * figures["requests"]:
        return False
    if name in SPEEDS:
        return bool(figures[name] >= bound)
    end, share = LATENCIES[name]
    return _quantile([*_waits(answered, end), *[_NEVER_S] * figures["errors"]], share) <= bound


def _waits(timings: list[Timing], end: str) -> list[float]:
    return [moment - timing.due for timing in timings if (moment := getattr(timing, end))]


def _quantile(values: list[float], share: float) -> float:
    return float(np.quantile(values, share)) if values else math.nan
