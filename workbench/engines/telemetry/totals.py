"""Keep sums over all of a model's requests, which the bounded records cannot give."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from workbench.types.records import RequestRecord

_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, float("inf"))


@dataclass
class Histogram:
    """A Histogram counts durations in buckets, which are not cumulative."""

    counts: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS_S))
    sum_s: float = 0
    bounds_s: tuple[float, ...] = _BOUNDS_S

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_s, seconds)] += 1
        self.sum_s += seconds


@dataclass
class Totals:
    """Totals sums a model's finished requests, except those of the self-test."""

    requests: Counter[str] = field(default_factory=Counter)  # by finish reason
    counts: Counter[str] = field(default_factory=Counter)  # by a record's field
    first_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)

    def add(self, record: RequestRecord) -> None:
        if record.origin == "trial" or record.finished is None:
            return
        self.requests[str(record.finish_reason)] += 1
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "num_preemptions"):
            if (value := getattr(record, name)) is not None:
                self.counts[name] += value
        if record.first_token_s is not None:
            self.first_token.add(record.first_token_s)
        self.duration.add(record.finished - record.submitted)
