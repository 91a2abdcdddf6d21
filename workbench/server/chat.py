"""Every protocol's request is translated into a Chat, which is checked and submitted here."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastapi import Request as HttpRequest
from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import has_media_urls, to_messages
from workbench.api.inputs.requests import prepare_chat
from workbench.api.stream import EventStream
from workbench.server.http.tracker import tracker_of
from workbench.server.unreadable import (
    has_tool_results,
    text_part,
    with_fewer_media,
    with_media_from_user,
    with_notes,
)
from workbench.types.errors import ContextLengthError, InputError
from workbench.types.requests import ChatRequest, Request, new_request_id

# Claude Code starts its system prompt with it. It changes, so no prefix could be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


@dataclass
class Chat:
    """A Chat holds messages in OpenAI's chat format and the options of `Model.ask`, not yet checked."""

    messages: list[Any]
    options: dict[str, Any]
    is_lenient: bool = False  # about its schema
    reasoning_budget: int | None = None
    cache_salt: str | None = None
    refuses_unreadable: bool = False  # even for an agent
    left_out: list[str] = field(default_factory=list)  # a sentence for the log on each

    @property
    def takes_notes(self) -> bool:
        """Return whether notes may stand for content, because a refusal would end an agent's run."""
        return has_tool_results(self.messages) and not self.refuses_unreadable

    @property
    def can_be_continued(self) -> bool:
        match self.messages:
            case [_, *_, {"role": "assistant"} as last]:
                return not last.get("tool_calls")
        return False

    def take_prefill(self, option: str) -> None:
        """Make the final message the start of the reply. `option` is the field that asks for it."""
        if not self.can_be_continued:
            raise InputError(
                "Only a final text of the assistant, after another message, can be continued.",
                "End with such a text, or with the results of the tools that were called.",
                option=option,
            )
        [message] = to_messages(self.messages[-1:])
        if message.media:
            raise InputError("A message with an image cannot be continued.", option=option)
        if message.reasoning:
            self.left_out.append("The reasoning of a message that is continued is left out.")
        self.messages, self.options["prefill"] = self.messages[:-1], message.content

    def instruct(self, text: str) -> None:
        """Add an instruction to the end of the first system message, or as that message."""
        parts: list[Any] = [text_part(text)]
        match self.messages:
            case [{"role": "system" | "developer", "content": str(own) | list(own)}, *others]:
                parts = [*([text_part(own)] if isinstance(own, str) else own), *parts]
                self.messages = others
        self.messages = [{"role": "system", "content": parts}, *self.messages]


async def _read_chat(http: HttpRequest, deployment: Deployment, chat: Chat) -> ChatRequest:
    """Build a chat's request on a thread, since it may have a large schema to check or images to fetch.

    Those that fetch have threads of their own, so that a slow host holds up no other request.
    """
    state = http.app.state
    threads = state.fetching_threads if state.media_hosts and has_media_urls(chat.messages) else None
    build = partial(build_request, chat, deployment, state.media_hosts)
    request = await asyncio.get_running_loop().run_in_executor(threads, build)
    for line in chat.left_out:
        state.log_once(line)
    return request


async def submit_chat(
    http: HttpRequest,
    deployment: Deployment,
    chat: Chat,
    make_requests: Callable[[ChatRequest], list[Request]] = lambda request: [request],
) -> tuple[list[Request], list[EventStream]]:
    """Submit the requests that `make_requests` derives from a chat's, and return them with their streams."""
    request = await _read_chat(http, deployment, chat)
    while True:
        requests = make_requests(request)
        try:
            return requests, await tracker_of(http).submit(http, deployment, requests)
        except InputError as error:
            is_of_media = error.option in (None, "images", "videos", "messages") and request.media
            if isinstance(error, ContextLengthError) or not (is_of_media and chat.takes_notes):
                raise
            # No server says beforehand whether it takes images, and only decoding one shows that it is whole.
            if not (adapted := with_media_from_user(request)):
                adapted = with_fewer_media(request, error)
                http.app.state.log_once(
                    f"A note stands for an agent's image, which {deployment.name} refused."
                )
            request = replace(adapted, id=new_request_id())


def build_request(chat: Chat, deployment: Deployment, hosts: tuple[str, ...]) -> ChatRequest:
    info = deployment.info
    takes_media = info is None or deployment.takes_media
    messages = with_notes(
        chat.messages, chat.left_out, is_agent=chat.takes_notes, takes_media=takes_media, hosts=hosts
    )
    request = prepare_chat(_without_billing_line(messages), chat.options, origin="http", hosts=hosts).request
    assert request.is_chat
    budget = chat.reasoning_budget
    if budget is not None and info and "reasoning_budget" in info.unsupported:
        chat.left_out.append(
            f"The server of {deployment.name} cannot be given a thinking budget, so none is enforced."
        )
        budget = None
    constraint = request.constraint and replace(request.constraint, is_lenient=chat.is_lenient)
    return replace(request, constraint=constraint, reasoning_budget=budget, cache_salt=chat.cache_salt)


def _without_billing_line(messages: list[Any]) -> list[Any]:
    match messages:
        case [{"role": "system" | "developer", "content": str(text)} as first, *others] if (
            _BILLING_LINE.match(text)
        ):
            content: object = _BILLING_LINE.sub("", text)
        case [
            {
                "role": "system" | "developer",
                "content": [{"type": "text", "text": str(text)}, *parts],
            } as first,
            *others,
        ] if _BILLING_LINE.match(text):
            rest = _BILLING_LINE.sub("", text)
            content = [{"type": "text", "text": rest}, *parts] if rest else parts
        case _:
            return messages
    return [{**first, "content": content}, *others] if content else others
