"""Build a completion response from the event streams of its choices."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from workbench.api.stream import EventStream
from workbench.server.http.errors import describe, raise_unless_whole
from workbench.server.http.routing import event as frame
from workbench.server.openai import formats
from workbench.server.openai.formats import Json, ResponseFormat
from workbench.types.errors import WorkbenchError
from workbench.types.events import Delta, Echo, Event, Finished, Round, Token, Usage
from workbench.types.requests import Request


@dataclass
class _Choice:
    """A _Choice buffers what has arrived for one choice and is not yet sent."""

    index: int
    request: Request
    prompt_details: Json
    pending: Round = field(default_factory=Round)
    tokens: list[Token] = field(default_factory=list)
    token_ids: list[int | None] = field(default_factory=list)
    offset: int = 0
    num_calls: int = 0
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)

    def add(self, event: Event) -> None:
        if isinstance(event, Delta):
            self.pending.reasoning += event.reasoning
            self.pending.text += event.text
            self.pending.calls += event.calls
            self.token_ids += [token.id for token in event.tokens]
            # Whoever scores a prompt counts on one entry for each generated token, the end token too.
            self.tokens += [token for token in event.tokens if self.request.echo or not token.is_control]
        elif isinstance(event, Echo):
            prompt = getattr(self.request, "prompt", None)
            self.pending.text = prompt if isinstance(prompt, str) else event.text
            self.tokens = list(event.tokens)
            if (
                self.tokens
                and self.tokens[0].is_control
                and not self.pending.text.startswith(self.tokens[0].text)
            ):
                self.offset = -len(self.tokens[0].text)  # the tokenizer has added it
        elif isinstance(event, Finished):
            self.finish_reason, self.usage = event.reason, event.usage


class ResponseBuilder:
    """A ResponseBuilder merges the streams of one HTTP request into a whole response, or into chunks."""

    def __init__(
        self,
        response_format: ResponseFormat,
        response_id: str,
        model: str,
        requests: list[Request],
        streams: list[EventStream],
        prompt_details: list[Json],
    ) -> None:
        """Create a builder. `prompt_details` has each prompt's extra fields. Its choices are adjacent."""
        self._format, self._streams = response_format, streams
        self._head = {
            "id": response_id,
            "created": int(time.time()),
            "model": model,
        }
        self._choices_per_prompt = len(requests) // len(prompt_details)
        self._has_token_ids = "prompt_token_ids" in prompt_details[0]
        is_own = response_format.has_prompt_per_choice
        self._shared_details = {} if is_own else prompt_details[0]
        self._logprobs = requests[0].sampling.num_alternatives is not None
        self._requests, self._own_details = requests, prompt_details if is_own else [{}] * len(prompt_details)
        self._choices = self._new_choices()
        self._arrivals: asyncio.Queue[tuple[_Choice, Event]] = asyncio.Queue()
        for choice, stream in zip(self._choices, streams, strict=True):
            stream.listen(partial(self._enqueue, asyncio.get_running_loop(), choice))

    async def whole(self) -> Json:
        async for _ in self._updated_choices():
            pass
        return self._response(self._choices)

    def so_far(self) -> Json:
        """Return the response that the chunks so far add up to."""
        choices = self._new_choices()
        for choice, stream in zip(choices, self._streams, strict=True):
            for event in stream.read(0, 0):
                choice.add(event)
        return self._response(choices)

    async def chunks(self, *, include_usage: bool) -> AsyncIterator[bytes]:
        head = self._head | {"object": self._format.chunk_object} | ({"usage": None} if include_usage else {})
        if opening := self._format.opening():
            for choice in self._choices:
                first = {"index": choice.index, **opening, "logprobs": None, "finish_reason": None}
                yield frame(head | {"choices": [first]} | (self._shared_details if choice.index == 0 else {}))
        try:
            async for choice in self._updated_choices():
                if choice.finish_reason or choice.pending != Round():
                    yield frame(head | {"choices": [self._take(choice, streaming=True)]})
            if include_usage:
                yield frame(head | {"choices": [], "usage": self._usage(self._choices)})
        except WorkbenchError as error:
            yield frame(describe(error, "/completions")[1])
        yield b"data: [DONE]\n\n"

    def _new_choices(self) -> list[_Choice]:
        return [
            _Choice(index, request, self._own_details[index // self._choices_per_prompt])
            for index, request in enumerate(self._requests)
        ]

    def _response(self, choices: list[_Choice]) -> Json:
        taken = [self._take(choice, streaming=False) for choice in choices]
        body = {"object": self._format.whole_object, "choices": taken, "usage": self._usage(choices)}
        return self._head | body | self._shared_details

    def _enqueue(self, loop: asyncio.AbstractEventLoop, choice: _Choice, event: Event) -> None:
        with suppress(RuntimeError):  # the endpoint has stopped
            loop.call_soon_threadsafe(self._arrivals.put_nowait, (choice, event))

    async def _updated_choices(self) -> AsyncIterator[_Choice]:
        """Apply each event as it arrives and yield its choice, until all choices have finished."""
        num_open = len(self._choices)
        while num_open:
            choice, event = await self._arrivals.get()
            raise_unless_whole(event, self._streams[choice.index])
            choice.add(event)
            num_open -= isinstance(event, Finished)
            yield choice

    def _take(self, choice: _Choice, *, streaming: bool) -> Json:
        """Return a choice's buffered content as JSON, and clear the buffer."""
        taken = {
            "index": choice.index,
            **self._format.content(choice.pending, choice.num_calls, streaming=streaming),
            "logprobs": self._format.logprobs(choice.tokens, choice.offset) if self._logprobs else None,
            "finish_reason": self._format.calls_reason
            if choice.finish_reason == "tool_calls"
            else choice.finish_reason,
            **choice.prompt_details,
            **({"token_ids": choice.token_ids} if self._has_token_ids else {}),
        }
        choice.offset += sum(map(formats.count_characters, choice.tokens))
        choice.num_calls += len(choice.pending.calls)
        choice.pending, choice.tokens, choice.token_ids, choice.prompt_details = Round(), [], [], {}
        return taken

    def _usage(self, choices: list[_Choice]) -> Json | None:
        return formats.usage([choice.usage for choice in choices], self._choices_per_prompt)
