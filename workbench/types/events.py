"""What an engine answers. A request gets Accepted, any number of Deltas, then Finished; Failed may
take the place of any of these, and ends the stream."""

from typing import Literal

from msgspec import Struct

from workbench.types.errors import Failure

FinishReason = Literal["stop", "length", "cancelled"]


class Token(Struct, frozen=True):
    id: int | None  # not every server tells
    utf8: bytes  # may be part of a character
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()
    is_control: bool = False  # such as the end token: no part of the text

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


class Usage(Struct, frozen=True):
    """A count that a server does not give is None."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None

    @property
    def total_tokens(self) -> int | None:
        if self.prompt_tokens is None or self.completion_tokens is None:
            return None
        return self.prompt_tokens + self.completion_tokens


class Accepted(Struct, frozen=True, tag=True):
    prompt_tokens: int | None


class Delta(Struct, frozen=True, tag=True):
    text: str
    tokens: list[Token]
    elapsed_s: float  # since submission


class Finished(Struct, frozen=True, tag=True):
    reason: FinishReason
    usage: Usage


class Failed(Struct, frozen=True, tag=True):
    failure: Failure


Event = Accepted | Delta | Finished | Failed


def tokens_per_second(deltas: list[Delta], usage: Usage) -> float | None:
    """The speed after the first token, which also pays for the prompt."""
    num_tokens = usage.completion_tokens
    seconds = deltas[-1].elapsed_s - deltas[0].elapsed_s if deltas else 0
    num_later = num_tokens - (len(deltas[0].tokens) or 1) if deltas and num_tokens else 0
    return num_later / seconds if num_later > 0 and seconds > 0 else None
