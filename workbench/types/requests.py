"""What a face asks of an engine. Schemas and arguments travel as JSON text, which keeps any number whole."""

from enum import Enum
from typing import Any, Literal
from uuid import uuid4

from msgspec import Struct, field

from workbench.types.media import Media, split_at_marks
from workbench.types.options import Sampling


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text


def new_call_id() -> str:
    return f"call_{uuid4().hex[:24]}"


def call_as_dict(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: str  # a JSON Schema
    strict: bool = False  # its arguments must fit, also when the model is free not to call


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str = ""
    media: tuple[Media, ...] = ()  # each has its mark in the content

    @property
    def parts(self) -> list[str | Media]:
        return split_at_marks(self.content, {item.mark: item for item in self.media})

    @property
    def text(self) -> str:
        """Without the marks."""
        return "".join(part for part in self.parts if isinstance(part, str))


class Constraint(Struct, frozen=True):
    """What the answer must look like. Reasoning before it is free."""

    kind: Literal["schema", "choices", "regex"]
    values: tuple[str, ...]  # one, except for choices


def new_request_id() -> str:
    return uuid4().hex[:16]


class _Request(Struct, frozen=True, kw_only=True):
    id: str = field(default_factory=new_request_id)
    sampling: Sampling = Sampling()
    origin: str = "python"  # python, cell, chat, inspect, compare, map, http, bench or trial
    priority: int = 0  # a higher one is admitted sooner, and may preempt a lower one; below 0 is background
    submitted: float | None = None  # if it had to wait for an engine
    reuse_prefix: bool = True
    constraint: Constraint | None = None
    echo: bool = False  # tell the prompt's tokens, and with `logprobs` score them
    generate: bool = True  # with only `echo`, a request tokenizes or detokenizes


class ChatRequest(_Request, frozen=True, kw_only=True, tag="chat"):
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    parallel_tool_calls: bool = True
    chat_template_kwargs: str = "{}"
    reasoning_effort: str | None = None

    @property
    def media(self) -> list[Media]:
        return [item for message in self.messages for item in message.media]

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        offered = () if self.tool_choice == "none" else self.tools
        return tuple(tool for tool in offered if self.tool_name in (None, tool.name))


class CompletionRequest(_Request, frozen=True, kw_only=True, tag="completion"):
    prompt: str | list[int]
    suffix: str | None = None
    add_special_tokens: bool = True
    score_from: int = 1  # the first token has nothing before it
    opening: ChatRequest | None = None  # the chat that its token ids begin with, if that has media

    @property
    def media(self) -> list[Media]:
        return self.opening.media if self.opening else []


class PoolRequest(_Request, frozen=True, kw_only=True, tag="pool"):
    """A vector for each text, or with a query a score."""

    texts: list[str]
    query: str | None = None
    truncate: bool = False
    prompt_name: str | None = None
    dimensions: int | None = None

    @property
    def task(self) -> Literal["embed", "rerank"]:
        return "embed" if self.query is None else "rerank"


Request = ChatRequest | CompletionRequest
AnyRequest = Request | PoolRequest


class EngineCommand(Enum):
    """For a whole engine. After a step it stands paused."""

    PAUSE = "pause"
    STEP = "step"
    RESUME = "resume"
    RESTART = "restart"
    ENTER_PAUSED = (
        "enter_paused"  # a model object goes back to its owner, and only EXIT_PAUSED ends that pause
    )
    EXIT_PAUSED = "exit_paused"
