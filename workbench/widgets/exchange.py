"""The chat panel holds its conversation as exchanges, each a message and its reply."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from workbench.api.inputs.prompts import to_messages
from workbench.api.reply import Reply, messages_of, summary
from workbench.api.stream import EventStream
from workbench.render.reply import reply_html
from workbench.types.events import Accepted, Delta, Event, Failed, Finished, Round, ToolResult, rounds_of
from workbench.widgets.attachments import Attachment
from workbench.widgets.updates import PanelState


@dataclass
class Exchange:
    """An Exchange is one message and its reply.

    The reply is read from its stream, so it is current even with no page open.
    """

    question: str
    model: str = ""
    role: str = "user"  # of the question; empty if a loaded conversation starts with a reply
    attachments: list[Attachment] = field(default_factory=list)
    loaded: list[dict[str, Any]] = field(default_factory=list)  # as they were given
    loaded_rounds: list[Round] = field(default_factory=list)
    stream: EventStream | None = None
    refusal: str = ""
    is_data: bool = False
    id: str = field(default_factory=lambda: uuid4().hex[:8])
    _view: tuple[int, PanelState] = field(default_factory=lambda: (-1, {}))

    @property
    def rounds(self) -> list[Round]:
        return self.loaded_rounds or rounds_of(self.stream.read(0, timeout=0) if self.stream else [])

    def messages(self, *, with_empty_reply: bool) -> list[dict[str, Any]]:
        """Return this exchange as messages.

        `with_empty_reply` keeps a reply that is empty or has failed, since some templates need the roles to
        alternate.
        """
        replies = [] if self.rounds == [Round()] and not with_empty_reply else messages_of(self.rounds)
        return deepcopy(self.loaded) or [self.asked, *replies]

    @property
    def asked(self) -> dict[str, Any]:
        """Return the user's message, with its attachments."""
        if not self.attachments:
            return {"role": "user", "content": self.question}
        text = [{"type": "text", "text": self.question}] if self.question else []
        return {"role": "user", "content": [*(attachment.part for attachment in self.attachments), *text]}

    def view(self) -> PanelState:
        """Return the state that the page draws. It is rebuilt only after new events."""
        events = self.stream.read(0, timeout=0) if self.stream else []
        if len(events) != self._view[0]:
            last = events[-1] if events else None
            error = last.failure.message if isinstance(last, Failed) else self.refusal
            rounds = self.loaded_rounds or rounds_of(events)
            is_busy = bool(self.stream) and not error and not isinstance(last, Finished)
            view = {
                "question": self.question,
                "role": self.role,
                "attachments": [attachment.view for attachment in self.attachments],
                "answer": rounds[-1].text,
                "html": reply_html(rounds, is_data=self.is_data, is_live=is_busy),
                "footer": f"{self.model} · {summary(Reply(events))}" if isinstance(last, Finished) else "",
                "error": error,
                "busy": is_busy,
                "tokens": _tokens_used(events),
            }
            self._view = len(events), view
        return self._view[1]


def _tokens_used(events: list[Event]) -> int | None:
    """Return the tokens of context in use, if known. A server reports the prompt's length only at the end."""
    if events and isinstance(events[-1], Finished) and events[-1].usage.total_tokens:
        return events[-1].usage.total_tokens
    if events and isinstance(events[0], Accepted) and events[0].prompt_tokens:
        return events[0].prompt_tokens + sum(len(e.tokens) for e in events if isinstance(e, Delta))
    return None


def exchanges_of(messages: list[dict[str, Any]]) -> list[Exchange]:
    """Group a loaded conversation's messages into exchanges."""
    exchanges: list[Exchange] = []
    if not messages:
        return exchanges
    for given, message in zip(messages, to_messages(messages), strict=True):
        if message.role in ("user", "system"):
            exchanges.append(
                Exchange(message.text, role=message.role, attachments=list(map(Attachment.of, message.media)))
            )
        elif not exchanges:
            exchanges.append(Exchange("", role=""))
        last = exchanges[-1]
        last.loaded.append(given)
        if message.role == "assistant":
            last.loaded_rounds.append(Round(message.reasoning, message.text, list(message.tool_calls)))
        elif message.role == "tool":
            call_id, latest = message.tool_call_id or "", last.loaded_rounds[-1:]
            if (
                latest
                and call_id not in latest[0].results
                and any(call.id == call_id for call in latest[0].calls)
            ):
                latest[0].results[call_id] = ToolResult(call_id, message.text)
            else:
                last.loaded_rounds.append(Round(text=f"→ {message.text}"))
    return exchanges
