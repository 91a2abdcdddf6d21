"""Check every request's key and limits. This is middleware, so that no route can forget it."""

import asyncio
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workbench.server.http.errors import refusal
from workbench.server.http.hosts import TrustedHosts
from workbench.server.http.tracker import RequestTracker

MAX_BODY_BYTES = 32 * 2**20
MAX_OPEN = 2048
STALL_S = 60  # a client that reads nothing for this long is dropped, and its reply with it


class AuthMiddleware:
    """AuthMiddleware checks the key or else the host, the body's size and the number of open requests.

    It also tracks each request, and drops a client that stops reading. /health needs no key.
    """

    def __init__(self, app: ASGIApp, key: str | None, hosts: TrustedHosts, tracker: RequestTracker) -> None:
        self._app, self._key, self._hosts, self._tracker = app, key, hosts, tracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers, path, tracker = self._app, Headers(scope=scope), scope["path"], self._tracker
        if self._key is None and not self._hosts.admits(headers):
            message = "Without a key, only requests to this machine's own name are answered. Turn the key on."
            app = refusal(path, 403, message, code="invalid_host")
        elif path == "/health":
            return await app(scope, receive, send)
        elif not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
            app = refusal(path, 401, message, code="invalid_api_key")
        elif int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            app = refusal(path, 413, f"A body may have at most {MAX_BODY_BYTES} bytes.")
        elif tracker.num_open >= MAX_OPEN:
            app = refusal(path, 429, f"{MAX_OPEN} requests are open.", code="queue_full")

        status, is_stalled = 500, False

        async def send_in_time(message: Message) -> None:
            nonlocal status, is_stalled
            status = message.get("status", status)
            try:
                if not is_stalled:
                    async with asyncio.timeout(STALL_S):
                        await send(message)
            except TimeoutError:  # the server closes a connection whose response is left unfinished
                is_stalled = True
                tracker.release(scope)

        tracker.admit(scope)
        try:
            return await app(scope, receive, send_in_time)
        finally:
            tracker.release(scope)
            tracker.count(None if path == "/metrics" else status)

    def _has_key(self, headers: Headers) -> bool:
        """Accept the key in Authorization or in X-Api-Key.

        Anthropic's clients use the second, and behind a proxy the first may hold the proxy's own token.
        """
        if self._key is None:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(secrets.compare_digest(text.strip().encode(), self._key.encode()) for text in given)
