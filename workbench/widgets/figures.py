"""From telemetry to what the dashboard draws. Its size is bounded, whatever the load."""

from itertools import takewhile
from statistics import median
from typing import Any

from workbench.types.records import EngineInfo, Report, RequestRecord, StepRecord
from workbench.widgets import server_figures

NUM_SECONDS = 60
NUM_STEPS = 120
MAX_ROWS = 24
MAX_CELLS = 1024
_MIN_CELLS = 256
_MIN_ROWS = 5  # finished requests fill the list up to this
_RECENT_REQUESTS = 20
_RATE_WINDOW_S = 2
_NUM_COLOURS = 6


def dashboard_state(report: Report, info: EngineInfo | None, now: float) -> dict[str, Any]:
    running = [r for r in report.requests if r.phase in ("prefill", "decode")]
    waiting = [r for r in report.requests if r.phase in ("queued", "preempted", "sent")]
    finished = [r for r in report.requests if r.phase == "done" and r.origin != "trial"]
    listed = [*running, *waiting, *finished[::-1][: max(0, _MIN_ROWS - len(running) - len(waiting))]]
    answered = [r for r in (*finished[-_RECENT_REQUESTS:], *running) if r.first_token is not None]
    steps = report.steps[-NUM_STEPS:]
    drafted = sum(step.drafted_tokens for step in steps)
    state: dict[str, Any] = {
        "engine": " · ".join(filter(None, (info.engine, info.device, info.quantization or info.dtype)))
        if info
        else "",
        "tiles": {
            "speed": round(_speed(report.steps, now), 1),
            "running": len(running),
            "waiting": len(waiting),
            "firstToken": _median_wait(answered),
            "cached": _cached_share(answered),
            "accepted": sum(s.accepted_tokens for s in steps) / drafted if drafted else None,
        },
        "speeds": _speeds(report.steps, now),
        "steps": {"prefill": [s.prefill_tokens for s in steps], "decode": [s.decode_tokens for s in steps]},
        "map": _kv_map(report, info) if info and "kv_map" in info.capabilities else None,
        "requests": [_row(record, report.texts.get(record.request_id, "")) for record in listed[:MAX_ROWS]],
        "unlisted": max(0, len(listed) - MAX_ROWS),
        "timeline": None,
        "usage": None,
    }
    return _for_a_server(state, report, now) if info and "steps" not in info.capabilities else state


def _for_a_server(state: dict[str, Any], report: Report, now: float) -> dict[str, Any]:
    """Its metrics cover all its clients, so they go before what we know of our own requests."""
    gauges, speed = server_figures.current(report.gauges, now), server_figures.speed(report.gauges, now)
    measured = {"running": gauges.running, "waiting": gauges.waiting}
    if gauges.prompt_tokens and gauges.cached_tokens is not None:
        measured["cached"] = gauges.cached_tokens / gauges.prompt_tokens
    tiles = state["tiles"] | {name: value for name, value in measured.items() if value is not None}
    requests = [record for record in report.requests if record.origin != "trial"]
    return state | {
        "tiles": tiles | {"speed": speed and round(speed, 1)},
        "speeds": server_figures.speeds(report.gauges, NUM_SECONDS),
        "steps": None,
        "timeline": server_figures.timeline(requests, now, NUM_SECONDS),
        "usage": None
        if gauges.kv_usage is None
        else {"share": gauges.kv_usage, "preemptions": gauges.preemptions},
    }


def totals(report: Report) -> dict[str, str]:
    requests = [record for record in report.requests if record.origin != "trial"]
    wait, share = _median_wait(requests), _cached_share(requests)
    return {
        "Recent requests": f"{len(requests):,}",
        "Tokens generated": f"{sum(record.completion_tokens or 0 for record in requests):,}",
        "Median time to first token": "none yet" if wait is None else f"{wait:.2f} s",
        "Prompt tokens from the cache": "unknown" if share is None else f"{share:.0%}",
    }


def _median_wait(records: list[RequestRecord]) -> float | None:
    waits = [record.first_token_s for record in records if record.first_token_s is not None]
    return round(median(waits), 3) if waits else None


def _cached_share(records: list[RequestRecord]) -> float | None:
    pairs = [
        (r.cached_tokens, r.prompt_tokens) for r in records if r.prompt_tokens and r.cached_tokens is not None
    ]
    return sum(cached for cached, _ in pairs) / sum(prompt for _, prompt in pairs) if pairs else None


def _end(step: StepRecord) -> float:
    return step.started + step.duration_s


def _speed(steps: list[StepRecord], now: float) -> float:
    recent = list(takewhile(lambda step: _end(step) > now - _RATE_WINDOW_S, reversed(steps)))
    seconds = now - recent[-1].started if recent else 0
    return sum(step.generated_tokens for step in recent) / seconds if seconds > 0 else 0


def _speeds(steps: list[StepRecord], now: float) -> list[int]:
    """Tokens in each whole second. The chart stops soon after the engine does, so an idle panel is silent."""
    counts = [0] * NUM_SECONDS
    first = int(min(now, _end(steps[-1]) + 2) if steps else now) - NUM_SECONDS
    for step in takewhile(lambda step: _end(step) >= first, reversed(steps)):
        if (index := int(_end(step)) - first) < NUM_SECONDS:
            counts[index] += step.generated_tokens
    return counts


def _kv_map(report: Report, info: EngineInfo) -> dict[str, Any]:
    """A character for each cell: "." free, "i" idle, "s" shared, or the digit of its owner's colour.

    Blocks are taken lowest first, so the map shows the start of the cache, and grows with its use.
    """
    span = min(info.num_blocks, max(_MIN_CELLS, 1 << max(report.blocks, default=0).bit_length()))
    per_cell = -(-span // MAX_CELLS)
    colours = {r.request_id: str(r.number % _NUM_COLOURS) for r in report.requests if r.phase != "done"}
    cells = ["."] * -(-span // per_cell)
    counts = {"free": info.num_blocks - len(report.blocks), "idle": 0, "owned": 0, "shared": 0}
    for index, block in report.blocks.items():
        counts[block.state] += 1
        if cells[index // per_cell] in ".i":  # blocks in use show over idle ones
            cells[index // per_cell] = (
                colours.get(block.owner or "", "0") if block.state == "owned" else block.state[0]
            )
    sizes = {"shown": span, "blocks": info.num_blocks, "blockTokens": info.block_tokens, "perCell": per_cell}
    return {"cells": "".join(cells), "counts": counts, **sizes}


def _row(record: RequestRecord, text: str) -> dict[str, Any]:
    return {
        "number": record.number,
        "colour": record.number % _NUM_COLOURS,
        "origin": record.origin,
        "phase": {"stop": "done", "length": "limit"}.get(record.finish_reason or "", record.finish_reason)
        or record.phase,
        "open": record.phase != "done",
        "prompt": record.prompt_tokens,
        "cached": record.cached_tokens,
        "output": record.completion_tokens,
        "text": " ".join(text[-200:].split()),
    }
