"""`workbench.chat` opens the chat panel."""

import os
from collections.abc import Sequence
from html import escape
from typing import Any, Unpack

from msgspec.structs import asdict

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.inputs import conversation
from workbench.api.inputs.arguments import ChatOptions
from workbench.api.inputs.conversation import SETTINGS, SavedConversation
from workbench.api.inputs.requests import prepare_chat
from workbench.api.model import Model
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.render.cards import badge
from workbench.render.page import Bundle, bundle
from workbench.render.reply import reply_html, reply_text
from workbench.types.checking import check_options, plain
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Round
from workbench.types.media import Media
from workbench.types.options import Sampling
from workbench.widgets import assets
from workbench.widgets.attachments import Attachment, PendingAttachments
from workbench.widgets.exchange import Exchange, exchanges_of
from workbench.widgets.model_panel import ModelPanel
from workbench.widgets.updates import PanelState


class ChatPanel(ModelPanel):
    """A ChatPanel is a live conversation with a model. `workbench.chat` returns one.

    Read the transcript from `messages`, or write it to a file with `save`.
    """

    _esm = assets.script("chat.js")
    _css = assets.styles("chat.css", "attachments.css")
    _is_for_generators = True

    def __init__(
        self,
        deployment: Deployment,
        start: SavedConversation,
        system: str | None,
        options: dict[str, Any],
        media_items: list[Media],
    ) -> None:
        self._exchanges: list[Exchange] = []
        self._options: dict[str, Any] = {}
        self._download = self._refused_file = ""
        self._attachments = PendingAttachments(media_items)
        self._load(start)
        self._system: str = self._system if system is None else system
        self._options |= options
        super().__init__(deployment)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Return the transcript, as the list of messages that `Model.ask` and OpenAI clients take."""
        return self._transcript(self._exchanges, with_empty_replies=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the conversation and its settings as JSON, for `workbench.chat(load=path)`.

        Args:
            path: Where to write it. An existing file is replaced only if it holds an earlier state of this
                conversation: one that the panel has loaded or saved, or that it continues.

        Raises:
            WorkbenchError: The file cannot be written, or holds something else.
        """
        (current := self._conversation()).save(path, self._earlier_states)
        self._earlier_states.append(current.messages)

    def close(self) -> None:
        """Cancel any running reply, and remove the live panel. Its static copy stays."""
        self._stop()
        super().close()

    def _conversation(self) -> SavedConversation:
        settings = {name: value for name in SETTINGS if (value := self._options.get(name)) is not None}
        return SavedConversation(self.messages, settings, self._picked.name)

    def _load(self, loaded: SavedConversation) -> None:
        self._stop()
        first = loaded.messages[0] if loaded.messages else {}
        system = first.get("content")
        is_plain = isinstance(system, str) and system != "" and first == {"role": "system", "content": system}
        self._system = str(system) if is_plain else ""
        self._exchanges = exchanges_of(loaded.messages[is_plain:])
        self._options |= loaded.settings
        self._earlier_states = [loaded.messages]

    def _transcript(
        self, exchanges: list[Exchange], *, with_empty_replies: bool = True
    ) -> list[dict[str, Any]]:
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for exchange in exchanges:
            messages += exchange.messages(with_empty_reply=with_empty_replies)
        return messages

    def _handle(self, command: dict[str, Any]) -> None:
        self._download = ""
        match command:
            case {"do": "send", "text": str(text)}:
                self._ask(text, self._attachments.items, self._exchanges)
                self._attachments.items = []
            case {"do": "resend", "exchange": exchange_id, "text": str(text)}:
                self._resend(exchange_id, text, command.get("without") or [])
            case {"do": "attach", "upload": upload, "name": name, "size": size, "offset": at, "piece": piece}:
                self._receive(upload, name, size, at, piece)
            case {"do": "detach", "attachment": attachment_id}:
                self._attachments.remove(attachment_id)
            case {"do": "stop"}:
                self._stop()
            case {"do": "download"}:
                self._download = self._conversation().to_json()
            case {"do": "load", "name": str(name), "text": str(text)}:
                self._load(conversation.parse(text, name))
            case {"do": "clear"}:
                self._stop()
                self._exchanges, self._earlier_states = [], []
            case {"do": "set", "name": "system", "value": str(text)}:
                self._system = text
            case {"do": "set", "name": name, "value": value}:
                check_options(Sampling, {name: value})
                self._options[name] = value
            case _:
                super()._handle(command)

    def _receive(self, upload: str, name: str, size: int, offset: int, piece: str) -> None:
        """Take a piece of an upload. The page collects refusals, so that the next file does not erase one."""
        self._refused_file = ""
        try:
            self._deployment.check_takes_media()
            self._attachments.receive(upload, name, size, offset, piece)
        except InputError as error:
            self._refused_file = str(error)

    def _resend(self, exchange_id: str, question: str, without: list[str]) -> None:
        ids = [exchange.id for exchange in self._exchanges]
        if exchange_id not in ids:
            raise InputError("That message is no longer in the conversation.")
        at = ids.index(exchange_id)
        kept = [attachment for attachment in self._exchanges[at].attachments if attachment.id not in without]
        self._ask(question, kept, self._exchanges[:at])

    def _ask(self, question: str, attachments: list[Attachment], earlier: list[Exchange]) -> None:
        """Send a message after the exchanges `earlier`. Any later exchanges are dropped."""
        self._stop()
        deployment = self._deployment
        exchange = Exchange(question, deployment.name, attachments=attachments)
        try:
            messages = [*self._transcript(earlier), exchange.asked]
            tool_loop = ToolLoop(deployment, prepare_chat(messages, self._options, origin="chat"))
            exchange.stream, exchange.is_data = tool_loop.events, tool_loop.prepared.parse is not None
            tool_loop.run_in_background()
        except WorkbenchError as error:
            if len(earlier) < len(self._exchanges):
                raise  # the replies that this one would replace are worth more than its refusal
            exchange.refusal = str(error)
        self._exchanges = [*earlier, exchange]

    def _stop(self) -> None:
        if self._exchanges and (stream := self._exchanges[-1].stream):
            stream.cancel()

    def _build(self) -> PanelState:
        info = self._deployment.info
        views = {f"exchange:{exchange.id}": exchange.view() for exchange in self._exchanges}
        used = next((view["tokens"] for view in reversed(views.values()) if view["tokens"]), 0)
        defaults = asdict(info.defaults) if info else {}
        return views | {
            "exchanges": [exchange.id for exchange in self._exchanges],
            "download": self._download,
            "tray": [attachment.view for attachment in self._attachments.items],
            "refusedFile": self._refused_file,
            "takesMedia": self._deployment.takes_media,
            "busy": any(view["busy"] for view in views.values()),
            "context": {"used": used, "size": info and info.context},
            "settings": {"system": self._system} | {name: self._options.get(name) for name in SETTINGS},
            "defaults": {name: defaults.get(name) for name in SETTINGS},
            "knowsDefaults": defaults.get("temperature") is not None,
        }

    def _static(self) -> Bundle:
        title = f"Chat with {self._picked.name}"
        parts = [("system", self._system, "")] if self._system else []
        for exchange in self._exchanges:
            shown = "".join(attachment.html for attachment in exchange.attachments)
            text = " ".join(
                [*(f"[{attachment.name}]" for attachment in exchange.attachments), exchange.question]
            )
            if exchange.role:
                parts.append(
                    (exchange.role, text, shown and f"<div>{shown}</div>{_plain(exchange.question)}")
                )
            if (rounds := exchange.rounds) != [Round()]:
                parts.append(("assistant", reply_text(rounds), reply_html(rounds, is_data=exchange.is_data)))
        html = "".join(
            f'<div class="wb-label" style="margin-top:8px">{role}</div>' + (shown or _plain(text))
            for role, text, shown in parts
        )
        text = "\n\n".join([title, *(f"{role}: {text}" for role, text, _ in parts)])
        head = f'<div class="wb-head"><b>{escape(title)}</b>{badge("saved")}</div>'
        return bundle(
            text, f'<div class="wb-card">{head}{html}</div>', "card", "prose", classes=self._static_class
        )


