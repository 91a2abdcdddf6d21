"""The worker's entry point: host one engine until the kernel is gone."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future

from workbench.engines import registry
from workbench.engines.base import Engine
from workbench.engines.telemetry import Telemetry
from workbench.engines.worker import messages
from workbench.engines.worker.answers import Answers
from workbench.engines.worker.channel import Channel
from workbench.types.records import EngineInfo

_POLL_S = 0.25


class _Host:
    def __init__(self, connection: socket.socket) -> None:
        self._channel: Channel[messages.ToWorker, messages.FromWorker] = Channel(
            connection, messages.ToWorker
        )
        self._engine: Engine | None = None
        self._answers = Answers(self._answer)

    def serve(self) -> None:
        self._channel.send(messages.Hello(messages.PROTOCOL_VERSION))
        for message in self._channel:
            match message:
                case messages.Load(plan):
                    telemetry = Telemetry(is_relay=True)
                    telemetry.follow(lambda report: self._channel.send(messages.Reported(report)))
                    self._engine = registry.start_here(plan, telemetry)
                    self._engine.loaded.add_done_callback(self._announce)
                case messages.Submit(request) if self._engine:
                    self._answers.relay(request.id, self._engine.submit(request))
                case messages.Cancel(request_id):
                    self._answers.cancel(request_id)
                case messages.Steer(order) if self._engine:
                    self._engine.steer(order)

    def watch(self, parent_pid: int) -> None:
        """The socket alone cannot tell that the kernel died: a process that it forked keeps it open."""
        while os.getppid() == parent_pid:
            self._tell_of_failure()
            time.sleep(_POLL_S)
        _exit()

    def _announce(self, loaded: Future[EngineInfo]) -> None:
        if loaded.exception() is None:
            self._channel.send(messages.Loaded(loaded.result()))

    def _answer(self, answer: messages.Answered) -> None:
        self._tell_of_failure()  # first, or a crash would pass for one request's error
        self._channel.send(answer)

    def _tell_of_failure(self) -> None:
        if self._engine and self._engine.failure:
            self._channel.send(messages.Ended(self._engine.failure))


def _exit() -> None:
    """There is nothing to save, and a library's own children must go too."""
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    faulthandler.register(signal.SIGUSR1)
    parent_pid, descriptor = map(int, sys.argv[1:])
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    host = _Host(connection)
    threading.Thread(target=host.watch, args=(parent_pid,), daemon=True).start()
    host.serve()
    _exit()
