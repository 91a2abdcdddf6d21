"""Split a reply into content blocks, as the Responses and Messages protocols stream it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from workbench.api.stream import EventStream
from workbench.server.http.errors import raise_unless_whole
from workbench.types.events import Delta, Finished
from workbench.types.requests import ToolCall

BlockKind = Literal["reasoning", "text", "call"]
Change = Literal["open", "grow", "close"]


@dataclass
class ContentBlock:
    """A ContentBlock is a run of reasoning, a run of text, or one tool call."""

    index: int
    kind: BlockKind
    call: ToolCall | None = None
    text: str = ""  # for a tool call, its arguments as JSON
    id: str = field(default_factory=lambda: uuid4().hex)


class ContentBlocks:
    """ContentBlocks reads a request's events as blocks that open, grow and close."""

    def __init__(self, stream: EventStream) -> None:
        self.all: list[ContentBlock] = []
        self.finished: Finished | None = None
        self._stream = stream

    async def changes(self) -> AsyncIterator[tuple[Change, ContentBlock, str]]:
        """Yield each change with its block and the added text. Raise if the request fails or is cancelled."""
        position = 0
        while events := await self._stream.read_async(position):
            position += len(events)
            for event in events:
                raise_unless_whole(event, self._stream)
                self.finished = event if isinstance(event, Finished) else None
                if not isinstance(event, Delta):
                    continue
                for kind, text, call in _pieces(event):
                    if call or not self.all or self.all[-1].kind != kind:
                        if self.all:
                            yield "close", self.all[-1], ""
                        self.all.append(ContentBlock(len(self.all), kind, call))
                        yield "open", self.all[-1], ""
                    self.all[-1].text += text
                    yield "grow", self.all[-1], text
        if self.all:
            yield "close", self.all[-1], ""

    async def complete(self) -> None:
        async for _ in self.changes():
            pass


def _pieces(delta: Delta) -> list[tuple[BlockKind, str, ToolCall | None]]:
    pieces: list[tuple[BlockKind, str, ToolCall | None]] = [
        ("reasoning", delta.reasoning, None),
        ("text", delta.text, None),
    ]
    pieces += (("call", call.arguments, call) for call in delta.calls)
    return [piece for piece in pieces if piece[1]]
