"""Keep the results that a later job may reuse: in a checkpoint, and in memory after an unfinished job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from uuid import uuid4

from workbench.api.request_group import RequestGroup
from workbench.api.tasks.table import keys, server_check
from workbench.api.tasks.table.buffered_checkpoint import BufferedCheckpoint
from workbench.api.tasks.table.checkpoint_1 import Version1Rows
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.server_check import Probe
from workbench.api.tasks.table.task import Task

Ask = Callable[[list[str]], dict[str, RowResult]]  # computes the rows with these keys, and stores nothing

_USER_CODE = "Nothing is stored or reused while the model runs hooks or other code of yours."
_STILL_LOCKED = (
    "Another program is reading the checkpoint. The latest rows wait on this disk, and go in once it lets go."
)
_OTHER_ANSWERS = "The server answers differently now, so its earlier rows are not reused."


@dataclass
class CarriedOver:
    """CarriedOver holds what a model's unfinished jobs have computed. Each job hands it to the next."""

    results: dict[str, RowResult] = field(default_factory=dict)
    probes: dict[str, Probe] = field(default_factory=dict)  # of an attached server, by version
    keeps_finished_jobs: bool = False


class RowStore:
    """A RowStore finds and keeps one job's results, for one version of the model's weights at a time.

    A launched model has a single version. A live model's is its fingerprint. An attached server's is a name
    for its answers to a probe.
    """

    def __init__(self, group: RequestGroup, task: Task, carried_over: CarriedOver) -> None:
        self._group, self._task, self._carried_over = group, task, carried_over
        self._deployment = deployment = group.deployment
        file = task.options.checkpoint
        self._checkpoint = checkpoint = BufferedCheckpoint(file) if file else None
        is_old = checkpoint and checkpoint.has_rows_of_version_1
        self.version_1 = Version1Rows(checkpoint, deployment, task) if checkpoint and is_old else None
        self._options_key = keys.options_key(task.request, with_probabilities=task.options.probabilities)
        self._server_version = ""
        self._probe: Probe | None = None
        self._own_keys: set[str] = set()
        self._unconfirmed: list[str] = []  # stored since the server was last probed
        self.note = ""
        self.depends_on = [deployment]  # under user code in any of these, nothing is stored or reused

    @property
    def version(self) -> str:
        """Return the version of the weights, as it was last seen."""
        live_model = self._deployment.live_model
        return live_model.fingerprint if live_model else self._server_version

    @property
    def needs_all_keys(self) -> bool:
        """Return whether stored rows are judged together, so that `find` must get all keys at once."""
        has_rows = bool(self._carried_over.results or (self._checkpoint and self._checkpoint.has_rows))
        is_checked = self._deployment.plan.remote is not None and not self._task.is_sampled
        return self.version_1 is not None or (has_rows and is_checked)

    def check_version(self) -> str:
        """Look at the weights now, and return their version."""
        if live_model := self._deployment.live_model:
            live_model.refresh_fingerprint()
        # Without a checkpoint, a probe serves only the rerun of a sampled job that was interrupted.
        elif self._deployment.plan.remote and (
            self._checkpoint or (self._task.is_sampled and not self._probe)
        ):
            self._identify_server()
        return self.version

    def find(self, wanted: list[str], ask: Ask) -> tuple[dict[str, RowResult], str]:
        """Return the results that are known for the rows with these keys, and the version that gave them."""
        version = self.version  # a live model's may change at any time
        if self._is_off:
            self.note = _USER_CODE if self._checkpoint else ""
            return {}, version
        found = {key: result for key in wanted if (result := self._get(key, version))}
        if not self._holds_still(found, ask, self._probe):
            found = {}
            self._name_server()
            version = self.version
        old = self.version_1.find([key for key in wanted if key not in found]) if self.version_1 else {}
        if self._holds_still(old, ask, None):
            found |= old
        if self._checkpoint and self._checkpoint.is_writable:
            new = self._by_stored_key(found, version).items()
            self._checkpoint.put({key: result for key, result in new if not self._checkpoint.get(key)})
        return found, version

    def put(self, results: Mapping[str, RowResult], version: str) -> None:
        if self._is_off:
            return
        for key, result in results.items():
            self._own_keys.add(own := self._own_key(key, version, is_cut=result.finish_reason == "length"))
            self._carried_over.results[own] = result
        if self._checkpoint:
            self._checkpoint.put(stored := self._by_stored_key(results, version))
            self._unconfirmed += stored if self._probe else ()

    def close(self, *, is_finished: bool) -> None:
        if self._checkpoint:
            self._checkpoint.close()
            self.note = _STILL_LOCKED if self._checkpoint.has_unsent_rows else self.note
        for key in self._own_keys if is_finished and not self._carried_over.keeps_finished_jobs else ():
            self._carried_over.results.pop(key, None)
        self._own_keys, self._unconfirmed, self.version_1 = set(), [], None

    @property
    def _is_off(self) -> bool:
        return any(own.live_model and own.live_model.has_user_code for own in self.depends_on)

    @cached_property
    def _model_key(self) -> str:
        return keys.model_key(self._deployment)

    def _own_key(self, key: str, version: str, *, is_cut: bool) -> str:
        """Return a row's key for this model. Only an answer that was cut depends on the token limit."""
        return keys.digest(self._options_key, version, key, self._task.max_tokens if is_cut else None)

    def _by_stored_key(self, results: Mapping[str, RowResult], version: str) -> dict[str, RowResult]:
        own = {self._own_key(k, version, is_cut=r.finish_reason == "length"): r for k, r in results.items()}
        return {keys.digest(self._model_key, key): result for key, result in own.items()}

    def _get(self, key: str, version: str) -> RowResult | None:
        if not (self._checkpoint or self._carried_over.results):
            return None
        for is_cut in (False, True):
            own = self._own_key(key, version, is_cut=is_cut)
            result = self._checkpoint.get(keys.digest(self._model_key, own)) if self._checkpoint else None
            result = result or self._carried_over.results.get(own)
            if result and result.num_tokens <= self._task.max_tokens:
                self._own_keys.add(own)
                return result
        return None

    def _holds_still(self, found: dict[str, RowResult], ask: Ask, matched: Probe | None) -> bool:
        if not (found and self._deployment.plan.remote) or self._task.is_sampled:
            return True
        if not (holds := server_check.gives_again(found, ask, matched)):
            self.note = _OTHER_ANSWERS
        return holds

    def _identify_server(self) -> None:
        self._probe = now = server_check.probe(self._group)
        before = self._server_version
        stored = self._checkpoint.probes(self._model_key) if self._checkpoint else {}
        known = stored | self._carried_over.probes
        alike = [version for version, then in known.items() if server_check.is_same_server(then, now)]
        if before not in alike:
            if self._checkpoint and self._unconfirmed:  # either model may have written them
                self._checkpoint.remove(self._unconfirmed)
            if alike:
                self._name_server(alike[-1])
            else:
                self._name_server()
                self.note = _OTHER_ANSWERS if known else ""
        self._unconfirmed = []

    def _name_server(self, version: str | None = None) -> None:
        self._server_version = version or uuid4().hex
        if self._probe:
            self._carried_over.probes.setdefault(self._server_version, self._probe)
            if self._checkpoint and self._checkpoint.is_writable:
                self._checkpoint.put_probe(self._model_key, self._server_version, self._probe)
        else:  # the next job must find its rows under the version that needs no probe
            self._carried_over.results.clear()
            self._server_version = ""
