"""Turn recorded calls into an engine's requests, as their routes would."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from workbench.api.deployment import Deployment
from workbench.api.tasks.batch import draws
from workbench.server.anthropic.schemas import MessagesBody
from workbench.server.chat import build_request
from workbench.server.openai.pooling import EmbeddingsBody
from workbench.server.openai.response_input import ResponsesBody
from workbench.server.openai.response_store import ResponseStore
from workbench.server.openai.responses import items_of
from workbench.server.openai.schemas import ChatBody, CompletionBody
from workbench.server.rerank import RerankBody, ScoreBody
from workbench.server.traffic.reading import Entry
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.requests import AnyRequest

Task = Literal["generate", "embed", "rerank"]

# The routes that run a model, each with its task and its body.
ROUTES: dict[str, tuple[Task, type[BaseModel]]] = {
    "/v1/chat/completions": ("generate", ChatBody),
    "/v1/completions": ("generate", CompletionBody),
    "/v1/responses": ("generate", ResponsesBody),
    "/v1/messages": ("generate", MessagesBody),
    "/v1/embeddings": ("embed", EmbeddingsBody),
    "/v1/rerank": ("rerank", RerankBody),
    "/v2/rerank": ("rerank", RerankBody),
    "/v1/score": ("rerank", ScoreBody),
}
_NOT_THE_CALLS_FAULT = (429, 499)


@dataclass
class Translation:
    """A Translation holds the requests of each call that suits one model, and counts the other calls."""

    calls: list[tuple[Entry, list[AnyRequest]]] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # by the reason

    @property
    def note(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.left_out.items())
        return f"Of the calls, these are left out: {reasons}." if reasons else ""


def task_of(entry: Entry) -> Task | None:
    return ROUTES[entry.route][0] if entry.route in ROUTES else None


def translate(entries: list[Entry], deployment: Deployment, hosts: tuple[str, ...]) -> Translation:
    """Build the requests for one model. Raise InputError for a bad entry, unless the endpoint recorded it."""
    translation, store = Translation(), ResponseStore()
    task = deployment.info.task if deployment.info else "generate"
    for entry in entries:
        if reason := _why_left_out(entry, task):
            translation.left_out[reason] += 1
            continue
        try:
            translation.calls.append((entry, _requests(entry, deployment, store, hosts)))
        except WorkbenchError as error:
            if entry.status is None:
                raise InputError(f"{entry.place}: {error.cause}", error.remedy) from None
            translation.left_out[f"that cannot be sent again ({error.cause.removesuffix('.')})"] += 1
    if not translation.calls:
        raise InputError(f"No call suits {deployment.name}.", translation.note or "There are no requests.")
    return translation


def _why_left_out(entry: Entry, task: Task) -> str:
    if task_of(entry) != task:
        return "for another kind of model" if task_of(entry) else "that only count tokens"
    if entry.status and 400 <= entry.status < 500 and entry.status not in _NOT_THE_CALLS_FAULT:
        return "that the endpoint refused"
    return "whose body was not recorded" if entry.status and entry.body is None else ""


def _requests(
    entry: Entry, deployment: Deployment, store: ResponseStore, hosts: tuple[str, ...]
) -> list[AnyRequest]:
    body = _checked_body(entry, deployment.name)
    if isinstance(body, ChatBody):
        return [*draws(build_request(body.chat()[0], deployment, hosts), body.n or 1)]
    if isinstance(body, MessagesBody):
        return [build_request(body.chat(), deployment, hosts)]
    if isinstance(body, ResponsesBody):
        items = items_of(body, store)
        if isinstance(response := entry.response, dict) and {"id", "output"} <= response.keys():
            store.put(response, [*items, *response["output"]])  # a later call may go on from it
        return [build_request(body.chat(items)[0], deployment, hosts)]
    requests: Callable[[], list[AnyRequest]] = body.requests
    return requests()


def _checked_body(entry: Entry, model: str) -> Any:
    if not isinstance(entry.body, dict):
        raise InputError("The body is not a JSON object.")
    try:
        return ROUTES[entry.route][1].model_validate(entry.body | {"model": model})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
