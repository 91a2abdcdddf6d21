"""A WorkerClient is the kernel's side of a worker."""

import os
import signal
import socket
from collections.abc import Sequence
from concurrent.futures import Future

from workbench.engines.base import STOPPED
from workbench.engines.child import Child, Role, entrypoint_command
from workbench.engines.diagnosis import diagnose
from workbench.engines.rpc import messages
from workbench.engines.rpc.client import EngineClient
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure, LaunchError, UnavailableError, innermost
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo

_CHANGED_ON_DISK = Failure.of(
    LaunchError("Workbench changed on disk after it was imported.", "Restart the kernel.")
)


def thread_settings(num_threads: int) -> dict[str, str]:
    """Return the environment variables for a process that runs a model on `num_threads` threads."""
    return {
        "OMP_NUM_THREADS": str(num_threads),
        # OpenMP threads that spin for long make a step many times slower when a cell takes one core.
        "GOMP_SPINCOUNT": "5000",
        "KMP_BLOCKTIME": "0",
        "MALLOC_ARENA_MAX": "1",  # glibc never returns the top of its other arenas
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTORCH_ENABLE_MPS_FALLBACK": "1",
    }


def _environment(plan: Plan) -> dict[str, str]:
    is_set = plan.options.threads or plan.options.replicas
    own = {"OMP_NUM_THREADS": str(plan.num_threads)} if is_set else {}
    return thread_settings(plan.num_threads or 1) | dict(os.environ) | own


class WorkerClient(EngineClient):
    """This Engine runs in a fresh interpreter, reached through a socket pair that has no name and no port.

    With `driver_arguments`, the child is a Ray driver, which stands in for a worker on another machine.
    """

    def __init__(self, plan: Plan, telemetry: Telemetry, driver_arguments: Sequence[str] = ()) -> None:
        self.loaded: Future[EngineInfo] = Future()
        self._plan = plan
        role: Role = "ray_driver" if driver_arguments else "worker"
        ours, theirs = socket.socketpair()
        with theirs:
            command = entrypoint_command(role, str(theirs.fileno()), *driver_arguments)
            self._child = Child(command, _environment(plan), telemetry.log, pass_fds=[theirs.fileno()])
        self.pid = None if driver_arguments else self._child.pid
        super().__init__(ours, telemetry)

    def log_stacks(self) -> None:
        if self.pid:
            self._child.send(signal.SIGUSR1)
            self._child.wait(0.3)

    def close(self) -> None:
        self._streams.close(STOPPED)
        self._child.kill()
        self._reader.join()

    def _handle(self, message: messages.FromServer) -> None:
        match message:
            case messages.Hello(messages.PROTOCOL_VERSION):
                self._channel.send(messages.Load(self._plan))
            case messages.Hello():
                self._handle(messages.Ended(_CHANGED_ON_DISK))
            case messages.Loaded(info):
                self.loaded.set_result(info)
            case messages.Ended(failure):
                self._streams.close(failure)
                self._child.kill()
            case _:
                super()._handle(message)

    def _on_disconnect(self, error: Exception | None) -> None:
        if error:
            cause = f"The worker cannot be understood ({innermost(error)})."
            self._streams.close(Failure.of(UnavailableError(cause, "Launch it again.")))
        else:
            self._child.wait(2)  # let it print its last lines
        event = f"The model's process {self._child.finish()}"
        self._channel.close()
        self.telemetry.abandon()
        dead = diagnose(UnavailableError, event, self._child.last_lines(), self._plan.engine)
        self._streams.close(Failure.of(dead))
        if self.failure and not self.loaded.done():
            self.loaded.set_exception(self.failure.error())
