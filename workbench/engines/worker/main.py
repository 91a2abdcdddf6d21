"""The worker's entry point: host one engine until the kernel is gone."""

import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial

from workbench.engines import registry
from workbench.engines.base import Engine
from workbench.engines.stream import EventStream
from workbench.engines.telemetry import Telemetry
from workbench.engines.worker import messages
from workbench.engines.worker.channel import Channel
from workbench.types.events import Event, Failed, Finished
from workbench.types.records import EngineInfo

_POLL_S = 0.25


class _Host:
    def __init__(self, connection: socket.socket) -> None:
        self._channel: Channel[messages.ToWorker, messages.FromWorker] = Channel(
            connection, messages.ToWorker
        )
        self._engine: Engine | None = None
        self._streams: dict[str, EventStream] = {}

    def serve(self) -> None:
        self._channel.send(messages.Hello(messages.PROTOCOL_VERSION))
        for message in self._channel:
            match message:
                case messages.Load(plan):
                    telemetry = Telemetry()
                    telemetry.follow(lambda report: self._channel.send(messages.Reported(report)))
                    self._engine = registry.start_here(plan, telemetry)
                    self._engine.loaded.add_done_callback(self._announce)
                case messages.Submit(request) if self._engine:
                    stream = self._streams[request.id] = self._engine.submit(request)
                    stream.listen(partial(self._relay, request.id))
                case messages.Cancel(request_id):
                    if cancelled := self._streams.get(request_id):
                        cancelled.cancel()

    def watch(self, parent_pid: int) -> None:
        """The socket alone cannot tell that the kernel died: a process that it forked keeps it open."""
        while os.getppid() == parent_pid:
            if self._engine and self._engine.failure:
                self._channel.send(messages.Ended(self._engine.failure))
            time.sleep(_POLL_S)
        _exit()

    def _announce(self, loaded: Future[EngineInfo]) -> None:
        if loaded.exception() is None:
            self._channel.send(messages.Loaded(loaded.result()))

    def _relay(self, request_id: str, event: Event) -> None:
        self._channel.send(messages.Answered(request_id, event))
        if isinstance(event, Finished | Failed):
            del self._streams[request_id]


def _exit() -> None:
    """There is nothing to save, and a library's own children must go too."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    parent_pid, descriptor = map(int, sys.argv[1:])
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    host = _Host(connection)
    threading.Thread(target=host.watch, args=(parent_pid,), daemon=True).start()
    host.serve()
    _exit()
