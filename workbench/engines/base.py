"""The Engine and Service protocols are the only interface between the API and whatever runs a model."""

import os
from concurrent.futures import Future
from typing import Protocol

from workbench.engines.internals import check_interventions
from workbench.engines.stream import EventStream
from workbench.types.errors import ContextLengthError, Failure, InputError, UnavailableError
from workbench.types.records import EngineInfo
from workbench.types.requests import AnyRequest, EngineCommand

STOPPED = Failure.of(UnavailableError("The model was stopped.", "Launch it again to use it."))
MAX_CONNECTIONS = 256  # to a server; later requests wait for one, since a kernel may have only 1,024 files
TOKENIZING = "Tokenizing"  # this stage is no sign that the steps go on
CHECKING_FAST_PATHS = "Checking the GPU path"
NO_TEMPLATE = "It has no chat template, so it only continues text: use model.complete()."
_TO_RERANK = " If it was trained to rerank, save it with its prompt as a sentence-transformers CrossEncoder."
_KINDS = {
    "generate": ("a model that writes text", "model.ask() or /v1/chat/completions"),
    "embed": ("an embedding model", "model.embed() or /v1/embeddings"),
    "rerank": ("a reranking model", "model.rerank() or /v1/rerank"),
}


def is_watchdog_on() -> bool:
    return os.environ.get("WORKBENCH_WATCHDOG") != "off"


def check_task(request: AnyRequest, info: EngineInfo) -> None:
    """Raise InputError if the model cannot do the request's task, or lacks chat or vision support for it."""
    if request.task != info.task:
        (kind, use), (other, _) = _KINDS[info.task], _KINDS[request.task]
        hint = _TO_RERANK if (info.task, request.task) == ("generate", "rerank") else ""
        raise InputError(
            f"This is {kind}, and the request is for {other}.", f"Use {use}.{hint}", option="model"
        )
    if request.is_chat and "chat" not in info.capabilities:
        raise InputError(
            "This model has no chat template, so it can only continue text.",
            "Use model.complete() or /v1/completions, or launch its instruct version.",
            option="messages",
        )
    if request.media and "media" not in info.capabilities:
        raise media_refusal(info)
    check_interventions(request, info)


def media_refusal(info: EngineInfo) -> InputError:
    """Return the error for images sent to a model that takes only text."""
    if info.vision_error:
        return InputError(info.vision_error.cause, info.vision_error.remedy, option="images")
    return InputError(
        "This model reads only text, and was sent an image or a video.",
        "Launch a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct, on transformers or vLLM.",
        option="images",
    )


def max_prompt_chars(context: int) -> int:
    """Return the size beyond which a text is not even tokenized."""
    return max(1_000_000, 16 * context)


def check_prompt_size(request: AnyRequest, context: int) -> None:
    if (size := request.num_chars) > max_prompt_chars(context):
        raise ContextLengthError(
            f"The prompt has {size} characters, far too many for {context} tokens.", "Shorten the prompt."
        )


def too_long(num_tokens: int, context: int) -> ContextLengthError:
    error = ContextLengthError(
        f"The prompt has {num_tokens} tokens, and the context of {context} tokens must hold the reply too.",
        "Shorten the prompt, or launch with a larger context.",
    )
    error._sizes = (num_tokens, context)
    return error


class Engine(Protocol):
    """An Engine runs one model. It is built from a Plan and the Telemetry that it reports to.

    It loads in the background. Any thread may call it.
    """

    loaded: Future[EngineInfo]
    """This resolves to the engine's capabilities and sizes, or to the WorkbenchError that ended the load."""

    @property
    def pid(self) -> int | None:
        """Return the process that holds the weights, or whose descendants do.

        It is None if it is not ours.
        """

    @property
    def failure(self) -> Failure | None:
        """Return why the engine takes no more requests, or None while it does."""

    def submit(self, request: AnyRequest) -> EventStream:
        """Start a request and return its events. Call this only once the engine has loaded.

        It never blocks or raises: a refusal is the first event of the stream.
        """

    def send_command(self, command: EngineCommand) -> None:
        """Pause, take one step or resume, if the engine has the capability "steps"."""

    def log_stacks(self) -> None:
        """Log where a hung engine is stuck, if that can be found out."""

    def close(self) -> None:
        """Fail open requests and free the model. It may be called twice, or during loading."""


class Service(Protocol):
    """A Service is a supervised Engine, in this process or in another.

    Its EngineStatus is in the telemetry.
    """

    def submit(self, request: AnyRequest) -> EventStream:
        """Start a request and return its events. If no engine is ready, the request waits for one."""

    def cancel(self, request_id: str) -> None:
        """Cancel a request, whichever client submitted it."""

    def send_command(self, command: EngineCommand) -> None:
        """Send a command to the engine. It has no effect unless the state is "ready"."""

    def close(self) -> None:
        """Stop the model, and fail its open requests."""
