"""`workbench.chat` opens the chat panel."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, ClassVar, Unpack

from msgspec.structs import asdict

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.inputs import conversation
from workbench.api.inputs.arguments import ChatOptions
from workbench.api.inputs.conversation import SETTINGS, SavedConversation, without_notes
from workbench.api.inputs.requests import PreparedRequest, prepare_chat
from workbench.api.model import Model
from workbench.api.stream import EventStream
from workbench.api.tasks.answer_start import only_tokenizing
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.render.page import Bundle
from workbench.types.checking import plain
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Accepted
from workbench.types.media import Media
from workbench.widgets import assets
from workbench.widgets.attachments import Attachment, PendingAttachments
from workbench.widgets.chat_file import MediaDownloads
from workbench.widgets.chat_history import ChatHistory, Edit, Version
from workbench.widgets.chat_static import transcript_bundle
from workbench.widgets.exchange import Exchange
from workbench.widgets.model_panel import ModelPanel
from workbench.widgets.updates import PanelState
from workbench.widgets.uploads import Upload

_MAX_FILE_BYTES = 2_000_000_000  # a browser cannot hold a larger conversation


class ChatPanel(ModelPanel):
    """A ChatPanel is a live conversation with a model. `workbench.chat` returns one.

    Read the transcript from `messages`, or write it to a file with `save`.
    """

    _esm = assets.script("chat.js")
    _css = assets.styles("chat.css", "attachments.css")
    _is_for_generators = True
    # The latest chat that has lost its last view, as when its cell is run again. An empty chat offers it.
    _left_behind: ClassVar["ChatPanel | None"] = None

    def __init__(
        self, deployment: Deployment, first: Version, options: dict[str, Any], media_items: list[Media]
    ) -> None:
        self._history = ChatHistory(first)
        self._options = options  # those that Settings has no control for
        self._strength = 1.0  # of the steering, if there is one
        self._attachments = PendingAttachments(media_items)
        self._upload = Upload(_MAX_FILE_BYTES, "Use: %llm chat --load FILE")
        self._downloads = MediaDownloads()
        self._counting: tuple[object, EventStream | None] = (None, None)
        super().__init__(deployment)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Return the transcript, as the list of messages that `Model.ask` and OpenAI clients take."""
        return without_notes(self._conversation(self._history.current).messages)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the conversation and its settings as JSON, for `workbench.chat(load=path)`.

        Args:
            path: Where to write it. An existing file is replaced only if it holds an earlier state of this
                conversation: one that the panel has loaded or saved, or that it continues.

        Raises:
            WorkbenchError: The file cannot be written, or holds something else.
        """
        version = self._history.current
        (saved := self._conversation(version)).save(path, version.stored_states)
        version.stored_states.append(saved.messages)

    def close(self) -> None:
        """Cancel any running reply, and remove the live panel. Its static copy stays."""
        self._history.stop()
        if ChatPanel._left_behind is self:
            ChatPanel._left_behind = None
        super().close()

    def _conversation(self, version: Version) -> SavedConversation:
        messages = [message for exchange in list(version.exchanges) for message in exchange.saved_messages]
        return SavedConversation(
            [*version.system_messages, *messages], dict(version.settings.sampling), self._picked.name
        )

    def _on_view_closed(self) -> None:
        if not self._closed and self._history.current.exchanges:
            ChatPanel._left_behind = self

    def _answer(self, command: dict[str, Any]) -> object:
        if command.get("do") == "fetch":
            exchanges = self._history.current.exchanges
            return self._downloads.piece(exchanges, command["exchange"], command["offset"])
        return super()._answer(command)

    def _handle(self, command: dict[str, Any]) -> None:
        history, version = self._history, self._history.current
        match command:
            case {"do": "send", "text": str(text)}:
                history.append(self._ask(text, self._attachments.items, version.exchanges))
                self._attachments.items = []
            case {"do": "resend", "exchange": exchange_id, "text": str(text)}:
                self._resend(exchange_id, text, command.get("without") or [])
            case {"do": "stop"}:
                history.stop()
            case {"do": "discard"}:
                history.discard_edit()
            case {"do": "clear"} if version.exchanges:
                history.add(Version([], version.settings, made_by="clear"))
            case {"do": "undo" | "redo" as action}:
                history.move(-1 if action == "undo" else 1)
            case {"do": "restore"} if earlier := self._restorable():
                exchanges, settings = list(earlier.exchanges), deepcopy(earlier.settings)
                history.add(Version(exchanges, settings, earlier.stored_states, made_by="restore"))
            case {"do": "steer", "strength": int(strength) | float(strength)}:
                self._strength = strength
            case {"do": "set", "name": name, "value": value}:
                version.settings.set(name, value)
            case _:
                self._handle_files(command)

    def _handle_files(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "attach"}:
                self._deployment.check_takes_media()
                num_sent = sum(len(exchange.attachments) for exchange in self._history.current.exchanges)
                self._attachments.receive(command, num_sent)
            case {"do": "detach", "attachment": attachment_id}:
                self._attachments.remove(attachment_id)
            case {"do": "load", "name": str(name)}:
                if (file := self._upload.receive(command)) is not None:
                    self._history.add(Version.of(conversation.parse(file, name)))
            case _:
                super()._handle(command)

    def _restorable(self) -> Version | None:
        """Return the conversation that was left behind, if no page shows it and this chat is empty."""
        other = ChatPanel._left_behind
        if other is None or other._pages or self._history.current.exchanges:
            return None
        return other._history.current

    def _resend(self, exchange_id: str, question: str, without: list[str]) -> None:
        exchanges = self._history.current.exchanges
        ids = [exchange.id for exchange in exchanges]
        if exchange_id not in ids:
            raise InputError("That message is no longer in the conversation.")
        at = ids.index(exchange_id)
        kept = [attachment for attachment in exchanges[at].attachments if attachment.id not in without]
        self._history.propose(Edit(at, self._ask(question, kept, exchanges[:at])))

    def _ask(self, question: str, attachments: list[Attachment], earlier: list[Exchange]) -> Exchange:
        """Send a message after the exchanges `earlier`, and return its exchange.

        A message that no model could take raises an InputError. One model's refusal is in the exchange.
        """
        self._history.current.settings.check()
        deployment = self._deployment
        exchange = Exchange(question, deployment.name, attachments=attachments)
        prepared = self._prepare(earlier, *exchange.saved_messages)
        try:
            tool_loop = ToolLoop(deployment, prepared)
            tool_loop.run_in_background()
            exchange.is_data, exchange.prefill = prepared.parse is not None, prepared.prefill
            exchange.stream = tool_loop.events
        except WorkbenchError as error:
            exchange.refusal = str(error)
        return exchange

    def _prepare(self, exchanges: list[Exchange], *more: dict[str, Any]) -> PreparedRequest:
        version = self._history.current
        earlier = [message for exchange in exchanges for message in exchange.prompt_messages]
        messages = [*version.system_messages, *earlier, *more]
        options = self._options | version.settings.sampling
        if steering := options.get("steer"):
            options["steer"] = self._strength * steering
        return prepare_chat(messages, options, origin="chat")

    def _count_loaded(self, version: Version) -> int | None:
        """Return the tokens of a conversation that has had no reply since it was loaded, once they are known.

        It is not sent to another server, and wakes no idle model, just to be counted.
        """
        deployment = self._deployment
        key = (deployment, version.settings.system, [exchange.id for exchange in version.exchanges])
        if key != self._counting[0]:
            if deployment.plan.remote or deployment.state != "ready":
                return None
            self._counting = (key, None)
            with suppress(WorkbenchError):
                request = only_tokenizing(self._prepare(version.exchanges).request)
                self._counting = (key, deployment.submit(request))
        events = stream.read(0, timeout=0) if (stream := self._counting[1]) else []
        return events[0].prompt_tokens if events and isinstance(events[0], Accepted) else None

    def _build(self) -> PanelState:
        state, version, info = self._history.view(), self._history.current, self._deployment.info
        counts = [state[f"exchange:{exchange_id}"]["tokens"] for exchange_id in state["exchanges"]]
        used = next(filter(None, reversed(counts)), None)
        if used is None and any(exchange.loaded for exchange in version.exchanges):
            used = self._count_loaded(version)
        defaults = asdict(info.defaults) if info else {}
        head = SavedConversation([], version.settings.sampling, self._picked.name).head
        earlier = self._restorable()
        return {
            **state,
            **version.settings.view(),
            "problem": version.settings.problem,
            "savedHead": json.dumps(head, ensure_ascii=False),
            "savedSystem": [json.dumps(message, ensure_ascii=False) for message in version.system_messages],
            "restorable": len(earlier.exchanges) if earlier else 0,
            "tray": [attachment.view for attachment in self._attachments.items],
            "steering": {"label": repr(steering), "strength": self._strength}
            if (steering := self._options.get("steer"))
            else None,
            "takesMedia": self._deployment.takes_media,
            "context": {"used": used if counts else 0, "size": info and info.context},
            "defaults": {name: defaults.get(name) for name in SETTINGS},
            "knowsDefaults": defaults.get("temperature") is not None,
        }

    def _static(self) -> Bundle:
        return transcript_bundle(f"Chat with {self._picked.name}", self._history.current)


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
    start = SavedConversation([]) if load is None else conversation.load(load)
    deployment = running.find(model, "media" if media_items or start.has_media else "chat")
    if media_items:
        deployment.check_takes_media()
    first = Version.of(start)
    if system is not None:
        first.settings.system = str(system)
    others = {name: value for name, value in options.items() if name not in ("images", "videos")}
    for name in others.keys() & SETTINGS:
        first.settings.set(name, plain(others.pop(name)))
    return ChatPanel(deployment, first, others, media_items)
