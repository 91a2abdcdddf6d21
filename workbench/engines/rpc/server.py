"""The open requests of one connection, on the side that answers them."""

from collections.abc import Callable
from functools import partial

from workbench.engines.rpc.messages import Answered
from workbench.engines.stream import EventStream
from workbench.types.events import Event, Failed, Finished


class Answers:
    def __init__(self, send: Callable[[Answered], None]) -> None:
        self._send = send
        self._streams: dict[str, EventStream] = {}

    def relay(self, request_id: str, stream: EventStream) -> None:
        self._streams[request_id] = stream
        stream.listen(partial(self._pass_on, request_id))

    def cancel(self, request_id: str) -> None:
        if stream := self._streams.get(request_id):
            stream.cancel()

    def cancel_all(self) -> None:
        for request_id in list(self._streams):
            self.cancel(request_id)

    def _pass_on(self, request_id: str, event: Event) -> None:
        self._send(Answered(request_id, event))
        if isinstance(event, Finished | Failed):
            del self._streams[request_id]
