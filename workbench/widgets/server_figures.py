"""What the dashboard draws for a whole server: its own metrics, and its requests as seen from our side."""

from itertools import pairwise
from typing import Any

from workbench.types.records import Gauges, RequestRecord

_STALE_S = 5
_RATE_READINGS = 3
_MAX_BARS = 200


def current(readings: list[Gauges], now: float) -> Gauges:
    """Blank when the server has stopped answering."""
    return readings[-1] if readings and now - readings[-1].time < _STALE_S else Gauges(time=now)


def speed(readings: list[Gauges], now: float) -> float | None:
    return _rate(readings[-_RATE_READINGS:][0], current(readings, now)) if readings else None


def speeds(readings: list[Gauges], count: int) -> list[int] | None:
    """One for each reading. They stop soon after the work does, so an idle panel is silent."""
    rates = [_rate(*pair) for pair in pairwise(readings)]
    if all(rate is None for rate in rates):
        return None
    last_busy = max((index for index, rate in enumerate(rates) if rate), default=0)
    return ([0] * count + [round(rate or 0) for rate in rates[: last_busy + 2]])[-count:]


def timeline(records: list[RequestRecord], now: float, seconds: int) -> dict[str, Any]:
    """A bar for each request of the last `seconds` of work: its lane, then when it was sent, answered and
    done, as shares of that time."""
    end = max((record.finished or now for record in records), default=now)
    recent = [record for record in records if (record.finished or now) > end - seconds]
    lanes: list[float] = []  # when each is free again
    bars = []
    for record in sorted(recent, key=lambda record: record.submitted)[-_MAX_BARS:]:
        done = record.finished or now
        lane = next((index for index, free in enumerate(lanes) if free <= record.submitted), len(lanes))
        lanes[lane : lane + 1] = [done]
        times = (record.submitted, record.first_token or done, done)
        bars.append([lane, *(round(max(0, 1 - (end - time) / seconds), 4) for time in times)])
    return {"lanes": len(lanes), "bars": bars}


def _rate(earlier: Gauges, later: Gauges) -> float | None:
    if earlier.generated_tokens is None or later.generated_tokens is None or later.time <= earlier.time:
        return None
    return max(0, later.generated_tokens - earlier.generated_tokens) / (later.time - earlier.time)
