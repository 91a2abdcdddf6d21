"""Find the tokens after which a model's answer begins, so that a text can be scored as that answer.

A reasoning model would think first. Its thinking is turned off, and a thought that its template opens all the
same is closed.
"""

import json
import re
from collections.abc import Generator, Sequence

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.stream import raise_if_failed
from workbench.engines.text.tool_formats import FORMATS
from workbench.types.errors import InputError, UnavailableError
from workbench.types.events import Echo, Event
from workbench.types.options import Sampling
from workbench.types.requests import ChatRequest, CompletionRequest, Request, new_request_id

Tokenizing = Generator[list[Request], list[list[Event]], list[int]]  # it is sent the events of its requests

_FINAL_CHANNEL = "<|channel|>final<|message|>"
_THOUGHT = r"[\w:|]*(?:think|thought|reason)[\w|]*[>\]\u25b7]"
_OPENED = re.compile(
    rf"(?:[<\[\u25c1](?![\w|]*(?:end|no))(?:{_THOUGHT})|<\|channel>thought)\s*$", re.IGNORECASE
)
_CLOSED = re.compile(rf"[<\[\u25c1]/{_THOUGHT}|<\|?channel\|>", re.IGNORECASE)
_SWITCHES = ("enable_thinking", "thinking")
_ENDING_TOKENS = 20  # enough for a tag that is spelled in bytes


def only_tokenizing(request: Request) -> Request:
    """Return a copy of a request that only echoes its prompt's tokens, and generates nothing."""
    return replace(
        request,
        id=new_request_id(),
        echo=True,
        generate=False,
        constraint=None,
        capture=None,
        sampling=Sampling(),
    )


def echo_in(events: list[Event]) -> Echo:
    """Return the Echo among a finished request's events, or raise its error."""
    raise_if_failed(events[-1])
    if echo := next((event for event in events if isinstance(event, Echo)), None):
        return echo
    raise UnavailableError("The request was cancelled.")


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the length of the common prefix of two sequences."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def has_a_thought(text: str) -> bool:
    return bool(_CLOSED.search(text))


def without_thinking(request: ChatRequest) -> ChatRequest:
    """Turn the template's switch for thinking off. Raise InputError if the request turns it on."""
    variables = json.loads(request.chat_template_kwargs)
    asked = [name for name in _SWITCHES if variables.get(name)]
    if asked or request.reasoning_effort not in (None, "none"):
        option = "chat_template_kwargs" if asked else "reasoning_effort"
        raise InputError(
            f"A text is scored as an answer that follows no thought, so {option} would have no effect.",
            "Leave it out. To let the model think first, use choices alone.",
            option=option,
        )
    return replace(request, chat_template_kwargs=json.dumps(dict.fromkeys(_SWITCHES, False) | variables))


class AnswerStarts:
    """AnswerStarts tokenizes prompts up to their answer, and remembers what closes each kind of ending."""

    def __init__(self, deployment: Deployment) -> None:
        form = deployment.info.tool_format if deployment.info else None
        self._has_channels = bool(form and FORMATS[form].has_channels)
        self._closings: dict[str, tuple[int, list[int]]] = {}  # how many tokens to drop, and which to add

    def tokens_for(self, request: Request) -> Tokenizing:
        """Return a prompt's tokens. A chat must have been through `without_thinking`."""

        def raw(prompt: str | list[int]) -> Request:
            return only_tokenizing(
                CompletionRequest(
                    prompt=prompt, add_special_tokens=False, origin=request.origin, priority=request.priority
                )
            )

        [echo] = map(echo_in, (yield [only_tokenizing(request)]))
        head = echo.token_ids or []
        if not request.is_chat:
            return head
        if not echo.text:  # a server gives only the ids
            [echo] = map(echo_in, (yield [raw(head[-_ENDING_TOKENS:])]))
        if (texts := self._opened_and_closed(echo.text)) is None:
            return head
        if texts[0] not in self._closings:
            opened, closed = (echo_in(events).token_ids or [] for events in (yield list(map(raw, texts))))
            shared = common_length(opened, closed)  # two line breaks may be one token
            self._closings[texts[0]] = len(opened) - shared, closed[shared:]
        num_dropped, added = self._closings[texts[0]]
        return head[: len(head) - (0 if request.media else num_dropped)] + added

    def _opened_and_closed(self, prompt: str) -> tuple[str, str] | None:
        """Return the end of a prompt that no answer can follow yet, and what it must become."""
        if self._has_channels or prompt.endswith("<|start|>assistant"):
            return ("", _FINAL_CHANNEL) if not prompt.endswith(_FINAL_CHANNEL) else None
        if (found := _OPENED.search(prompt[-100:])) is None:
            return None
        opened, opener = found[0], found[0].rstrip()
        closer = "<channel|>" if "channel" in opener else f"{opener[0]}/{opener[1:]}"
        if "|" in opener and "channel" not in opener:
            raise InputError(
                f"The model's template opens a thought with {opener}, so an answer cannot be scored there.",
                "Use choices without probabilities.",
                option="probabilities",
            )
        return opened, f"{opened}\n{closer}\n\n" if opened.endswith("\n") else opened + closer
