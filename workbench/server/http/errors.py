"""Report every error in OpenAI's format, or in Anthropic's on its routes."""

import json
import math

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from workbench.api.stream import EventStream, raise_if_failed
from workbench.server.openai.formats import Json
from workbench.types import errors
from workbench.types.errors import WorkbenchError, innermost
from workbench.types.events import Event, Finished


class _CancelledError(WorkbenchError):
    """A dashboard cancelled the request. Its status is 499, since clients would retry after a 5xx."""


_STATUSES: dict[type[WorkbenchError], tuple[int, str | None]] = {
    errors.InputError: (400, None),
    errors.ContextLengthError: (400, "context_length_exceeded"),
    errors.UnknownModelError: (404, "model_not_found"),
    errors.QueueFullError: (429, "queue_full"),
    _CancelledError: (499, "cancelled"),
    errors.UnavailableError: (503, "model_unavailable"),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(status: int, message: str, *, code: str | None = None, param: str | None = None) -> Json:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def status_of(error: WorkbenchError) -> int:
    return _STATUSES.get(type(error), (500, None))[0]


def error_for(status: int, message: str) -> WorkbenchError:
    """Return the error that one of our own responses stands for."""
    kinds = (kind for kind, (own, _) in _STATUSES.items() if own == status)
    return next(kinds, WorkbenchError)(message)


def describe(error: WorkbenchError, path: str = "") -> tuple[int, Json]:
    """Return an error's HTTP status, and its body in OpenAI's format."""
    status, code = _STATUSES.get(type(error), (500, None))
    message = _overflow_message(error, path) if isinstance(error, errors.ContextLengthError) else str(error)
    return status, error_body(status, message, code=code, param=error.option)


def _overflow_message(error: WorkbenchError, path: str) -> str:
    """Word a prompt that is too long as its protocol does, since clients compact when they read that."""
    if path.startswith("/v1/messages"):
        sizes = ": {} tokens > {} maximum".format(*error._sizes) if error._sizes else ""
        return f"prompt is too long{sizes}. {error}"
    if path.startswith("/v1/responses"):
        start = "Your input exceeds the context window of this model."
    elif not path.endswith("/completions"):
        return str(error)
    elif error._sizes:
        start = f"This model's maximum context length is {error._sizes[1]} tokens."
        start += f" However, your messages resulted in {error._sizes[0]} tokens."
    else:
        start = "This model's maximum context length is exceeded."
    return f"{start} {error} (context_length_exceeded)"  # LangChain looks for the code in the text


def raise_unless_whole(event: Event, stream: EventStream) -> None:
    """Raise if the event says that the request failed or was cancelled."""
    raise_if_failed(event)
    if isinstance(event, Finished) and event.reason == "cancelled":  # no protocol has that reason
        if stream.cancelled:  # by the server itself
            raise errors.UnavailableError("The endpoint was stopped.")
        raise _CancelledError("The request was cancelled.")


def in_anthropic_format(status: int, body: Json) -> Json:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}


def refusal(
    scope: Scope, status: int, message: str, *, code: str | None = None, param: str | None = None
) -> Response:
    """Build an error response in the format of the request's protocol."""
    return _respond(scope, status, error_body(status, message, code=code, param=param))


def _respond(scope: Scope, status: int, body: Json) -> Response:
    if scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope):
        body = in_anthropic_format(status, body)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    # ASCII, because a message may quote input that is not valid Unicode.
    return Response(json.dumps(body), status, headers, media_type="application/json")


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(WorkbenchError)
    async def ours(request: Request, error: WorkbenchError) -> Response:
        response = _respond(request.scope, *describe(error, request.scope["path"]))
        if error._retry_after_s:
            response.headers["Retry-After"] = str(math.ceil(error._retry_after_s))
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:]))
        if first["type"] == "json_invalid" or not field:
            message = "The body must be a JSON object, sent with Content-Type: application/json."
            return refusal(request.scope, 400, message)
        return refusal(request.scope, 400, f"{field}: {first['msg']}.", param=field)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        if error.status_code == 404 and "route" not in request.scope:
            root = str(request.base_url).rstrip("/")
            message += f". The base URL is {root}/v1, and {root}/openapi.json lists the routes."
        response = refusal(request.scope, error.status_code, message)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return refusal(request.scope, 500, f"The server failed ({innermost(error)}).")
