"""A MapJob works through a table on a thread of its own."""

import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Literal, Self

import pandas as pd

from workbench.api.deployment import Deployment
from workbench.api.request_group import RequestGroup
from workbench.api.tasks.table.columns import Columns
from workbench.api.tasks.table.prompts import Prompts
from workbench.api.tasks.table.results import JobResults
from workbench.api.tasks.table.run import TableRun
from workbench.api.tasks.table.store import CarriedOver, RowStore
from workbench.api.tasks.table.task import Task
from workbench.render.job import JobProgress, JobView, ShownRow, job_bundle, summary
from workbench.render.page import Bundle, in_notebook
from workbench.types.errors import Failure, InputError, WorkbenchError, innermost
from workbench.types.interrupts import Flag, uninterrupted
from workbench.types.requests import Request

_INTERVAL_S = 0.25


class MapJob:
    """A MapJob is a `Model.map` that runs in the background. `Model.start_map` returns one.

    Shown in a notebook, it keeps its progress bar up to date. `await job` does what `wait` does, without
    blocking the event loop.

    Example:
        >>> job = model.start_map(df, "Summarize: {review}")
        >>> summaries = job.wait()
    """

    def __init__(
        self,
        deployment: Deployment,
        prompts: Prompts,
        task: Task,
        carried_over: CarriedOver,
        on_start: Callable[["MapJob"], None] = lambda _: None,
    ) -> None:
        self._deployment, self._prompts, self._task, options = deployment, prompts, task, task.options
        if prompts.has_media:
            deployment.check_takes_media()
        if prompts.is_conversation and not task.request.is_chat:
            raise InputError(
                f"{deployment.name} has no chat template, so it cannot read a list of messages.",
                "Make the template one text.",
                option="template",
            )
        self._columns = Columns(
            task.request.constraint, with_probabilities=options.probabilities, name=options.name
        )
        self._results, self._group = JobResults(len(self._prompts)), RequestGroup(deployment)
        self._carried_over = carried_over
        self._on_start = on_start
        self._run: TableRun | None = None
        self._store: RowStore | None = None
        self._failure: Failure | None = None
        self._ended, self._ended_at = Flag(), 0.0

    @property
    def status(self) -> Literal["running", "done", "cancelled", "failed"]:
        """Return "running", "done", "cancelled" or "failed". A "done" job may have rows with errors."""
        if not self._ended.is_set:
            return "running"
        return "failed" if self._failure else "done" if self.num_done == self.num_rows else "cancelled"

    @property
    def num_rows(self) -> int:
        """Return the number of rows in the table."""
        return len(self._prompts)

    @property
    def num_done(self) -> int:
        """Return the number of rows that have an answer or an error."""
        return self._results.counts["done"]

    @property
    def frame(self) -> pd.DataFrame:
        """Return the result so far, in the form of `Model.map`. Unreached rows have the error "Not run."."""
        return self._columns.frame(self._results.checked(), self._prompts.index)

    def wait(self, timeout: float | None = None) -> pd.DataFrame:
        """Wait until the job ends. An interrupt or a timeout leaves it running.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            The result, as `Model.map` returns it. After `cancel`, unreached rows have the error "Not run.".

        Raises:
            TimeoutError: The job is still running after `timeout`.
            WorkbenchError: The job has failed. Its finished rows are in `frame`.
        """
        return self._wait_for_frame(timeout, "the job's ")

    def cancel(self) -> None:
        """End the job, and wait until it has stopped. The finished rows stay in `frame`."""
        self._deployment.check_owner()
        self._group.cancel()
        if self._run:
            self._ended.wait()

    def __await__(self) -> Generator[Any, None, pd.DataFrame]:
        if not self._ended.is_set:
            self._deployment.check_can_wait()
        yield from self._ended.wait_async().__await__()
        return self.wait()

    def __repr__(self) -> str:
        return f"<MapJob {self.status}: {summary(self._progress())}>"

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return job_bundle(self._progress())

    def _ipython_display_(self) -> None:
        if not in_notebook():
            print(repr(self))
            return
        (view := JobView()).show(self._progress())
        threading.Thread(target=self._follow, args=(view,), name="workbench-map-view", daemon=True).start()

    def _request_of(self, row: int) -> Request:
        """Return the request that asks a row. Raise InputError if the row has no prompt."""
        key = self._results.keys.get(row, "")
        spans = () if self._task.request.is_chat else self._prompts.cell_spans(row)
        return self._task.request_of(self._prompts.messages(row), spans, key, "map")

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure.error()

    def _wait_for_frame(self, timeout: float | None, where: str) -> pd.DataFrame:
        if not self._ended.is_set:
            self._deployment.check_can_wait()
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The job is still running: {summary(self._progress())}")
        if self._failure:
            error = self._failure.error()
            if self.num_done:
                error.remedy += f" The {self.num_done:,} finished rows are in {where}.frame."
            raise Failure.of(error).error()
        return self.frame

    def _run_in_background(self) -> Self:
        try:
            uninterrupted(self._start)
            return self
        except BaseException:
            self.cancel()
            raise

    def _run_in_view(self) -> pd.DataFrame:
        """Run the job and show its progress, and return its frame. An interrupt cancels the job."""
        self._deployment.check_can_wait()
        view = JobView()
        try:
            uninterrupted(self._start)
            self._follow(view)
        except BaseException:
            self.cancel()
            if self._run:
                view.close(self._progress())
            raise
        return self._wait_for_frame(None, "model.last_map")

    def _start(self) -> None:
        self._store = store = RowStore(self._group, self._task, self._carried_over)
        self._run = run = TableRun(self._group, self._prompts, self._task, store, self._results)
        self._on_start(self)
        threading.Thread(target=self._work, args=(run, store), name="workbench-map", daemon=True).start()

    def _follow(self, view: JobView) -> None:
        while not self._ended.wait(_INTERVAL_S):
            view.show(self._progress())
        view.close(self._progress())

    def _work(self, run: TableRun, store: RowStore) -> None:
        is_finished = False
        try:
            try:
                run.compute_all()
                is_finished = self.num_done == self.num_rows and not self._results.outdated()
            finally:
                store.close(is_finished=is_finished)
        except WorkbenchError as error:
            self._failure = Failure.of(error)
        except BaseException as error:  # a validator of the user's may even exit
            self._failure = Failure.of(WorkbenchError("The job failed.", detail=innermost(error)))
        self._ended_at = time.monotonic()
        self._ended.set()

    def _progress(self) -> JobProgress:
        assert self._run
        assert self._store
        results, status = self._results, self.status
        latest = [(row, results.by_row[row]) for row in results.latest.copy()]
        problem = self._failure.message if self._failure else ""
        waiting = self._run.note or self._deployment.wait_note.capitalize() if status == "running" else ""
        num_outdated = 0 if status == "running" else sum(len(results.rows[key]) for key in results.outdated())
        outdated = f"{num_outdated:,} rows are from other weights, and have an error." if num_outdated else ""
        now = self._ended_at or time.monotonic()
        return JobProgress(
            title=self._deployment.name,
            status=status,
            total=self.num_rows,
            seconds=now - (self._run.computing_since or now),
            latest=[
                ShownRow(
                    str(self._prompts.index[row]),
                    self._prompts.excerpt(row),
                    result.text or "",
                    result.error or "",
                )
                for row, result in latest
            ],
            notes=list(filter(None, [self._store.note, outdated, waiting, problem])),
            **{name: results.counts[name] for name in ("done", "computed", "reused", "failed", "cut")},
        )
