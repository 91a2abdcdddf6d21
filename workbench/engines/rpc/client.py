"""An EngineClient is the kernel's side of a connection to a worker or a daemon."""

import socket
import threading
from abc import ABC, abstractmethod
from functools import partial

from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import Channel
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure
from workbench.types.requests import AnyRequest, EngineCommand


class EngineClient(ABC):
    """An EngineClient sends requests and commands.

    A thread puts the answers into the streams and the telemetry.

    That thread starts in `__init__`, so a subclass sets its own attributes first.
    """

    def __init__(self, connection: socket.socket, telemetry: Telemetry) -> None:
        self.telemetry = telemetry
        self._streams = OpenStreams()
        self._channel: Channel[messages.FromServer, messages.ToServer] = Channel(
            connection, messages.FromServer
        )
        self._reader = threading.Thread(target=self._read_messages, name="workbench-client", daemon=True)
        self._reader.start()

    @property
    def failure(self) -> Failure | None:
        return self._streams.failure

    def submit(self, request: AnyRequest) -> EventStream:
        stream = self._streams.open(request.id, partial(self.cancel, request.id))
        if not stream.ended:
            self._channel.send(messages.Submit(request))
        return stream

    def cancel(self, request_id: str) -> None:
        self._channel.send(messages.Cancel(request_id))

    def send_command(self, command: EngineCommand) -> None:
        self._channel.send(messages.Command(command))

    def _read_messages(self) -> None:
        problem = None
        try:
            for message in self._channel:
                self._handle(message)
        except Exception as error:
            problem = error
        self._on_disconnect(problem)

    def _handle(self, message: messages.FromServer) -> None:
        match message:
            case messages.Answered(request_id, event):
                if stream := self._streams.get(request_id):
                    stream.put(event)
            case messages.Reported(report):
                self.telemetry.apply(report)

    @abstractmethod
    def _on_disconnect(self, error: Exception | None) -> None:
        """Fail the open requests, and close the channel. `error` is set if a message could not be read."""
