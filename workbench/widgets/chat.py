"""The chat panel."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Unpack
from uuid import uuid4

from msgspec.structs import asdict

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.model import SamplingOptions
from workbench.api.prompts import to_messages
from workbench.api.reply import summary
from workbench.api.stream import EventStream, reply_of, text_of
from workbench.render.cards import badge
from workbench.render.markdown import to_html
from workbench.render.page import Bundle, bundle
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Accepted, Delta, Event, Failed, Finished
from workbench.types.options import Sampling, check_options
from workbench.widgets import assets
from workbench.widgets.panel import Panel, State

_CONTROLS = ("temperature", "top_p", "top_k", "max_tokens", "seed")


@dataclass
class _Exchange:
    """A question and its reply. The reply is read from its stream, so it is current with no page open."""

    question: str
    model: str
    stream: EventStream | None = None
    refusal: str = ""
    id: str = field(default_factory=lambda: uuid4().hex[:8])
    _view: tuple[int, State] = field(default_factory=lambda: (-1, {}))

    @property
    def answer(self) -> str:
        return text_of(self.stream.read(0, timeout=0)) if self.stream else ""

    def view(self) -> State:
        events = self.stream.read(0, timeout=0) if self.stream else []
        if len(events) != self._view[0]:
            last = events[-1] if events else None
            error = last.failure.message if isinstance(last, Failed) else self.refusal
            view = {
                "question": self.question,
                "answer": (answer := text_of(events)),
                "html": to_html(answer),
                "footer": f"{self.model} · {summary(reply_of(events))}" if isinstance(last, Finished) else "",
                "error": error,
                "busy": not error and not isinstance(last, Finished),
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


class ChatPanel(Panel):
    _esm = assets.script("chat.js")
    _css = assets.styles("chat.css")

    def __init__(self, deployment: Deployment, system: str, options: dict[str, Any]) -> None:
        self._system = system
        self._options = options
        self._exchanges: list[_Exchange] = []
        super().__init__(deployment)

    @property
    def messages(self) -> list[dict[str, str]]:
        """The transcript, in the form that `model.ask` and OpenAI clients take."""
        return [message for message in self._transcript(self._exchanges) if message["content"]]

    def close(self) -> None:
        self._stop()
        super().close()

    def _transcript(self, exchanges: list[_Exchange]) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for exchange in exchanges:
            messages.append({"role": "user", "content": exchange.question})
            messages.append({"role": "assistant", "content": exchange.answer})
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
            exchange.stream = deployment.chat(messages, self._options, origin="chat")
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
        messages = self.messages
        html = "".join(
            f'<div class="wb-label" style="margin-top:8px">{message["role"]}</div>'
            + (
                to_html(message["content"])
                if message["role"] == "assistant"
                else f'<div class="wb-prose" style="white-space:pre-wrap">{escape(message["content"])}</div>'
            )
            for message in messages
        )
        title = f"Chat with {self._picked.name}"
        text = "\n\n".join([title, *(f"{message['role']}: {message['content']}" for message in messages)])
        head = f'<div class="wb-head"><b>{escape(title)}</b>{badge("saved")}</div>'
        return bundle(
            text, f'<div class="wb-card">{head}{html}</div>', "card", "prose", classes=self._static_class
        )


def chat(
    model: str | None = None, *, system: str | None = None, **options: Unpack[SamplingOptions]
) -> ChatPanel:
    """A chat panel for a notebook. Its `messages` are the transcript. Takes the options of `Model.ask`."""
    checked = asdict(check_options(Sampling, options))
    to_messages("", system)  # a wrong system prompt is refused now, not at the first message
    return ChatPanel(running.find(model, for_chat=True), str(system or ""), checked)
