"""A front end sends these requests and commands to an engine.

Schemas and arguments travel as JSON text, which keeps any number whole.
"""

from enum import Enum
from typing import Any, ClassVar, Literal, Self
from uuid import uuid4

from msgspec import Struct, field
from msgspec.structs import replace

from workbench.types.internals import Adapter, Capture, SteeringVector
from workbench.types.media import Media, split_at_marks
from workbench.types.options import Sampling


class ToolCall(Struct, frozen=True):
    """A ToolCall is the model's request to run one tool."""

    id: str
    name: str
    arguments: str  # JSON text


def new_call_id() -> str:
    return f"call_{uuid4().hex[:24]}"


def call_as_dict(call: ToolCall) -> dict[str, Any]:
    """Return a tool call in OpenAI's format."""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Tool(Struct, frozen=True):
    """A Tool describes a function that the model may call."""

    name: str
    description: str
    parameters: str  # a JSON Schema
    strict: bool = False  # its arguments must fit, also when the model is free not to call


class Message(Struct, frozen=True):
    """A Message is one turn of a chat."""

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
        """Return the content without the media marks."""
        return "".join(part for part in self.parts if isinstance(part, str))


SharedInput = list[Message] | str


class Constraint(Struct, frozen=True):
    """A Constraint restricts the answer to a JSON Schema, a list of choices or a regular expression.

    Reasoning before the answer is unconstrained.
    """

    kind: Literal["schema", "choices", "regex"]
    values: tuple[str, ...]  # one, except for choices
    is_lenient: bool = False  # what cannot be enforced of a schema is passed over, rather than refused


def new_request_id() -> str:
    return uuid4().hex[:16]


class _Request(Struct, frozen=True, kw_only=True):
    """Every kind of request has these fields, and answers these questions about itself."""

    id: str = field(default_factory=new_request_id)
    sampling: Sampling = Sampling()
    origin: str = "python"  # python, cell, chat, inspect, compare, map, http, bench or trial
    priority: int = 0  # a higher one is admitted sooner, and may preempt a lower one; below 0 is background
    submitted: float | None = None  # if it had to wait for an engine
    reuse_prefix: bool = True
    cache_salt: str | None = None  # only requests with the same salt share a prefix
    constraint: Constraint | None = None
    echo: bool = False  # return the prompt's tokens, and with `logprobs` score them
    generate: bool = True  # with only `echo`, a request tokenizes or detokenizes
    capture: Capture | None = None
    steering: tuple[SteeringVector, ...] = ()
    adapter: Adapter | None = None
    has_tempered_logprobs: bool = False  # they are taken after the temperature, as a trainer takes them

    @property
    def media(self) -> list[Media]:
        """Return the images and videos of the prompt, in order."""
        return []

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """Return the tools that the model may call."""
        return ()

    @property
    def cacheable_prompt(self) -> str | list[int]:
        """Return the input whose start a prefix cache could reuse, before any template."""
        return ""

    @property
    def shared_input(self) -> SharedInput | None:
        """Return the part that may be large, and that the requests of one call hold as the same object."""
        return None

    def with_shared_input(self, value: Any) -> Self:
        return self


class ChatRequest(_Request, frozen=True, kw_only=True, tag="chat"):
    """A chat request asks for the assistant's next message."""

    task: ClassVar[Literal["generate"]] = "generate"
    is_chat: ClassVar[Literal[True]] = True

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    parallel_tool_calls: bool = True
    chat_template_kwargs: str = "{}"
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # after this many tokens of reasoning, the model is made to answer
    prefill: str = ""  # the start of the reply, which the model continues

    @property
    def media(self) -> list[Media]:
        return [item for message in self.messages for item in message.media]

    @property
    def media_chat(self) -> "ChatRequest | None":
        """Return the chat that holds the media, which token ids alone do not carry."""
        return replace(self, constraint=None) if self.media else None

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        offered = () if self.tool_choice == "none" else self.tools
        return tuple(tool for tool in offered if self.tool_name in (None, tool.name))

    @property
    def num_chars(self) -> int:
        contents = [message.content for message in self.messages]
        calls = [call.arguments for message in self.messages for call in message.tool_calls]
        tools = [text for tool in self.tools for text in (tool.description, tool.parameters)]
        return sum(
            len(text) + 1 for text in (*contents, *calls, *tools, self.chat_template_kwargs, self.prefill)
        )

    @property
    def cacheable_prompt(self) -> str:
        tools = [tool.name + tool.description + tool.parameters for tool in self.tools]
        return "\0".join([*tools, *(message.content for message in self.messages)])

    @property
    def shared_input(self) -> SharedInput:
        return self.messages

    def with_shared_input(self, value: Any) -> Self:
        return replace(self, messages=value or [])

    def with_prompt(self, prompt: Message) -> "ChatRequest":
        """Return a copy with `prompt` in place of the last message."""
        return replace(self, messages=[*self.messages[:-1], prompt])


