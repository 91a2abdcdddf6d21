"""The one seam between the API and whatever runs a model."""

from concurrent.futures import Future
from typing import Protocol

from workbench.engines.stream import EventStream
from workbench.types.errors import ContextLengthError, Failure, InputError, UnavailableError
from workbench.types.records import EngineInfo
from workbench.types.requests import AnyRequest, EngineCommand

STOPPED = Failure.of(UnavailableError("The model was stopped.", "Launch it again to use it."))
NO_TEMPLATE = "It has no chat template, so it only continues text: use model.complete()."
_KINDS = {
    "generate": ("a model that writes text", "model.ask() or /v1/chat/completions"),
    "embed": ("an embedding model", "model.embed() or /v1/embeddings"),
    "rerank": ("a reranking model", "model.rerank() or /v1/rerank"),
}


def check_able(request: AnyRequest, info: EngineInfo) -> None:
    """Raises if the request is for another kind of model."""
    if request.task != info.task:
        (kind, use), (other, _) = _KINDS[info.task], _KINDS[request.task]
        raise InputError(f"This is {kind}, and the request is for {other}.", f"Use {use}.", option="model")
    if request.is_chat and "chat" not in info.capabilities:
        raise InputError(
            "This model has no chat template, so it can only continue text.",
            "Use model.complete() or /v1/completions, or launch its instruct version.",
            option="messages",
        )
    if request.media and "media" not in info.capabilities:
        raise media_refusal(info)


def media_refusal(info: EngineInfo) -> InputError:
    if info.vision_error:
        return InputError(info.vision_error.cause, info.vision_error.remedy, option="images")
    return InputError(
        "This model reads only text, and was sent an image or a video.",
        "Launch a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct, on transformers or vLLM.",
        option="images",
    )


def too_long(num_tokens: int, context: int) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {num_tokens} tokens, and the context of {context} tokens must hold the reply too.",
        "Shorten the prompt, or launch with a larger context.",
    )


class Engine(Protocol):
    """Built from a Plan and the Telemetry that it reports to. It loads in the background.

    Any thread may call it.
    """

    loaded: Future[EngineInfo]
    """Its capabilities and sizes once loaded, or the WorkbenchError that says why not."""

    @property
    def pid(self) -> int | None:
        """The process that holds the weights, or whose descendants do. None if it is not ours."""

    @property
    def failure(self) -> Failure | None:
        """Why it takes no more requests, if so."""

    def submit(self, request: AnyRequest) -> EventStream:
        """Call it once loaded. It never blocks or raises: a refusal is the first event of the stream."""

    def send_command(self, command: EngineCommand) -> None:
        """Pause, take a step or resume, if it has the capability "steps"."""

    def log_stacks(self) -> None:
        """It hangs: log where, if that can be told."""

    def close(self) -> None:
        """Fail open requests and free the model. It may be called twice, or during loading."""


class Service(Protocol):
    """An Engine that is looked after, here or in another process. Its Condition is in the telemetry."""

    def submit(self, request: AnyRequest) -> EventStream: ...

    def cancel(self, request_id: str) -> None:
        """Whoever has made the request."""

    def send_command(self, command: EngineCommand) -> None:
        """It has no effect unless the state is "ready"."""

    def close(self) -> None: ...
