"""What a face asks of an engine."""

from uuid import uuid4

from msgspec import Struct, field

from workbench.types.options import Sampling


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


class _Request(Struct, frozen=True, kw_only=True):
    id: str = field(default_factory=lambda: uuid4().hex[:16])
    sampling: Sampling = Sampling()
    origin: str = "python"  # python, cell, chat, http or trial
    priority: int = 0  # a higher one is admitted sooner, and may preempt a lower one
    reuse_prefix: bool = True


class ChatRequest(_Request, frozen=True, kw_only=True, tag="chat"):
    messages: list[Message]


class CompletionRequest(_Request, frozen=True, kw_only=True, tag="completion"):
    prompt: str | list[int]


Request = ChatRequest | CompletionRequest
