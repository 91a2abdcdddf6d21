"""A MapJob works through a table on a thread of its own."""

import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Literal

import pandas as pd

from workbench.api.deployment import Deployment
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.checkpoint import TableCheckpoint
from workbench.api.tasks.table.columns import Columns
from workbench.api.tasks.table.dispatcher import RowDispatcher
from workbench.api.tasks.table.prompts import LookUp, Prompts
from workbench.api.tasks.table.row_result import NOT_RUN, RowResult
from workbench.api.tasks.table.task import RowRequests, Task
from workbench.render.job import JobProgress, JobView, ShownRow, job_bundle, summary
from workbench.render.page import Bundle, in_notebook
from workbench.types.errors import Failure, InputError, WorkbenchError, innermost

_INTERVAL_S = 0.25
_NUM_LATEST = 5
_UNKNOWN_BATCH = 16
_ATTACHED_NOTE = "An attached server does not tell when its weights change. Use a new checkpoint if they do."
_MIXED_WEIGHTS_NOTE = "The weights changed while it ran, so its rows come from several versions of them."


class MapJob:
    """A MapJob is a `Model.map` that runs in the background. `Model.start_map` returns one.

    Shown in a notebook, it keeps its progress bar up to date.

    Example:
        >>> job = model.start_map(df, "Summarize: {review}")
        >>> summaries = job.wait()
    """

    def __init__(
        self,
        deployment: Deployment,
        data: object,
        template: object,
        options: Mapping[str, object],
        *,
        earlier: "MapJob | None",
        look_up: LookUp = lambda _: None,
    ) -> None:
        deployment.check_takes_requests()
        self._deployment, self._prompts = deployment, Prompts(data, template, options, look_up)
        if self._prompts.has_media:
            deployment.check_takes_media()
        self._prompts.refuse_columns_in(options.get("system"))
        self._task = task = Task(deployment, options)
        scores, file = task.options.probabilities, task.options.checkpoint
        self._columns = Columns(task.request.constraint, with_probabilities=scores)
        self._key = keys.digest(
            keys.model_key(deployment), keys.options_key(task.request, with_probabilities=scores)
        )
        self._results = [NOT_RUN] * len(self._prompts)
        self._latest: deque[int] = deque(maxlen=_NUM_LATEST)
        self._counts = Counter[str]()
        self._notes = [_ATTACHED_NOTE] if file and deployment.plan.remote else []
        # The results of unfinished jobs, by key. Each job hands them to the next.
        self._carried_over: dict[str, RowResult] = earlier._carried_over if earlier else {}
        self._own_keys: list[str] = []
        self._failure: Failure | None = None
        self._started, self._ended_at = time.monotonic(), 0.0
        self._is_cancelled, self._ended = False, threading.Event()
        self._weights = self._retry_note = ""
        self._checkpoint = TableCheckpoint(file) if file else None
        threading.Thread(target=self._run, name="workbench-map", daemon=True).start()

    @property
    def status(self) -> Literal["running", "done", "cancelled", "failed"]:
        """Return "running", "done", "cancelled" or "failed". A "done" job may have rows with errors."""
        if not self._ended.is_set():
            return "running"
        return "failed" if self._failure else "done" if self.num_done == self.num_rows else "cancelled"

    @property
    def num_rows(self) -> int:
        """Return the number of rows in the table."""
        return len(self._results)

    @property
    def num_done(self) -> int:
        """Return the number of rows that have an answer or an error."""
        return self._counts["done"]

    @property
    def frame(self) -> pd.DataFrame:
        """Return the result so far, in the form of `Model.map`. Unreached rows have the error "Not run."."""
        return self._columns.frame(list(self._results), self._prompts.index)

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
        self._is_cancelled = True
        self._ended.wait()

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

    def _wait_for_frame(self, timeout: float | None, where: str) -> pd.DataFrame:
        if not self._ended.is_set():
            self._deployment.check_can_wait()
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The job is still running: {summary(self._progress())}")
        if self._failure:
            error = self._failure.error()
            if self.num_done:
                error.remedy += f" The {self.num_done:,} finished rows are in {where}.frame."
            raise Failure.of(error).error()
        return self.frame

    def _finish_in_view(self) -> pd.DataFrame:
        """Show the progress until the job ends, and return its frame. An interrupt cancels the job."""
        view = JobView()
        try:
            self._follow(view)
        except BaseException:
            self.cancel()
            view.close(self._progress())
            raise
        return self._wait_for_frame(None, "model.last_map")

    def _follow(self, view: JobView) -> None:
        while not self._ended.wait(_INTERVAL_S):
            view.show(self._progress())
        view.close(self._progress())

    def _run(self) -> None:
        try:
            # Within a paused() block, the weights are about to change.
            while self._deployment.in_paused_block and not self._is_cancelled:
                time.sleep(_INTERVAL_S)
            if live_model := self._deployment.live_model:
                live_model.refresh_fingerprint()
            self._weights = keys.weights_of(self._deployment)
            self._compute(self._reuse_results())
        except Exception as error:
            known = (
                error
                if isinstance(error, WorkbenchError)
                else WorkbenchError("The job failed.", detail=innermost(error))
            )
            self._failure = Failure.of(known)
        finally:
            if self._checkpoint:
                self._checkpoint.close()
            if self.num_done == self.num_rows and not self._failure:
                for key in self._own_keys:
                    self._carried_over.pop(key, None)
            self._own_keys = []
            self._ended_at = time.monotonic()
            self._ended.set()

    def _reuse_results(self) -> dict[int, tuple[str, list[int]]]:
        """Finish the rows that need no request: those with a stored result or an invalid prompt.

        Return each remaining prompt's digest and rows, keyed by its first row.
        """
        rows_by_prompt: dict[str, list[int]] = {}
        repeats = Counter[str]()
        for row in range(self.num_rows):
            if self._is_cancelled:  # reading many images takes a while
                break
            try:
                prompt = keys.digest(self._prompts.prompt(row).content)
            except InputError as error:
                self._set_result([row], RowResult(error=str(error)))
                continue
            if self._task.is_random:  # each repeat is a sample of its own
                repeats[prompt] += 1
                prompt += f"#{repeats[prompt]}"
            rows_by_prompt.setdefault(prompt, []).append(row)
        missing, unstored = {}, dict[str, RowResult]()
        for prompt, rows in rows_by_prompt.items():
            key = keys.digest(self._key, self._weights, prompt)
            stored = self._checkpoint.get(key) if self._checkpoint else None
            self._own_keys.append(key)
            result = stored or self._carried_over.get(key)
            # Only a new sample can pass where this one has failed.
            if result and not (self._task.is_random and self._task.is_invalid(result)):
                if not stored:
                    unstored[key] = result
                self._counts["reused"] += len(rows)
                self._set_result(rows, result)
            else:
                missing[rows[0]] = (prompt, rows)
        if self._checkpoint:
            self._checkpoint.put(unstored)
        return missing

    def _compute(self, missing: dict[int, tuple[str, list[int]]]) -> None:
        task = self._task
        width = max(
            1, (task.options.concurrency or _default_concurrency(self._deployment)) // task.num_requests
        )

        def row_requests(row: int) -> RowRequests:
            prompt = self._prompts.prompt(row)
            if prompt.media and not missing[row][0].startswith(keys.digest(prompt.content)):
                raise InputError("Its image changed while the job ran.", "Run it again.")
            return (yield from task.requests_for(prompt))

        dispatcher = RowDispatcher(self._deployment, row_requests, missing, width)
        try:
            while dispatcher.has_work and not self._is_cancelled:
                try:
                    dispatcher.advance()
                finally:
                    self._collect(dispatcher, missing)
        finally:
            dispatcher.close()

    def _collect(self, dispatcher: RowDispatcher, missing: dict[int, tuple[str, list[int]]]) -> None:
        """Take the dispatcher's results. A row counts as done only once the checkpoint has it."""
        results, dispatcher.results, self._retry_note = dispatcher.results, [], dispatcher.retry_note
        lasting = {
            keys.digest(self._key, weights, missing[row][0]): result
            for row, result, weights in results
            if weights is not None and not result.error
        }
        self._carried_over.update(lasting)
        try:
            if self._checkpoint and lasting:
                self._checkpoint.put(lasting)
        finally:
            for row, result, weights in results:
                self._counts["computed"] += len(missing[row][1])
                self._set_result(missing[row][1], result)
                if weights != self._weights and _MIXED_WEIGHTS_NOTE not in self._notes:
                    self._notes.append(_MIXED_WEIGHTS_NOTE)

    def _set_result(self, rows: list[int], result: RowResult) -> None:
        result = self._task.validate(result)
        for row in rows:
            self._results[row] = result
        self._latest.append(rows[0])
        if result.error:
            self._counts["cut" if result.finish_reason == "length" else "failed"] += len(rows)
        self._counts["done"] += len(rows)

    def _progress(self) -> JobProgress:
        latest = [(row, self._results[row]) for row in self._latest.copy()]
        status, counts = self.status, self._counts
        problem = self._failure.message if self._failure else ""
        waiting = self._deployment.pause_note.capitalize() or self._retry_note if status == "running" else ""
        return JobProgress(
            title=self._deployment.name,
            status=status,
            total=self.num_rows,
            seconds=(self._ended_at or time.monotonic()) - self._started,
            latest=[
                ShownRow(
                    str(self._prompts.index[row]),
                    self._prompts.excerpt(row),
                    result.text or "",
                    result.error or "",
                )
                for row, result in latest
            ],
            notes=[
                *self._notes,
                *filter(None, [waiting, problem]),
            ],
            **{name: counts[name] for name in ("done", "computed", "reused", "failed", "cut")},
        )


def _default_concurrency(deployment: Deployment) -> int:
    """Return how many requests to keep open.

    Our scheduler reserves a batch slot for other requests itself. A server has no priorities, so one slot is
    left free.
    """
    batch = deployment.plan.max_batch
    return min(512, 2 * batch if deployment.has_steps else max(1, batch - 1) if batch else _UNKNOWN_BATCH)
