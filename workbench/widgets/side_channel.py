"""This side channel delivers commands to a panel while a cell is busy.

The kernel reads its control channel on a thread of its own. Jupyter's protocol has no comm messages there, so
a page sends each command on both channels, and the panel handles whichever copy comes first. The copy goes as
a comm_info_request, since after any other kind of message Jupyter would show a busy kernel as idle.
"""

from collections.abc import Callable
from typing import Any

_CARRIER = "comm_info_request"
Receiver = Callable[[dict[str, Any]], None]


class _Handler:
    """This control handler routes our commands to their panels, and passes other messages on."""

    def __init__(self, previous: Callable[..., object] | None) -> None:
        self.receivers: dict[str, Receiver] = {}
        self._previous = previous

    def __call__(self, stream: object, identity: object, message: dict[str, Any]) -> object:
        content = message["content"]
        if receive := self.receivers.get(content.get("comm_id")):
            return receive(content["data"])
        return self._previous(stream, identity, message) if self._previous else None


def listen(comm_id: str, receive: Receiver) -> Callable[[], object] | None:
    """Pass a comm's commands to `receive`, which must not block.

    Return a function that stops listening, or None if this kernel has no control handlers.
    """
    from IPython import get_ipython

    handlers = getattr(getattr(get_ipython(), "kernel", None), "control_handlers", None)
    if not isinstance(handlers, dict):
        return None
    if not isinstance(handler := handlers.get(_CARRIER), _Handler):
        handler = handlers[_CARRIER] = _Handler(handler)
    handler.receivers[comm_id] = receive
    return lambda: handler.receivers.pop(comm_id, None)
