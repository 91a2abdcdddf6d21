"""What a request must pass before its body is read. As middleware, so that no route can forget it."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from workbench.server.errors import error_body, error_response

MAX_BODY_BYTES = 32 * 2**20


class Gate:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        if scope["path"] != "/health" and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
            app = error_response(401, error_body(401, message, code="invalid_api_key"))
        elif int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            app = error_response(413, error_body(413, f"A body may have at most {MAX_BODY_BYTES} bytes."))
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            given.strip().encode(), self._key.encode()
        )
