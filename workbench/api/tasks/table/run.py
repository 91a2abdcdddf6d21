"""A TableRun does a job's work: it gives each row a key, reuses what is stored, and computes the rest."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from workbench.api.deployment import Deployment
from workbench.api.request_group import RequestGroup
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.backoff import Backoff, may_pass
from workbench.api.tasks.table.dispatcher import Computed, RowDispatcher
from workbench.api.tasks.table.prompts import Prompts
from workbench.api.tasks.table.results import JobResults
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.store import RowStore
from workbench.api.tasks.table.task import RowRequests, Task
from workbench.types.errors import InputError, WorkbenchError

_WAIT_S = 0.1
_SLICE_S = 0.02  # of reading the table, between two turns of the dispatcher
_UNKNOWN_BATCH = 16
_MAX_PASSES = 3  # over rows whose weights have changed since


class _CancelledError(Exception):
    """The job was cancelled while it checked its server or its stored rows."""


class TableRun:
    """A TableRun runs on the job's thread. Cancelling its group of requests ends it."""

    def __init__(
        self, group: RequestGroup, prompts: Prompts, task: Task, store: RowStore, results: JobResults
    ) -> None:
        self._group, self._deployment = group, group.deployment
        self._prompts, self._task, self._store, self._results = prompts, task, store, results
        self._backoff, self._doing = Backoff(), ""
        self.computing_since: float | None = None

    @property
    def note(self) -> str:
        """Say what the job waits for, if anything."""
        return self._backoff.note or self._doing

    def compute_all(self) -> None:
        """Give every row a result. If the weights change meanwhile, compute the earlier rows again."""
        with suppress(_CancelledError):
            self._check_version()
            self._dispatch(map(self._reuse, self._read_table()), self._keep)
            for number in range(1, _MAX_PASSES + 1):
                if self._deployment.in_paused_block and not self._results.outdated():
                    return
                self._check_version()
                if not (wanted := self._results.outdated()) or number == _MAX_PASSES:
                    return
                for key in wanted:
                    self._results.unset(key)
                self._dispatch(iter([self._reuse(wanted)]), self._keep)

    def _check_version(self) -> None:
        """Look at the weights, once a paused block and any outage of the server are over."""
        self._backoff = backoff = Backoff()
        self._doing = "Looking for stored rows…" if self._task.options.checkpoint else ""
        while not self._group.is_cancelled:
            if self._deployment.in_paused_block or backoff.remaining_s:
                time.sleep(_WAIT_S)
                continue
            try:
                self._results.latest_version = self._store.check_version()
                return backoff.record_success()
            except WorkbenchError as error:
                if not (may_pass(error) or self._group.is_cancelled):
                    raise
                backoff.record_failure(error)
        raise _CancelledError

    def _read_table(self) -> Iterator[list[str]]:
        """Give each row a key, or the error of an invalid prompt. Yield the new keys in slices."""
        repeats, old, is_sliced = Counter[str](), self._store.version_1, not self._store.needs_all_keys
        new: list[str] = []
        deadline = time.monotonic() + _SLICE_S
        for row in range(len(self._prompts)):
            if self._group.is_cancelled:
                return
            if is_sliced and time.monotonic() > deadline:
                yield new
                new, deadline = [], time.monotonic() + _SLICE_S
            try:
                key = keys.prompt_key(messages := self._prompts.messages(row))
            except InputError as error:
                self._results.refuse_row(row, str(error))
                continue
            repeat = None
            if self._task.is_sampled:  # each repeat is a draw of its own
                repeat = repeats[key] = repeats[key] + 1
                key += f"#{repeat}"
            if self._results.add_row(row, key):
                new.append(key)
                if old:
                    old.add(key, messages, repeat)
        yield new

    def _reuse(self, wanted: list[str]) -> list[str]:
        """Finish the rows that have a stored result, and return the keys of the others."""
        (found, version), missing = self._store.find(wanted, self._ask_again), []
        self._results.latest_version = version
        for key in wanted:
            if (result := found.get(key)) and not self._task.is_worth_another_draw(result):
                self._results.set(key, self._task.validate(result), "reused", version)
            else:
                missing.append(key)
        return missing

    def _ask_again(self, wanted: list[str]) -> dict[str, RowResult]:
        computed: Computed = []
        self._dispatch(iter([wanted]), computed.extend, "trial")
        if self._group.is_cancelled:  # too few answers show nothing about the stored ones
            raise _CancelledError
        if all(result.error for _, result, _ in computed):
            raise WorkbenchError(
                f"The stored rows cannot be checked against the server. {computed[0][1].error}"
            )
        return {key: result for key, result, _ in computed if not result.error}

    def _dispatch(
        self, slices: Iterator[list[str]], on_results: Callable[[Computed], None], origin: str = "map"
    ) -> None:
        """Compute the rows with these keys. The first ones run while the later slices are being made."""
        task, store = self._task, self._store
        concurrency = task.options.concurrency or _default_concurrency(self._deployment)

        def row_requests(key: str) -> RowRequests:
            if origin == "map" and self.computing_since is None:
                self.computing_since = time.monotonic()
            messages = self._prompts.messages(row := self._results.rows[key][0])
            if any(m.media for m in messages) and not key.startswith(keys.prompt_key(messages)):
                raise InputError("Its image changed while the job ran.", "Run it again.")
            spans = () if task.request.is_chat else self._prompts.cell_spans(row)
            return (yield from task.requests_for(task.request_of(messages, spans, key, origin)))

        width = max(1, concurrency // task.num_requests)
        dispatcher = RowDispatcher(self._group, row_requests, width, lambda: store.version)
        try:
            with closing(dispatcher):
                while not self._group.is_cancelled:
                    if (more := next(slices, None)) is None and not dispatcher.has_work:
                        return
                    dispatcher.add(more or ())
                    self._backoff, self._doing = dispatcher.backoff, ""
                    dispatcher.advance(_WAIT_S if more is None else 0)
                    on_results(dispatcher.take_results())
        finally:
            on_results(dispatcher.take_results())

    def _keep(self, computed: Computed) -> None:
        """Take new results. A row counts as done only once it is on a disk."""
        try:
            for version in {version for *_, version in computed if version is not None}:
                self._store.put({k: r for k, r, own in computed if own == version and not r.error}, version)
        finally:
            for key, result, own in computed:
                self._results.set(key, self._task.validate(result), "computed", own)


def _default_concurrency(deployment: Deployment) -> int:
    """Return how many requests to keep open.

    Our scheduler reserves a batch slot for other requests itself. A server has no priorities, so one slot is
    left free.
    """
    batch = deployment.plan.max_batch
    return min(512, 2 * batch if deployment.has_steps else max(1, batch - 1) if batch else _UNKNOWN_BATCH)
