"""A call is one HTTP request to a model's route. It is an OpenCall while it runs, and then a Call."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from starlette.requests import Request as HttpRequest

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.stream import EventStream
from workbench.server.openai.formats import Json

SCOPE_KEY = "workbench.call"
# The routes that are recorded, each with the start of its calls' ids.
ID_PREFIXES = {
    "/v1/chat/completions": "chatcmpl-",
    "/v1/completions": "cmpl-",
    "/v1/responses": "resp_",
    "/v1/messages": "msg_",
    "/v1/rerank": "rerank-",
    "/v2/rerank": "rerank-",
    "/v1/score": "score-",
    "/v1/embeddings": "req_",
    "/v1/responses/input_tokens": "req_",
    "/v1/responses/compact": "req_",
    "/v1/messages/count_tokens": "req_",
    "/tokenize": "req_",
    "/detokenize": "req_",
}


@dataclass(slots=True)
class OpenCall:
    """An OpenCall collects what the routes learn about a call, for its record."""

    id: str
    route: str
    started: float = field(default_factory=time.time)
    deployment: Deployment | None = None
    request_id: str | None = None
    streams: list[EventStream] = field(default_factory=list)
    whole_response: Callable[[], Json] | None = None  # of a streamed call, as far as it has come

    @classmethod
    def to(cls, route: str) -> "OpenCall":
        return cls(ID_PREFIXES[route] + uuid4().hex, route)


@dataclass(slots=True, kw_only=True)
class Call:
    """A Call is the record of a finished call. Its body and response stay bytes until someone reads them."""

    id: str
    request_id: str | None
    time: float
    latency_s: float
    route: str
    model: str | None
    status: int
    error: str | None
    raw_body: bytes | None
    raw_response: bytes | None

    @property
    def body(self) -> Any:
        return decode(self.raw_body)

    @property
    def response(self) -> Any:
        return decode(self.raw_response)

    @property
    def num_bytes(self) -> int:
        return len(self.raw_body or b"") + len(self.raw_response or b"")


def decode(raw: bytes | None) -> Any:
    """Return a body's JSON value, or its text if it is not JSON."""
    if raw is None:
        return None
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        return raw.decode(errors="replace")


def call_of(http: HttpRequest) -> OpenCall:
    call: OpenCall = http.scope[SCOPE_KEY]
    return call


def model_of(http: HttpRequest, name: str) -> Deployment:
    """Look up the model that a call names, and note it for the call's record."""
    call_of(http).deployment = deployment = running.find_exactly(name)
    return deployment
