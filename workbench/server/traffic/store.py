"""Hold the latest calls in bounded memory."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from workbench.server.traffic.call import Call

MAX_CALLS = 10_000
MAX_BYTES = 64 * 2**20


class CallStore:
    """A CallStore keeps the last MAX_CALLS calls, and the texts of as many as fit MAX_BYTES.

    Only the server's thread adds to it. Any thread may read it.
    """

    def __init__(self) -> None:
        self._calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self._with_texts: deque[Call] = deque()
        self._num_bytes = 0
        self.listener: Callable[[Call], None] | None = None  # it must not block

    def add(self, call: Call) -> None:
        own = replace(call)  # its texts may be dropped before the log has written them
        self._calls.append(own)
        if self.listener:
            self.listener(own)
        self._with_texts.append(own)
        self._num_bytes += own.num_bytes
        while self._num_bytes > MAX_BYTES or len(self._with_texts) > MAX_CALLS:
            oldest = self._with_texts.popleft()
            self._num_bytes -= oldest.num_bytes
            oldest.raw_body = oldest.raw_response = None

    def all(self) -> list[Call]:
        """Return the calls in the order in which they ended."""
        return list(self._calls.copy())

    def latest(self, count: int) -> list[Call]:
        return self.all()[-count:]

    def find(self, call_id: str) -> Call | None:
        return next((call for call in reversed(self.all()) if call_id in (call.id, call.request_id)), None)
