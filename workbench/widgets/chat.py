"""The chat panel."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Unpack
from uuid import uuid4

from msgspec.structs import asdict

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.model import ChatOptions
from workbench.api.reply import Reply, messages_of, summary
from workbench.api.requests import chat_question
from workbench.api.stream import EventStream
from workbench.api.turn import Turn
from workbench.render.cards import badge
from workbench.render.page import Bundle, bundle
from workbench.render.reply import reply_html, reply_text
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Accepted, Delta, Event, Failed, Finished, Round, rounds_of
from workbench.types.options import Sampling, check_options, plain
from workbench.widgets import assets
from workbench.widgets.model_panel import ModelPanel
from workbench.widgets.panel import State

_CONTROLS = ("temperature", "top_p", "top_k", "max_tokens", "seed")


@dataclass
class _Exchange:
    """A question and its reply. The reply is read from its stream, so it is current with no page open."""

    question: str
    model: str
    stream: EventStream | None = None
    refusal: str = ""
    is_data: bool = False
    id: str = field(default_factory=lambda: uuid4().hex[:8])
    _view: tuple[int, State] = field(default_factory=lambda: (-1, {}))

    @property
    def rounds(self) -> list[Round]:
        return rounds_of(self.stream.read(0, timeout=0) if self.stream else [])

    def view(self) -> State:
        events = self.stream.read(0, timeout=0) if self.stream else []
        if len(events) != self._view[0]:
            last = events[-1] if events else None
            error = last.failure.message if isinstance(last, Failed) else self.refusal
            rounds, is_busy = rounds_of(events), not error and not isinstance(last, Finished)
            view = {
                "question": self.question,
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
    """A server tells the prompt's length only at the end."""
    if events and isinstance(events[-1], Finished) and events[-1].usage.total_tokens:
        return events[-1].usage.total_tokens
    if events and isinstance(events[0], Accepted) and events[0].prompt_tokens:
        return events[0].prompt_tokens + sum(len(e.tokens) for e in events if isinstance(e, Delta))
    return None


class ChatPanel(ModelPanel):
    _esm = assets.script("chat.js")
    _css = assets.styles("chat.css")

    def __init__(self, deployment: Deployment, system: str, options: dict[str, Any]) -> None:
        self._system = system
        self._options = options
        self._exchanges: list[_Exchange] = []
        super().__init__(deployment)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The transcript, in the form that `model.ask` and OpenAI clients take."""
        return [
            m
            for m in self._transcript(self._exchanges)
            if m["role"] != "assistant" or m["content"] or "tool_calls" in m
        ]

    def close(self) -> None:
        self._stop()
        super().close()

    def _transcript(self, exchanges: list[_Exchange]) -> list[dict[str, Any]]:
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for exchange in exchanges:
            messages.append({"role": "user", "content": exchange.question})
            messages += messages_of(exchange.rounds)
        return messages

    def _obey(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "send", "text": str(text)}:
                self._ask(text, self._exchanges)
            case {"do": "resend", "exchange": exchange_id, "text": str(text)}:
                ids = [exchange.id for exchange in self._exchanges]
                if exchange_id not in ids:
                    raise InputError("That message is no longer in the conversation.")
                self._ask(text, self._exchanges[: ids.index(exchange_id)])
            case {"do": "stop"}:
                self._stop()
            case {"do": "clear"}:
                self._stop()
                self._exchanges = []
            case {"do": "set", "name": "system", "value": str(text)}:
                self._system = text
            case {"do": "set", "name": name, "value": value}:
                check_options(Sampling, {name: value})
                self._options[name] = value
            case _:
                super()._obey(command)

    def _ask(self, question: str, earlier: list[_Exchange]) -> None:
        self._stop()
        deployment = self._deployment
        exchange = _Exchange(question, deployment.name)
        try:
            messages = [*self._transcript(earlier), {"role": "user", "content": question}]
            turn = Turn(deployment, chat_question(messages, self._options, origin="chat"))
            exchange.stream, exchange.is_data = turn.events, turn.question.parse is not None
            turn.run_aside()
        except WorkbenchError as error:
            if len(earlier) < len(self._exchanges):
                raise  # the replies that this one would replace are worth more than its refusal
            exchange.refusal = str(error)
        self._exchanges = [*earlier, exchange]

    def _stop(self) -> None:
        if self._exchanges and (stream := self._exchanges[-1].stream):
            stream.cancel()

    def _build(self) -> State:
        info = self._deployment.info
        views = {f"exchange:{exchange.id}": exchange.view() for exchange in self._exchanges}
        used = next((view["tokens"] for view in reversed(views.values()) if view["tokens"]), 0)
        defaults = asdict(info.defaults) if info else {}
        return views | {
            "exchanges": [exchange.id for exchange in self._exchanges],
            "busy": any(view["busy"] for view in views.values()),
            "context": {"used": used, "size": info and info.context},
            "settings": {"system": self._system} | {name: self._options.get(name) for name in _CONTROLS},
            "defaults": {name: defaults.get(name) for name in _CONTROLS},
            "knowsDefaults": defaults.get("temperature") is not None,
        }

    def _static(self) -> Bundle:
        title, parts = f"Chat with {self._picked.name}", [("system", self._system, "")] * bool(self._system)
        for exchange in self._exchanges:
            parts.append(("user", exchange.question, ""))
            if (rounds := exchange.rounds) != [Round()]:
                parts.append(("assistant", reply_text(rounds), reply_html(rounds, is_data=exchange.is_data)))
        html = "".join(
            f'<div class="wb-label" style="margin-top:8px">{role}</div>'
            + (shown or f'<div class="wb-prose" style="white-space:pre-wrap">{escape(text)}</div>')
            for role, text, shown in parts
        )
        text = "\n\n".join([title, *(f"{role}: {text}" for role, text, _ in parts)])
        head = f'<div class="wb-head"><b>{escape(title)}</b>{badge("saved")}</div>'
        return bundle(
            text, f'<div class="wb-card">{head}{html}</div>', "card", "prose", classes=self._static_class
        )


def chat(model: str | None = None, *, system: str | None = None, **options: Unpack[ChatOptions]) -> ChatPanel:
    """A chat panel for a notebook. Its `messages` are the transcript. Takes the options of `Model.ask`."""
    chat_question(
        "", options, system=system, origin="chat"
    )  # a mistake is refused now, not at the first message
    checked = dict(options) | {name: plain(value) for name, value in options.items() if name in _CONTROLS}
    return ChatPanel(running.find(model, for_chat=True), str(system or ""), checked)