class CompletionRequest(_Request, frozen=True, kw_only=True, tag="completion"):
    """A completion request asks the model to continue a text or token ids, with no template."""

    task: ClassVar[Literal["generate"]] = "generate"
    is_chat: ClassVar[Literal[False]] = False

    prompt: str | list[int]
    suffix: str | None = None
    add_special_tokens: bool = True
    plain_spans: tuple[tuple[int, int], ...] = ()  # of a text; a control token in one is ordinary text
    score_from: int = 1  # the first token has nothing before it
    media_chat: ChatRequest | None = None  # the chat that its token ids begin with, if that has media

    @property
    def media(self) -> list[Media]:
        return self.media_chat.media if self.media_chat else []

    @property
    def num_chars(self) -> int:
        return len(self.prompt) + len(self.suffix or "")

    @property
    def cacheable_prompt(self) -> str | list[int]:
        return self.prompt

    @property
    def shared_input(self) -> SharedInput | None:
        if self.media_chat:
            return self.media_chat.messages
        return self.prompt if isinstance(self.prompt, str) else None

    def with_shared_input(self, value: Any) -> Self:
        if self.media_chat:
            return replace(self, media_chat=self.media_chat.with_shared_input(value))
        return replace(self, prompt=value or "")

    def with_prompt(self, prompt: Message) -> "CompletionRequest":
        """Return a copy that continues the text of `prompt`."""
        return replace(self, prompt=prompt.content)


class PoolRequest(_Request, frozen=True, kw_only=True, tag="pool"):
    """A pooling request asks for a vector for each text, or with a query for a score.

    Without `generate`, it asks for each text's number of tokens.
    """

    is_chat: ClassVar[Literal[False]] = False

    texts: list[str]
    query: str | None = None
    truncate: bool | None = None  # None leaves it to the model's launch
    prompt_name: str | None = None
    instruction: str | None = None  # in place of the model's own prompt
    dimensions: int | None = None
    max_tokens_per_doc: int | None = None
    max_tokens_per_query: int | None = None
    as_logits: bool = False  # scores are log-odds, whatever the model's own scale

    @property
    def task(self) -> Literal["embed", "rerank"]:
        return "embed" if self.query is None else "rerank"

    @property
    def num_chars(self) -> int:
        num_repeated = 1 + len(self.query or "") + len(self.instruction or "")
        return sum(map(len, self.texts)) + len(self.texts) * num_repeated


Request = ChatRequest | CompletionRequest
AnyRequest = Request | PoolRequest


def input_bytes(request: AnyRequest) -> int:
    """Return about how much memory a request's input takes."""
    return request.num_chars + sum(len(file) for item in request.media for file in item.files)


def needs_model(request: AnyRequest) -> bool:
    """Return whether a request takes a forward pass. One that only tokenizes takes none."""
    is_scored = request.echo and request.sampling.num_alternatives is not None
    return request.generate or is_scored or request.capture is not None


class EngineCommand(Enum):
    """A command applies to a whole engine. After STEP, the engine stays paused."""

    PAUSE = "pause"
    STEP = "step"
    RESUME = "resume"
    RESTART = "restart"
    UNLOAD = "unload"  # once no request is open, and until the next one
    STAY_LOADED = "stay loaded"  # withdraws that
    # The notebook takes its live model back, and only EXIT_PAUSED ends that pause.
    ENTER_PAUSED = "enter_paused"
    EXIT_PAUSED = "exit_paused"
