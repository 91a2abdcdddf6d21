"""An evaluation against its own `map` calls, and at ten times the rows.

python -m benchmarks.evaluation
"""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import workbench
from benchmarks.results import SMOL, Result, ratio_of, show
from benchmarks.workloads import words
from tests.support import tiny

_CHOICES = ["yes", "no"]
_rng = random.Random(0)


def _seconds(model: workbench.Model, num_rows: int, *, by_map: bool = False) -> float:
    """The rows and the prompts are new each time, so that no answer is remembered."""
    table = pd.DataFrame(
        [(words(_rng, 12), _rng.choice(_CHOICES)) for _ in range(num_rows)], columns=["text", "label"]
    )
    prompts = {name: f"{words(_rng, 20)}\nIs this a complaint? {{text}}" for name in "abc"}
    started = time.perf_counter()
    if by_map:
        for template in prompts.values():
            model.map(table, template, choices=_CHOICES)
    else:
        workbench.evaluate(table, prompts, gold="label", models=model, choices=_CHOICES)
    return time.perf_counter() - started


def _against_map(model: workbench.Model, num_rows: int, num_pairs: int, title: str) -> Result:
    _seconds(model, 20)
    pairs = [(_seconds(model, num_rows), _seconds(model, num_rows, by_map=True)) for _ in range(num_pairs)]
    measure = f"An evaluation of three prompts on {num_rows:,} rows, against its `map` calls, {title}"
    return ratio_of(measure, pairs, "{:.1f} s against {:.1f}", at_most=1.1)


def measure() -> Iterator[Result]:
    model = workbench.launch(SMOL, device="cpu")
    yield _against_map(model, 100, 9, "SmolLM2-135M")
    model.stop()
    with TemporaryDirectory() as folder:
        model = workbench.launch(tiny.save("llama", Path(folder) / "tiny"), device="cpu")
        yield _against_map(model, 1000, 3, "a tiny model")
        pairs = [(_seconds(model, 10_000) / 10, _seconds(model, 1000)) for _ in range(2)]
        yield ratio_of(
            "Its time for a row of 10,000, against one of 1,000",
            pairs,
            "{:.2f} ms against {:.2f}",
            at_most=1.1,
        )
        model.stop()


if __name__ == "__main__":
    show(measure())
