"""Track an endpoint's open requests and its counts. Only the server's thread changes them."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from starlette.requests import Request as HttpRequest
from starlette.types import Scope

from workbench.api.deployment import Deployment
from workbench.api.stream import EventStream, raise_if_failed
from workbench.server.traffic.call import call_of
from workbench.types.requests import AnyRequest

_WATCHERS = "workbench.watchers"


class RequestTracker:
    """A RequestTracker counts HTTP requests, and cancels their generation when they end."""

    def __init__(self) -> None:
        self.num_open = 0
        self.statuses: Counter[int] = Counter()
        self._streams: set[EventStream] = set()

    def admit(self, scope: Scope) -> None:
        self.num_open += 1
        scope[_WATCHERS] = []

    def release(self, scope: Scope) -> None:
        """Cancel whatever is still being generated for this HTTP request."""
        for watcher in scope[_WATCHERS]:
            watcher.cancel()

    def count(self, status: int | None) -> None:
        """Record that a request has ended. A status of None is left out of the counts."""
        self.num_open -= 1
        self.statuses.update(filter(None, [status]))

    def cancel_all(self) -> None:
        for stream in list(self._streams):
            stream.cancel()

    async def submit(
        self, http: HttpRequest, deployment: Deployment, requests: Sequence[AnyRequest]
    ) -> list[EventStream]:
        """Submit model requests that are cancelled when the client disconnects.

        A refusal is raised here, while it can still become an HTTP status.
        """
        streams: list[EventStream] = []
        watcher = asyncio.create_task(_wait_for_disconnect(http))
        watcher.add_done_callback(lambda _: self._cancel(streams))
        http.scope[_WATCHERS].append(watcher)
        for request in requests:
            streams.append(deployment.submit(request))
        self._streams.update(streams)
        for stream in streams:
            raise_if_failed((await stream.read_async(0))[0])
        call = call_of(http)
        call.request_id = call.request_id or requests[0].id
        call.streams += streams
        return streams

    def _cancel(self, streams: list[EventStream]) -> None:
        self._streams.difference_update(streams)
        for stream in streams:
            stream.cancel()


async def _wait_for_disconnect(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass


def tracker_of(http: HttpRequest) -> RequestTracker:
    tracker: RequestTracker = http.app.state.tracker
    return tracker
