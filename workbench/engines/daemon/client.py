"""A DaemonClient is the kernel's side of a kept model."""

import os
import socket
import subprocess
import threading
import traceback
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import psutil
from msgspec.structs import replace

from workbench.engines.base import STOPPED
from workbench.engines.child import entrypoint_command
from workbench.engines.daemon import sockets
from workbench.engines.diagnosis import diagnose
from workbench.engines.rpc import messages
from workbench.engines.rpc.client import EngineClient
from workbench.engines.stream import EventStream
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure, UnavailableError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Plan
from workbench.types.records import EngineReport, State
from workbench.types.requests import AnyRequest

LINGER_S = 30 * 60
_GREETING_S = 3
_STOP_S = 15
_OTHER_VERSION = Failure.of(
    UnavailableError(
        "Another version of Workbench keeps this model.", "Restart the kernel, and launch it again."
    )
)


class DaemonClient(EngineClient):
    """This Service stands for a model that a daemon supervises. Several kernels may each have one."""

    def __init__(self, path: Path, connection: socket.socket, telemetry: Telemetry) -> None:
        self.path = path
        self.plan: Plan | None = None
        self.is_held = False  # by this kernel
        self._holders: list[int] = []
        self._process: psutil.Process | None = None
        self._is_known = threading.Event()
        super().__init__(connection, telemetry)

    @classmethod
    def start(cls, plan: Plan, telemetry: Telemetry) -> Self:
        """Start a daemon for the plan, and return a client that holds its model."""
        path = sockets.new_path()
        ours, theirs = socket.socketpair()
        with theirs, path.with_suffix(".log").open("wb") as log:
            subprocess.run(
                entrypoint_command("daemon", str(theirs.fileno()), str(path), str(LINGER_S)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                check=False,
            )
        daemon = cls(path, ours, telemetry)
        daemon.is_held = True
        daemon._channel.send(messages.Load(plan))
        return daemon

    @classmethod
    def find_all(cls, known: Container[Path]) -> Iterator[Self]:
        """Yield a client for each of this user's kept models whose socket is not in `known`."""
        for path in sockets.paths():
            if path not in known and (connection := sockets.connect(path)):
                daemon = cls(path, connection, Telemetry())
                if daemon._is_known.wait(_GREETING_S) and daemon.plan:
                    yield daemon
                else:
                    daemon.leave()

    @property
    def is_held_elsewhere(self) -> bool:
        return any(pid != os.getpid() for pid in self._holders)

    def hold(self) -> None:
        """Register this kernel as a user of the model, so that the daemon keeps it."""
        if not self.is_held and not self.failure:
            self.is_held = True
            self._channel.send(messages.Hold(os.getpid()))

    def submit(self, request: AnyRequest) -> EventStream:
        self.hold()
        return super().submit(request)

    def leave(self) -> None:
        """Disconnect from the daemon, and leave the model running."""
        self._end("stopped", STOPPED)
        self._channel.close()

    def close(self) -> None:
        """Stop the daemon and its model. Kill the daemon if it does not exit in time."""
        self._end("stopped", STOPPED)
        self._channel.send(messages.Stop())
        self._reader.join(_STOP_S)
        if self._reader.is_alive() and self._process:  # its worker follows it
            with suppress(psutil.Error):
                self._process.kill()

    def _on_disconnect(self, error: Exception | None) -> None:
        if isinstance(error, msgspec.DecodeError):
            self._end("failed", _OTHER_VERSION)
        elif error:
            self.telemetry.log("".join(traceback.format_exception(error)))
        if self.telemetry.engine_status.state == "stopped":  # by another kernel, perhaps
            self._end("stopped", STOPPED)
        lines: list[str] = []
        with suppress(OSError):
            lines = self.path.with_suffix(".log").read_text(errors="replace").splitlines()
        self.telemetry.apply(EngineReport(log=lines))
        dead = diagnose(
            UnavailableError, "The process that kept the model has ended", lines, "", "Launch it again."
        )
        self._end("failed", Failure.of(dead))
        self.telemetry.abandon()
        self._channel.close()
        self._is_known.set()

    def _handle(self, message: messages.FromServer) -> None:
        match message:
            case messages.Greeting():
                self._greet(message)
            case messages.DaemonState(plan, holders):
                self.plan, self._holders = plan, holders
                self._is_known.set()
            case messages.Reported(report) if self.failure:  # the state that `_end` set must stand
                self.telemetry.apply(replace(report, engine_status=None))
            case _:
                super()._handle(message)

    def _greet(self, greeting: messages.Greeting) -> None:
        with suppress(psutil.Error):
            process = psutil.Process(greeting.pid)
            # If the daemon is in another container, its pid names some other process here.
            self._process = process if str(self.path) in process.cmdline() else None
        if greeting.version == messages.PROTOCOL_VERSION:
            self._channel.send(messages.Follow())
            if self.is_held:
                self._channel.send(messages.Hold(os.getpid()))
            return
        options = LaunchOptions(name=greeting.name, keep=True)  # enough to list it and to stop it
        self.plan = Plan(checkpoint=Checkpoint(greeting.source, ""), engine="", options=options)
        self._end("failed", _OTHER_VERSION)
        self._is_known.set()

    def _end(self, state: State, failure: Failure) -> None:
        if not self.failure:
            problem = failure if state == "failed" else None
            ended = replace(
                self.telemetry.engine_status, state=state, pid=None, problem=problem, is_paused=False
            )
            self.telemetry.apply(EngineReport(engine_status=ended))
        self._streams.close(failure)
