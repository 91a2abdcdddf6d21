"""Relay the streams of one HTTP request's choices."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from uuid import uuid4

from workbench.api.stream import EventStream, raise_if_failed
from workbench.server import shapes
from workbench.server.errors import describe
from workbench.server.shapes import Json, Shape
from workbench.types.errors import UnavailableError, WorkbenchError
from workbench.types.events import Delta, Event, Finished, Token, Usage


@dataclass
class _Choice:
    """What has arrived and is not yet sent."""

    index: int
    stream: EventStream
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offset: int = 0
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)


class Answer:
    def __init__(self, shape: Shape, model: str, *, choices_per_prompt: int, logprobs: bool) -> None:
        self._shape = shape
        self._head = {"id": f"{shape.id_prefix}-{uuid4().hex}", "created": int(time.time()), "model": model}
        self._choices_per_prompt = choices_per_prompt
        self._logprobs = logprobs
        self._choices: list[_Choice] = []
        self._arrivals: asyncio.Queue[tuple[_Choice, Event]] = asyncio.Queue()

    def add(self, stream: EventStream) -> None:
        choice = _Choice(len(self._choices), stream)
        self._choices.append(choice)
        stream.listen(partial(self._hand_over, asyncio.get_running_loop(), choice))

    def cancel(self) -> None:
        for choice in self._choices:
            choice.stream.cancel()

    async def accepted(self) -> None:
        """Raises a refusal while it can still become an HTTP status."""
        for choice in self._choices:
            raise_if_failed((await choice.stream.read_async(0))[0])

    async def whole(self) -> Json:
        async for _ in self._advances():
            pass
        choices = [self._take(choice, streaming=False) for choice in self._choices]
        body = {"object": self._shape.whole_object, "choices": choices, "usage": self._usage()}
        return self._head | body

    async def chunks(self, *, include_usage: bool) -> AsyncIterator[bytes]:
        head = self._head | {"object": self._shape.chunk_object} | ({"usage": None} if include_usage else {})
        if opening := self._shape.opening():
            for choice in self._choices:
                first = {"index": choice.index, **opening, "logprobs": None, "finish_reason": None}
                yield _event(head | {"choices": [first]})
        try:
            async for choice in self._advances():
                if choice.finish_reason or any(choice.pieces):
                    yield _event(head | {"choices": [self._take(choice, streaming=True)]})
            if include_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except WorkbenchError as error:
            yield _event(describe(error)[1])
        yield b"data: [DONE]\n\n"

    def _hand_over(self, loop: asyncio.AbstractEventLoop, choice: _Choice, event: Event) -> None:
        with suppress(RuntimeError):  # the endpoint has stopped
            loop.call_soon_threadsafe(self._arrivals.put_nowait, (choice, event))

    async def _advances(self) -> AsyncIterator[_Choice]:
        num_open = len(self._choices)
        while num_open:
            choice, event = await self._arrivals.get()
            raise_if_failed(event)
            if isinstance(event, Delta):
                choice.pieces.append(event.text)
                choice.tokens += [token for token in event.tokens if not token.is_control]
            elif isinstance(event, Finished):
                if (
                    event.reason == "cancelled"
                ):  # OpenAI has no such reason, and "stop" would claim a whole reply
                    raise UnavailableError("The request was cancelled.")
                choice.finish_reason, choice.usage = event.reason, event.usage
                num_open -= 1
            yield choice

    def _take(self, choice: _Choice, *, streaming: bool) -> Json:
        taken = {
            "index": choice.index,
            **self._shape.content("".join(choice.pieces), streaming=streaming),
            "logprobs": self._shape.logprobs(choice.tokens, choice.offset) if self._logprobs else None,
            "finish_reason": choice.finish_reason,
        }
        choice.offset += sum(map(shapes.count_characters, choice.tokens))
        choice.pieces, choice.tokens = [], []
        return taken

    def _usage(self) -> Json | None:
        return shapes.usage([choice.usage for choice in self._choices], self._choices_per_prompt)


def _event(data: Json) -> bytes:
    # ASCII, because some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()
