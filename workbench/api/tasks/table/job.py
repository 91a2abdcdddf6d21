"""A MapJob works through a table on a thread of its own."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal

import pandas as pd

from workbench.api.deployment import Deployment
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.columns import Columns
from workbench.api.tasks.table.dispatcher import RowDispatcher
from workbench.api.tasks.table.prompts import LookUp, Prompts
from workbench.api.tasks.table.row_result import NOT_RUN, RowResult
from workbench.api.tasks.table.store import CarriedOver, RowStore
from workbench.api.tasks.table.task import RowRequests, Task
from workbench.render.job import JobProgress, JobView, ShownRow, job_bundle, summary
from workbench.render.page import Bundle, in_notebook
from workbench.types.errors import Failure, InputError, WorkbenchError, innermost

Computed = list[tuple[str, RowResult, str | None]]  # a key, its result, and the version of the weights

_INTERVAL_S = 0.25
_NUM_LATEST = 5
_UNKNOWN_BATCH = 16
_MAX_PASSES = 3  # over rows whose weights have changed since
_OTHER_WEIGHTS = "The weights have changed since this row was computed. Run it again once they are at rest."


class _CancelledError(Exception):
    """The job was cancelled while it checked its stored rows."""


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
        look_up: LookUp | None = None,
    ) -> None:
        deployment.check_takes_requests()
        self._deployment, self._prompts = deployment, Prompts(data, template, options, look_up)
        if self._prompts.has_media:
            deployment.check_takes_media()
        self._task = task = Task(deployment, options)
        self._columns = Columns(task.request.constraint, with_probabilities=task.options.probabilities)
        self._results = [NOT_RUN] * len(self._prompts)
        self._rows: dict[str, list[int]] = {}  # by key; they get one answer
        self._versions: dict[str, str | None] = {}  # of the weights that gave each key its result
        self._latest_version = ""
        self._latest: deque[int] = deque(maxlen=_NUM_LATEST)
        self._counts = Counter[str]()
        self._failure: Failure | None = None
        self._started, self._ended_at = time.monotonic(), 0.0
        self._is_cancelled, self._ended = False, threading.Event()
        self._doing = ""
        self._carried_over: CarriedOver = earlier._carried_over if earlier else CarriedOver()
        self._store = RowStore(deployment, task, self._carried_over)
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
        results = list(self._results)
        for key in self._outdated():
            for row in self._rows[key]:
                results[row] = results[row]._replace(error=results[row].error or _OTHER_WEIGHTS)
        return self._columns.frame(results, self._prompts.index)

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
            with suppress(_CancelledError):
                self._compute_all()
        except Exception as error:
            known = (
                error
                if isinstance(error, WorkbenchError)
                else WorkbenchError("The job failed.", detail=innermost(error))
            )
            self._failure = Failure.of(known)
        finally:
            self._store.close(
                is_finished=self.num_done == self.num_rows and not (self._failure or self._outdated())
            )
            self._ended_at = time.monotonic()
            self._ended.set()

    def _compute_all(self) -> None:
        """Give every row a result. If the weights change meanwhile, compute the earlier rows again."""
        self._group_rows()
        for number in range(_MAX_PASSES + 1):
            while (
                self._deployment.in_paused_block and not self._is_cancelled
            ):  # the weights are about to change
                time.sleep(_INTERVAL_S)
            if self._is_cancelled:
                return
            self._doing = "Looking for stored rows…" if self._task.options.checkpoint else ""
            self._latest_version = self._store.check_version()
            wanted = self._outdated() if number else list(self._rows)
            if not wanted or number == _MAX_PASSES:
                return
            for key in wanted if number else ():
                self._unset_result(key)
            self._dispatch(self._reuse(wanted), self._keep)
            if self._deployment.in_paused_block and not self._outdated():
                return

    def _group_rows(self) -> None:
        """Give each row a key, or the error of an invalid prompt."""
        repeats, old = Counter[str](), self._store.version_1
        for row in range(self.num_rows):
            if self._is_cancelled:  # reading many images takes a while
                break
            try:
                key = keys.prompt_key(messages := self._prompts.messages(row))
            except InputError as error:
                self._set_result([row], RowResult(error=str(error)))
                continue
            repeat = None
            if self._task.is_sampled:  # each repeat is a draw of its own
                repeat = repeats[key] = repeats[key] + 1
                key += f"#{repeat}"
            if old and key not in self._rows:
                old.add(key, messages, repeat)
            self._rows.setdefault(key, []).append(row)

    def _reuse(self, wanted: list[str]) -> list[str]:
        """Finish the rows that have a stored result, and return the keys of the others."""
        found = self._store.find(wanted, self._ask_again)
        self._latest_version, missing = self._store.version, []
        for key in wanted:
            if (result := found.get(key)) and not self._task.is_worth_another_draw(result):
                self._counts["reused"] += len(self._rows[key])
                self._versions[key] = self._latest_version
                self._set_result(self._rows[key], result)
            else:
                missing.append(key)
        return missing

    def _ask_again(self, wanted: list[str]) -> dict[str, RowResult]:
        computed: Computed = []
        self._dispatch(wanted, computed.extend, "trial")
        if self._is_cancelled:  # too few answers show nothing about the stored ones
            raise _CancelledError
        if all(result.error for _, result, _ in computed):
            raise WorkbenchError(
                f"The stored rows cannot be checked against the server. {computed[0][1].error}"
            )
        return {key: result for key, result, _ in computed if not result.error}

    def _dispatch(
        self, wanted: list[str], on_results: Callable[[Computed], None], origin: str = "map"
    ) -> None:
        task, store = self._task, self._store
        concurrency = task.options.concurrency or _default_concurrency(self._deployment)

        def row_requests(at: int) -> RowRequests:
            messages = self._prompts.messages(row := self._rows[wanted[at]][0])
            if any(m.media for m in messages) and not wanted[at].startswith(keys.prompt_key(messages)):
                raise InputError("Its image changed while the job ran.", "Run it again.")
            spans = () if task.request.is_chat else self._prompts.cell_spans(row)
            return (yield from task.requests_for(messages, spans, wanted[at], origin))

        width = max(1, concurrency // task.num_requests)
        dispatcher = RowDispatcher(
            self._deployment, row_requests, range(len(wanted)), width, lambda: store.version
        )
        try:
            while dispatcher.has_work and not self._is_cancelled:
                try:
                    dispatcher.advance()
                finally:
                    results, dispatcher.results, self._doing = dispatcher.results, [], dispatcher.retry_note
                    on_results([(wanted[at], result, version) for at, result, version in results])
        finally:
            dispatcher.close()

    def _keep(self, computed: Computed) -> None:
        """Take new results. A row counts as done only once the checkpoint has it."""
        try:
            for version in {version for *_, version in computed if version is not None}:
                self._store.put({k: r for k, r, own in computed if own == version and not r.error}, version)
        finally:
            for key, result, own in computed:
                self._counts["computed"] += len(self._rows[key])
                self._versions[key] = own
                self._latest_version = self._latest_version if own is None else own
                self._set_result(self._rows[key], result)

    def _outdated(self) -> list[str]:
        """Return the keys whose result is not from the latest weights that the job has seen."""
        return [key for key, version in self._versions.copy().items() if version != self._latest_version]

    def _set_result(self, rows: list[int], result: RowResult) -> None:
        result = self._task.validate(result)
        for row in rows:
            self._results[row] = result
        self._latest.append(rows[0])
        self._count(result, len(rows))

    def _unset_result(self, key: str) -> None:
        rows = self._rows[key]
        self._count(self._results[rows[0]], -len(rows))
        del self._versions[key]
        for row in rows:
            self._results[row] = NOT_RUN

    def _count(self, result: RowResult, num_rows: int) -> None:
        if result.error:
            self._counts["cut" if result.finish_reason == "length" else "failed"] += num_rows
        self._counts["done"] += num_rows

    def _progress(self) -> JobProgress:
        latest = [(row, self._results[row]) for row in self._latest.copy()]
        status, counts = self.status, self._counts
        problem = self._failure.message if self._failure else ""
        waiting = self._deployment.pause_note.capitalize() or self._doing if status == "running" else ""
        num_outdated = 0 if status == "running" else sum(len(self._rows[key]) for key in self._outdated())
        outdated = f"{num_outdated:,} rows are from other weights, and have an error." if num_outdated else ""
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
            notes=list(filter(None, [self._store.note, outdated, waiting, problem])),
            **{name: counts[name] for name in ("done", "computed", "reused", "failed", "cut")},
        )


def _default_concurrency(deployment: Deployment) -> int:
    """Return how many requests to keep open.

    Our scheduler reserves a batch slot for other requests itself. A server has no priorities, so one slot is
    left free.
    """
    batch = deployment.plan.max_batch
    return min(512, 2 * batch if deployment.has_steps else max(1, batch - 1) if batch else _UNKNOWN_BATCH)
