"""The kernel's side of a worker."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from workbench.engines.base import STOPPED
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.telemetry import Telemetry
from workbench.engines.worker import messages
from workbench.engines.worker.channel import Channel
from workbench.types.errors import Failure, LaunchError, UnavailableError, innermost
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import Request

# The package's own folder is a last resort, for a checkout that was never installed.
_ENTRY = "import sys; sys.path.append(sys.argv[1]); from workbench.engines.worker.main import main; main()"


def _environment(plan: Plan) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(plan.num_threads),
        # OpenMP threads that spin for long make a step many times slower when a cell takes one core.
        "GOMP_SPINCOUNT": "5000",
        "KMP_BLOCKTIME": "0",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTORCH_ENABLE_MPS_FALLBACK": "1",
    }
    return defaults | dict(os.environ) | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


class WorkerEngine:
    """A fresh interpreter, reached through a socket pair that has no name and no port."""

    def __init__(self, plan: Plan, telemetry: Telemetry) -> None:
        self.loaded: Future[EngineInfo] = Future()
        self._plan = plan
        self._telemetry = telemetry
        self._streams = OpenStreams()
        ours, theirs = socket.socketpair()
        with theirs:
            root = str(Path(__file__).parents[3])
            self._process = subprocess.Popen(
                # -P: a file beside the notebook, such as random.py, must not shadow a library.
                [sys.executable, "-P", "-c", _ENTRY, root, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=_environment(plan),
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group
            )
        self.pid = self._process.pid
        self._channel: Channel[messages.FromWorker, messages.ToWorker] = Channel(ours, messages.FromWorker)
        self._output_reader = threading.Thread(target=self._read_output, name="workbench-log", daemon=True)
        self._reader = threading.Thread(target=self._read_messages, name="workbench-worker", daemon=True)
        self._output_reader.start()
        self._reader.start()

    @property
    def failure(self) -> Failure | None:
        return self._streams.failure

    def submit(self, request: Request) -> EventStream:
        stream = self._streams.open(request.id, lambda: self._channel.send(messages.Cancel(request.id)))
        if not stream.ended:
            self._channel.send(messages.Submit(request))
        return stream

    def close(self) -> None:
        self._streams.close(STOPPED)
        self._kill()
        self._reader.join()

    def _kill(self) -> None:
        if self._process.returncode is None:  # once reaped, its id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                self._telemetry.log(line.decode(errors="replace"))

    def _read_messages(self) -> None:
        try:
            for message in self._channel:
                self._handle(message)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)  # let it print its last words
        except Exception as error:
            problem = UnavailableError(
                f"The worker cannot be understood ({innermost(error)}).", "Launch it again."
            )
            self._streams.close(Failure.of(problem))
        self._kill()
        status = self._process.wait()
        self._channel.close()
        self._output_reader.join(2)
        self._telemetry.abandon()
        self._streams.close(_explain_exit(status))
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
                self._kill()


def _explain_exit(status: int) -> Failure:
    how = f"exited with status {status}" if status >= 0 else f"died of signal {-status}"
    if status == -signal.SIGKILL:
        how = "was killed, which often means that memory ran out"
    return Failure.of(UnavailableError(f"The model's process {how}.", "See %llm logs, then launch it again."))
