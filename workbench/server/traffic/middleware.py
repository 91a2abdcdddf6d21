"""Make a record of each call to a model's route, whether it is answered or refused."""

import json
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workbench.api import running
from workbench.server.http.errors import status_of
from workbench.server.traffic.call import ID_PREFIXES, SCOPE_KEY, Call, OpenCall, decode
from workbench.types.events import Failed, Finished

_HUNG_UP = "The client hung up before the answer was whole."
_MAX_NAME_CHARS = 200
_MAX_ERROR_CHARS = 2000
_MCP_SECRETS = ("authorization", "authorization_token", "headers")


class RecordingMiddleware:
    """RecordingMiddleware gives each call its id, and hands its record to `on_call`. It reads no header."""

    def __init__(self, app: ASGIApp, on_call: Callable[[Call], None]) -> None:
        self._app, self._on_call = app, on_call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in ID_PREFIXES or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        scope[SCOPE_KEY] = call = OpenCall.to(scope["path"])
        exchange = _Exchange(call, receive, send, self._on_call)
        try:
            return await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.end()


class _Exchange:
    """An _Exchange passes on one call's ASGI messages, and keeps their bytes."""

    def __init__(self, call: OpenCall, receive: Receive, send: Send, on_call: Callable[[Call], None]) -> None:
        self._call, self._receive, self._send, self._on_call = call, receive, send, on_call
        self._body: list[bytes] = []
        self._response: list[bytes] = []
        self._status, self._has_body, self._has_hung_up, self._has_ended = 500, False, False, False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request":
            self._body.append(message.get("body", b""))
            self._has_body = not message.get("more_body")
        else:
            self._has_hung_up = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, own = message["status"], self._call.id.encode()
            # OpenAI's clients read the first of these, and Anthropic's the second.
            message["headers"] = [*message["headers"], (b"x-request-id", own), (b"request-id", own)]
        else:
            if not self._call.whole_response:
                self._response.append(message.get("body", b""))
            if not message.get("more_body"):
                self.end()  # first, so that a client that has its answer finds its call
        await self._send(message)

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_call(self._record())

    def _record(self) -> Call:
        call, body = self._call, b"".join(self._body) if self._has_body else None
        model = call.deployment.name if call.deployment else _name_in(body)
        response = (
            json.dumps(call.whole_response()).encode() if call.whole_response else b"".join(self._response)
        )
        status, error = self._outcome(response)
        is_recorded = call.deployment.plan.options.record if call.deployment else running.may_record(model)
        if error and not is_recorded and error != _HUNG_UP:
            error = "The message is not recorded, as it may quote the input."
        return Call(
            id=call.id,
            request_id=call.request_id,
            time=call.started,
            latency_s=time.time() - call.started,
            route=call.route,
            model=model,
            status=status,
            error=error and error[:_MAX_ERROR_CHARS],
            raw_body=_without_secrets(body) if is_recorded and body is not None else None,
            raw_response=response
            if is_recorded and response and (call.whole_response or error != _HUNG_UP)
            else None,
        )

    def _outcome(self, response: bytes) -> tuple[int, str | None]:
        """Return the status and the error. A stream that broke off gets the status of its error."""
        if self._status >= 400 and self._has_hung_up:
            return 499, _HUNG_UP
        if self._status >= 400:
            match decode(response):
                case {"error": {"message": str(message)}}:
                    return self._status, message
            return self._status, response.decode(errors="replace") or "The server failed."
        for stream in self._call.streams:
            last = stream.read(max(0, stream.num_events - 1), 0)[-1:]
            match last:
                case [Failed(failure)]:
                    return status_of(failure.error()), failure.message
                case [Finished(reason)] if reason != "cancelled":
                    continue
            return 499, _HUNG_UP if self._has_hung_up else "The request was cancelled."
        return self._status, None


def _name_in(body: bytes | None) -> str | None:
    match decode(body):
        case {"model": str(name)}:
            return name[:_MAX_NAME_CHARS].encode(errors="replace").decode()
    return None


def _without_secrets(raw: bytes) -> bytes:
    """Drop the credentials that a client gives for an MCP server."""
    if not (b"mcp" in raw and isinstance(body := decode(raw), dict)):
        return raw
    for key in ("tools", "mcp_servers"):
        for entry in body[key] if isinstance(body.get(key), list) else ():
            for secret in _MCP_SECRETS if isinstance(entry, dict) else ():
                entry.pop(secret, None)
    return json.dumps(body).encode()
