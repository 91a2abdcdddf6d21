"""One engine, at the far end of a worker's socket."""

import socket
from collections.abc import Callable
from concurrent.futures import Future

from workbench.engines.base import Engine
from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import Channel
from workbench.engines.rpc.server import Answers
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure, WorkbenchError
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo


class WorkerServer:
    def __init__(self, connection: socket.socket, start: Callable[[Plan, Telemetry], Engine]) -> None:
        self._start = start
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
                    self._load(plan)
                case messages.Submit(request) if self._engine:
                    self._answers.relay(request.id, self._engine.submit(request))
                case messages.Cancel(request_id):
                    self._answers.cancel(request_id)
                case messages.Command(command) if self._engine:
                    self._engine.send_command(command)

    def _load(self, plan: Plan) -> None:
        telemetry = Telemetry(is_relay=True)
        telemetry.follow(lambda report: self._channel.send(messages.Reported(report)))
        try:
            self._engine = self._start(plan, telemetry)
        except WorkbenchError as error:
            self._channel.send(messages.Ended(Failure.of(error)))
        else:
            self._engine.loaded.add_done_callback(self._announce)

    def _announce(self, loaded: Future[EngineInfo]) -> None:
        if loaded.exception() is None:
            self._channel.send(messages.Loaded(loaded.result()))

    def _answer(self, answer: messages.Answered) -> None:
        self.tell_of_failure()  # first, or a crash would pass for one request's error
        self._channel.send(answer)

    def tell_of_failure(self) -> None:
        if self._engine and self._engine.failure:
            self._channel.send(messages.Ended(self._engine.failure))
