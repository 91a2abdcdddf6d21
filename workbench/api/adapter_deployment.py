"""An AdapterDeployment is a LoRA that runs on another deployment's engine."""

import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.engines.base import STOPPED
from workbench.engines.stream import EventStream
from workbench.types.errors import WorkbenchError
from workbench.types.internals import Adapter
from workbench.types.plan import Checkpoint
from workbench.types.records import State
from workbench.types.requests import AnyRequest, CompletionRequest


class AdapterDeployment(Deployment):
    """An AdapterDeployment has its base's engine and telemetry, and names its adapter in each request."""

    has_own_engine = False

    def __init__(self, base: Deployment, adapter: Adapter, checkpoint: Checkpoint, num_bytes: int) -> None:
        super().__init__(adapter.name, replace(base.plan, adapter=checkpoint))
        self.base, self.adapter, self.num_bytes = base, adapter, num_bytes
        self.telemetry, self._service = base.telemetry, base._service
        self._paused_threads, self._changing = base._paused_threads, base._changing
        self.pause_checks = base.pause_checks
        self._open = set[EventStream]()
        self._delete_copy = weakref.finalize(self, _delete, Path(adapter.file).parent, self._owner_pid)
        base.adapters.append(self)

    @property
    def state(self) -> State:
        return "stopped" if self._stopped else self.base.state

    @property
    def pids(self) -> list[int]:
        return []  # stopping it ends no process

    @property
    def place(self) -> str:
        return f"on the engine of {self.base.name}"

    def submit(self, request: AnyRequest) -> EventStream:
        self._open.add(stream := super().submit(replace(request, adapter=self.adapter)))
        stream.listen(lambda _: self._open.discard(stream) if stream.ended else None)
        return stream

    def _stop(self) -> None:
        self._stopped = True
        self.base.adapters = [each for each in self.base.adapters if each is not self]
        for stream in self._open.copy():
            stream.fail(STOPPED)
        self._delete_copy()
        if self.base.state == "ready":  # the engine then drops each adapter whose copy is gone
            with suppress(WorkbenchError):
                self.base.submit(CompletionRequest(prompt="", origin="trial", echo=True, generate=False))


def _delete(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)
