"""These helpers parse a route's JSON within limits, and build its plain or streamed response."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from fastapi.routing import APIRoute
from starlette.types import Message, Send

from workbench.api.inputs.json_values import is_deeper
from workbench.server.traffic.call import call_of
from workbench.types.errors import InputError

KEEP_ALIVE_S = 10
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 500_000  # parsing holds the interpreter, and with it every other stream


class _LimitedRequest(Request):
    """This request refuses JSON that has too many values or is nested too deeply."""

    async def json(self) -> Any:
        body = await self.body()
        if sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
            raise HTTPException(413, f"A body may have at most {MAX_JSON_VALUES} commas and brackets")
        try:
            if not is_deeper(value := json.loads(body), MAX_JSON_DEPTH):
                return value
        except RecursionError:
            pass
        raise HTTPException(400, f"JSON may be nested at most {MAX_JSON_DEPTH} deep")


class _LimitedRoute(APIRoute):
    """This route reads its body as a _LimitedRequest."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_within_limits(request: Request) -> Response:
            return await handle(_LimitedRequest(request.scope, request.receive))

        return handle_within_limits


class _EventResponse(StreamingResponse):
    """This stream of server-sent events adds keep-alive comments.

    A queue, a long prompt or a long tool call gives nothing to send, and clients and proxies would give up.
    """

    async def stream_response(self, send: Send) -> None:
        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                await send({"type": "http.response.body", "body": b": waiting\n\n", "more_body": True})

        async def send_fairly(message: Message) -> None:
            """Yield to the loop first, or a backlog would block other clients and hide a disconnect."""
            if message.get("body"):  # not before the empty end: no keep-alive may follow the last event
                await asyncio.sleep(0)
            await send(message)

        keep_alive_task = asyncio.create_task(keep_alive())
        try:
            await super().stream_response(send_fairly)
        finally:
            keep_alive_task.cancel()


def new_router() -> APIRouter:
    return APIRouter(route_class=_LimitedRoute)


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Refuse, by its place in the body, a value that turns out to lack its protocol's form."""
    try:
        yield
    except (TypeError, KeyError, AttributeError) as error:
        lack = f": it lacks {error.args[0]}" if isinstance(error, KeyError) else ""
        cause = f"{where} does not have the form of its type{lack}."
        raise InputError(cause, option=where.partition("[")[0]) from None


def json_response(body: object) -> Response:
    """Encode a response as ASCII, because it may quote input that is not valid Unicode."""
    return Response(json.dumps(body, separators=(",", ":")), media_type="application/json")


def event(data: dict[str, Any], *, is_named: bool = False) -> bytes:
    """Encode one server-sent event. With `is_named`, its `type` is also the event's name."""
    # ASCII, because some clients also split lines at U+2028 and U+0085.
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


def event_response(
    http: Request, events: AsyncIterator[bytes], whole: Callable[[], dict[str, Any]]
) -> Response:
    """Stream these events. `whole` returns the response that they add up to, for the call's record."""
    call_of(http).whole_response = whole
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return _EventResponse(events, media_type="text/event-stream", headers=headers)