def _plain(text: str) -> str:
    return f'<div class="wb-prose" style="white-space:pre-wrap">{escape(text)}</div>'


def chat(
    model: str | Model | None = None,
    *,
    system: str | None = None,
    load: str | os.PathLike[str] | Sequence[Any] | None = None,
    **options: Unpack[ChatOptions],
) -> ChatPanel:
    """Open a chat panel in a notebook.

    Args:
        model: A `Model`, its name, or a unique prefix of that. By default, the latest that can chat.
        system: The system prompt.
        load: A conversation to continue: a file that the panel's `save` has written, or a list of messages.
        **options: Any other option of `Model.ask`. `images` and `videos` go with the first message, and the
            rest apply to every reply.

    Returns:
        The panel. Make it a cell's last expression, or pass it to `display`. Its `messages` are the
        transcript.

    Raises:
        WorkbenchError: An option is wrong, the conversation cannot be loaded, no such model is running, or
            this is not a notebook.

    Example:
        >>> panel = workbench.chat(system="Be brief.", temperature=0.7)
        >>> panel
    """
    # A mistake is refused now, not at the first message.
    media_items = prepare_chat("", options, system=system, origin="chat").request.media
    checked = dict(options) | {name: plain(value) for name, value in options.items() if name in SETTINGS}
    start = SavedConversation([]) if load is None else conversation.load(load)
    checked = {name: value for name, value in checked.items() if name not in ("images", "videos")}
    deployment = running.find(model, "media" if media_items or start.has_media else "chat")
    if media_items:
        deployment.check_takes_media()
    return ChatPanel(deployment, start, system and str(system), checked, media_items)
