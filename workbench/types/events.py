"""An engine answers a request with a stream of these events.

A request gets Accepted, an Echo if it asked, any Deltas, Pooled or Captured, then Finished; Failed may take
the place of any of these, and ends the stream.
"""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from workbench.types.errors import Failure
from workbench.types.requests import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Token(Struct, frozen=True, gc=False):
    """A Token is one token of a prompt or a reply, with its log-probability if that was requested."""

    id: int | None  # not every server reports it
    utf8: bytes  # may be part of a character
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()
    is_control: bool = False  # such as the end token: no part of the text
    is_end: bool = False

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


class Usage(Struct, frozen=True):
    """Usage counts the tokens of one request. A count that a server does not report is None.

    Attributes:
        prompt_tokens: The length of the prompt, after the chat template.
        completion_tokens: The tokens that were generated.
        cached_tokens: The prompt tokens that came from the prefix cache.
        reasoning_tokens: The part of `completion_tokens` that was reasoning.
    """

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None  # a part of completion_tokens

    @property
    def total_tokens(self) -> int | None:
        """Return the prompt and completion tokens together, or None if either count is unknown."""
        if self.prompt_tokens is None or self.completion_tokens is None:
            return None
        return self.prompt_tokens + self.completion_tokens


class Accepted(Struct, frozen=True, tag=True):
    """The engine has accepted the request."""

    prompt_tokens: int | None


class Echo(Struct, frozen=True, tag=True):
    """An Echo returns the prompt and its tokens, to a request that set `echo`."""

    token_ids: list[int] | None  # not every server reports it
    text: str
    tokens: list[Token]  # if they were scored


class Delta(Struct, frozen=True, tag=True):
    """A Delta holds the next part of a reply."""

    text: str
    tokens: list[Token]
    elapsed_s: float  # since submission
    reasoning: str = ""  # comes before the text
    calls: tuple[ToolCall, ...] = ()  # come after it, each whole


class Pooled(Struct, frozen=True, tag=True):
    """This event holds the vectors or scores of some of a request's texts."""

    indexes: list[int]
    values: bytes  # a row of float32 for each


class Captured(Struct, frozen=True, tag=True):
    """This event holds a point's values for the tokens from `start` on. It replaces any earlier for them."""

    point: str
    start: int
    shape: tuple[int, ...]  # tokens by values, or for a pattern, heads by tokens by the tokens that they see
    values: bytes  # float32


class Finished(Struct, frozen=True, tag=True):
    """The request has ended without an error. No event follows."""

    reason: FinishReason
    usage: Usage
    stop_string: str | None = None


class Failed(Struct, frozen=True, tag=True):
    """The request has ended with an error. No event follows."""

    failure: Failure


class ToolResult(Struct, frozen=True, tag=True):
    """A ToolResult holds a tool's output.

    The tool loop, not an engine, puts it between two rounds' Deltas.
    """

    call_id: str
    content: str
    is_error: bool = False


Event = Accepted | Echo | Delta | Pooled | Captured | ToolResult | Finished | Failed


@dataclass
class Round:
    """A Round holds the model's reply to one request of a tool loop, and the results of its tool calls."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: dict[str, ToolResult] = field(default_factory=dict)


def rounds_of(events: list[Event], prefill: Round | None = None) -> list[Round]:
    """Group events into rounds. `prefill` starts the first, and a Delta after a ToolResult the next."""
    groups: list[tuple[list[Delta], dict[str, ToolResult]]] = [
        ([Delta(prefill.text, [], 0, prefill.reasoning)] if prefill else [], {})
    ]
    for event in events:
        if isinstance(event, ToolResult):
            groups[-1][1][event.call_id] = event
        elif isinstance(event, Delta):
            if groups[-1][1]:
                groups.append(([], {}))
            groups[-1][0].append(event)
    return [
        Round(
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.text for delta in deltas),
            [call for delta in deltas for call in delta.calls],
            results,
        )
        for deltas, results in groups
    ]


def tokens_per_second(deltas: list[Delta], usage: Usage) -> float | None:
    """Return the decoding speed, if it is known.

    The first token is left out, since it includes the prefill.
    """
    num_tokens = usage.completion_tokens
    seconds = deltas[-1].elapsed_s - deltas[0].elapsed_s if deltas else 0
    num_later = num_tokens - (len(deltas[0].tokens) or 1) if deltas and num_tokens else 0
    return num_later / seconds if num_later > 0 and seconds > 0 else None
