"""The kernel's side of a worker."""

import os
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from workbench.engines.base import STOPPED
from workbench.engines.child import Child, entrypoint_command
from workbench.engines.diagnosis import diagnose
from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import Channel
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure, LaunchError, UnavailableError, innermost
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import AnyRequest, EngineCommand


def thread_settings(num_threads: int) -> dict[str, str]:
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


class WorkerClient:
    """A fresh interpreter, reached through a socket pair that has no name and no port.

    `bridge` is a module and its arguments, which stands in for a worker that is on another machine.
    """

    def __init__(self, plan: Plan, telemetry: Telemetry, bridge: Sequence[str] = ()) -> None:
        self.loaded: Future[EngineInfo] = Future()
        self._plan = plan
        self._telemetry = telemetry
        self._streams = OpenStreams()
        ours, theirs = socket.socketpair()
        with theirs:
            module, *arguments = bridge or ["workbench.entrypoints.worker"]
            command = entrypoint_command(module, str(theirs.fileno()), *arguments)
            self._child = Child(command, _environment(plan), telemetry.log, pass_fds=[theirs.fileno()])
        self.pid = None if bridge else self._child.pid
        self._channel: Channel[messages.FromWorker, messages.ToWorker] = Channel(ours, messages.FromWorker)
        self._reader = threading.Thread(target=self._read_messages, name="workbench-worker", daemon=True)
        self._reader.start()

    @property
    def failure(self) -> Failure | None:
        return self._streams.failure

    def submit(self, request: AnyRequest) -> EventStream:
        stream = self._streams.open(request.id, lambda: self._channel.send(messages.Cancel(request.id)))
        if not stream.ended:
            self._channel.send(messages.Submit(request))
        return stream

    def send_command(self, command: EngineCommand) -> None:
        self._channel.send(messages.Command(command))

    def log_stacks(self) -> None:
        if self.pid:
            self._child.send(signal.SIGUSR1)
            self._child.wait(0.3)

    def close(self) -> None:
        self._streams.close(STOPPED)
        self._child.kill()
        self._reader.join()

    def _read_messages(self) -> None:
        try:
            for message in self._channel:
                self._handle(message)
            self._child.wait(2)  # let it print its last words
        except Exception as error:
            problem = UnavailableError(
                f"The worker cannot be understood ({innermost(error)}).", "Launch it again."
            )
            self._streams.close(Failure.of(problem))
        ending = self._child.finish()
        self._channel.close()
        self._telemetry.abandon()
        dead = diagnose(
            UnavailableError, f"The model's process {ending}", self._child.last_lines(), self._plan.engine
        )
        self._streams.close(Failure.of(dead))
        if self.failure and not self.loaded.done():
            self.loaded.set_exception(self.failure.error())

    def _handle(self, message: messages.FromWorker) -> None:
        match message:
            case messages.Answered(request_id, event):
                if stream := self._streams.get(request_id):
                    stream.put(event)
            case messages.Reported(report):
                self._telemetry.apply(report)
            case messages.Loaded(info):
                self.loaded.set_result(info)
            case messages.Hello(messages.PROTOCOL_VERSION):
                self._channel.send(messages.Load(self._plan))
            case messages.Hello():
                changed = LaunchError(
                    "Workbench changed on disk after it was imported.", "Restart the kernel."
                )
                self._handle(messages.Ended(Failure.of(changed)))
            case messages.Ended(failure):
                self._streams.close(failure)
                self._child.kill()
