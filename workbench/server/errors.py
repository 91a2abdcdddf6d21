"""Every error in OpenAI's shape."""

import json

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from workbench.server.shapes import Json
from workbench.types import errors
from workbench.types.errors import WorkbenchError, innermost

_STATUSES: dict[type[WorkbenchError], tuple[int, str | None]] = {
    errors.InputError: (400, None),
    errors.ContextLengthError: (400, "context_length_exceeded"),
    errors.UnknownModelError: (404, "model_not_found"),
    errors.QueueFullError: (429, "queue_full"),
    errors.UnavailableError: (503, "model_unavailable"),
}


def error_body(status: int, message: str, *, code: str | None = None, param: str | None = None) -> Json:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe(error: WorkbenchError) -> tuple[int, Json]:
    status, code = _STATUSES.get(type(error), (500, None))
    return status, error_body(status, str(error), code=code, param=error.option)


def error_response(status: int, body: Json) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    # ASCII, because a message may quote input that is not valid Unicode.
    return Response(json.dumps(body), status, headers, media_type="application/json")


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(WorkbenchError)
    async def ours(_: Request, error: WorkbenchError) -> Response:
        return error_response(*describe(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:]))
        if first["type"] == "json_invalid" or not field:
            message = "The body must be a JSON object, sent with Content-Type: application/json."
            return error_response(400, error_body(400, message))
        return error_response(400, error_body(400, f"{field}: {first['msg']}.", param=field))

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return error_response(error.status_code, error_body(error.status_code, message))

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return error_response(500, error_body(500, f"The server failed ({innermost(error)})."))
