"""A Variant is one prompt on one model with one setting. All variants run as one job."""

import math
import time
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from workbench.api.deployment import Deployment
from workbench.api.tasks.scoring import tokenize
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.job import MapJob
from workbench.api.tasks.table.prompts import Prompts
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.store import CarriedOver
from workbench.api.tasks.table.task import Task
from workbench.render.job import JobProgress, JobView
from workbench.types.interrupts import uninterrupted

MAX_REMEMBERED_ROWS = 500_000  # of each model
_POLL_S, _SHOW_S = 0.01, 0.25


@dataclass
class Memory:
    """A Memory holds what evaluations have computed on one model, for as long as that model is there."""

    rows: CarriedOver = field(default_factory=lambda: CarriedOver(keeps_finished_jobs=True))
    seconds_per_row: dict[str, float] = field(default_factory=dict)


_memories: WeakKeyDictionary[Deployment, Memory] = WeakKeyDictionary()


def memory_of(deployment: Deployment) -> Memory:
    memory = _memories.setdefault(deployment, Memory())
    results = memory.rows.results
    for key in list(islice(results, max(0, len(results) - MAX_REMEMBERED_ROWS))):
        del results[key]
    return memory


class Variant:
    """A Variant checks its arguments as it is made, and has results once `run_all` has returned."""

    def __init__(
        self, names: dict[str, Any], label: str, deployment: Deployment, prompts: Prompts, task: Task
    ) -> None:
        self.names, self.label, self.deployment, self.task = names, label, deployment, task
        self.job = MapJob(deployment, prompts, task, memory_of(deployment).rows)
        self.results: list[RowResult] = []
        self.seconds = math.nan

    def count_prompt_tokens(self) -> int | None:
        """Return the tokens of all rows' prompts. Those of a checkpoint's rows are counted anew."""
        answered = [row for row, result in enumerate(self.results) if result.text is not None]
        unknown = [row for row in answered if self.results[row].prompt_tokens is None]
        if unknown and not self.deployment.has_steps:
            return None
        counted = tokenize(self.deployment, list(map(self.job._request_of, unknown)))
        return sum(map(len, counted)) + sum(self.results[row].prompt_tokens or 0 for row in answered)

    def finish(self, seconds: float) -> None:
        """Take the job's results. Rows that were reused cost what they did when they were computed."""
        self.job._raise_if_failed()
        results, rates = self.job._results, memory_of(self.deployment).seconds_per_row
        self.results = results.checked()
        key = keys.digest(
            keys.options_key(self.task.request, with_probabilities=self.task.options.probabilities),
            next(iter(results.rows), ""),
        )
        computed, reused = results.counts["computed"], results.counts["reused"]
        if computed and (computed > reused or key not in rates):
            rates[key] = seconds / computed
        self.seconds = rates.get(key, math.nan) * (computed + reused)


def run_all(variants: list[Variant]) -> None:
    """Run the variants in turn, each starting as the batch of the one before begins to drain."""
    view, started, last_end, shown_at = JobView(), list[Variant](), 0.0, 0.0

    def wait_until_at_most(variant: Variant, num_left: int) -> None:
        nonlocal shown_at
        job = variant.job
        while not (job._ended.wait(_POLL_S) or job.num_rows - job.num_done <= num_left):
            if time.monotonic() > shown_at + _SHOW_S:
                shown_at = time.monotonic()
                view.show(_progress(variants, variant))
        job._raise_if_failed()

    try:
        for variant, following in zip(variants, [*variants[1:], None], strict=True):
            started.append(variant)
            uninterrupted(variant.job._start)
            deployment = variant.deployment
            may_overlap = (
                following and following.deployment.telemetry is deployment.telemetry and deployment.has_steps
            )
            wait_until_at_most(variant, deployment.plan.max_batch if may_overlap else -1)
        for variant in variants:
            wait_until_at_most(variant, -1)
            job = variant.job
            assert job._run
            variant.finish(max(0, job._ended_at - max(job._run.computing_since or job._ended_at, last_end)))
            last_end = max(last_end, job._ended_at)
    finally:
        for variant in started:
            variant.job.cancel()
        if shown := [variant for variant in started if variant.job._run]:
            view.close(_progress(variants, shown[-1]))


def _progress(variants: list[Variant], current: Variant) -> JobProgress:
    """Return the current variant's latest rows, under the counts of all."""
    begun = [variant.job._progress() for variant in variants if variant.job._run]
    counts: dict[str, Any] = {
        name: sum(getattr(own, name) for own in begun)
        for name in ("done", "computed", "reused", "failed", "cut")
    }
    total, own = sum(variant.job.num_rows for variant in variants), current.job._progress()
    starts = [variant.job._run.computing_since for variant in variants if variant.job._run]
    now = time.monotonic()
    is_done = counts["done"] == total
    return replace(
        own,
        title="Evaluation" if is_done else current.label,
        total=total,
        seconds=now - min(filter(None, starts), default=now),
        latest=[] if is_done else own.latest,
        **counts,
    )
