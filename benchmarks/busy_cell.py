"""Tokens a second while this process keeps one core busy, as a cell would, against while it waits.

python -m benchmarks.busy_cell SOURCE ...
"""

import sys
import time
from collections.abc import Iterator

import workbench
from benchmarks.results import SMOL, Result, ratio_of, show

_TOKENS = 200


def _speed(model: workbench.Model, *, is_busy: bool) -> float:
    started = time.perf_counter()
    stream = model.stream("Tell a long story.", max_tokens=_TOKENS, ignore_eos=True)
    while is_busy and not stream._events.ended:
        sum(range(10_000))
    return (stream.reply.usage.completion_tokens or 0) / (time.perf_counter() - started)


def measure(*sources: str) -> Iterator[Result]:
    for source in sources:
        model = workbench.launch(source, device="cpu")
        pairs = []
        for _ in range(3):
            pairs.append((_speed(model, is_busy=True), _speed(model, is_busy=False)))
        name = f"Speed beside a busy cell, {model._deployment.plan.engine}"
        model.stop()
        yield ratio_of(name, pairs, "{:.0f} tokens/s against {:.0f}", at_least=0.45)


if __name__ == "__main__":
    show(measure(*sys.argv[1:] or [SMOL]))
