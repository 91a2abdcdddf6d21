"""The keeper's entry point: look after one model for any kernel of this user, until none wants it.

It holds no weights. Those are in its worker or its server, which it restarts and unloads.
"""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.engines import registry
from workbench.engines.daemon import sockets
from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import Channel
from workbench.engines.rpc.server import Answers
from workbench.engines.telemetry.store import Telemetry
from workbench.types.plan import Plan
from workbench.types.records import EngineReport
from workbench.types.requests import EngineCommand

_POLL_S = 0.25


class _Visitor:
    def __init__(self, connection: socket.socket) -> None:
        self.channel: Channel[messages.ToDaemon, messages.FromDaemon] = Channel(connection, messages.ToDaemon)
        self.inbox = iter(self.channel)
        self.answers = Answers(self.channel.send)
        self.holder_pid: int | None = None
        self.has_paused = False
        self.process: psutil.Process | None = None

    def report(self, report: EngineReport) -> None:
        self.channel.send(messages.Reported(report))

    @property
    def has_died(self) -> bool:
        """The socket alone cannot tell: a process that the kernel forked keeps it open."""
        try:
            process = self.process
            return process is not None and (
                not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            return True


class _Keeper:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._telemetry = Telemetry()
        self._supervisor = registry.serve_here(plan, self._telemetry)
        self._followers: list[_Visitor] = []
        self._roll = threading.Lock()
        self.is_stopping = False

    def admit(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                connection, _ = listener.accept()
                if sockets.is_same_user(connection):
                    self.welcome(_Visitor(connection))
                else:
                    connection.close()

    def welcome(self, visitor: _Visitor) -> None:
        name, source = str(self._plan.options.name), self._plan.source
        visitor.channel.send(messages.Greeting(messages.PROTOCOL_VERSION, name, source, os.getpid()))
        threading.Thread(target=self._serve, args=(visitor,), daemon=True).start()

    def stay(self, linger_s: float) -> None:
        wanted_at = time.monotonic()
        while not self.is_stopping and time.monotonic() - wanted_at < linger_s:
            time.sleep(_POLL_S)
            for visitor in list(self._followers):
                if visitor.has_died:
                    visitor.channel.close()
                elif visitor.holder_pid:
                    wanted_at = time.monotonic()

    def close(self) -> None:
        self._supervisor.close()
        time.sleep(0.05)  # for the channels to write the last words

    def _serve(self, visitor: _Visitor) -> None:
        try:
            for message in visitor.inbox:
                self._handle(visitor, message)
        finally:
            self._telemetry.unfollow(visitor.report)
            visitor.answers.cancel_all()
            if visitor.has_paused:
                self._supervisor.send_command(EngineCommand.RESUME)
            visitor.channel.close()
            with self._roll:
                self._followers = [other for other in self._followers if other is not visitor]
            self._call_roll()

    def _handle(self, visitor: _Visitor, message: messages.ToDaemon) -> None:
        match message:
            case messages.Follow():
                self._telemetry.follow(visitor.report)
                with self._roll:
                    self._followers.append(visitor)
                self._call_roll()
            case messages.Hold(pid):
                with suppress(psutil.Error):  # it may be in another container
                    visitor.process = psutil.Process(pid)
                visitor.holder_pid = pid
                self._call_roll()
            case messages.Submit(request):
                visitor.answers.relay(request.id, self._supervisor.submit(request))
            case messages.Cancel(request_id):
                self._supervisor.cancel(request_id)
            case messages.Command(command):
                visitor.has_paused = command in (EngineCommand.PAUSE, EngineCommand.STEP)
                self._supervisor.send_command(command)
            case messages.Stop():
                self.is_stopping = True

    def _call_roll(self) -> None:
        with self._roll:
            holders = [visitor.holder_pid for visitor in self._followers if visitor.holder_pid]
            for visitor in self._followers:
                visitor.channel.send(messages.DaemonState(self._plan, holders))


def main() -> None:
    _, descriptor, file, linger_s = sys.argv[1:]
    if os.fork():  # a kernel that shuts down ends its children
        os._exit(0)
    connection, path = socket.socket(fileno=int(descriptor)), Path(file)
    connection.set_inheritable(False)
    first = _Visitor(connection)
    if isinstance(load := next(first.inbox, None), messages.Load):
        listener, keeper = sockets.listen(path), _Keeper(load.plan)
        signal.signal(signal.SIGTERM, lambda *_: setattr(keeper, "is_stopping", True))
        threading.Thread(target=keeper.admit, args=(listener,), daemon=True).start()
        keeper.welcome(first)
        keeper.stay(float(linger_s))
        sockets.clear(path)
        keeper.close()
    sockets.clear(path)
    os._exit(0)
