"""Fit a conversation to a chat template. Templates differ in what they reject or silently drop."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, Literal

from msgspec.structs import replace

from workbench.engines.text.tokenizer import Conversation, Tokenizer
from workbench.types.errors import InputError, innermost
from workbench.types.requests import Message, ToolCall

CallForm = Literal["object", "string", "content"]


def encode_chat(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """Encode the first spelling of `messages` that the template renders without loss."""
    objection = None
    for conversation in _spellings(messages):
        try:
            if _survives(messages, tokenizer.render_chat(conversation)):
                return tokenizer.encode_chat(conversation)
        except Exception as error:  # a template is a program, and can raise anything
            objection = objection or innermost(error)
    raise InputError(
        f"The model's chat template rejects these messages ({objection or 'it drops some of them'}).",
        "Check their roles and their order.",
        option="messages",
    )


def _spellings(messages: list[Message]) -> Iterator[Conversation]:
    arrangements = [messages]
    if any(message.role == "system" for message in messages):
        arrangements += [_one_system_message(messages), _no_system_message(messages)]
    forms: list[CallForm] = ["object"]
    if any(message.tool_calls for message in messages):
        forms += ["string", "content"]
    for form, arranged in product(forms, arrangements):
        yield [_as_dict(message, form) for message in arranged]


def _survives(messages: list[Message], rendered: str) -> bool:
    for message in messages:
        # Templates act on switches such as /no_think and remove them, so single words may be missing.
        words = [word for word in message.content.split() if word.isalnum()]
        if message.role == "system" and not _in_order(words, rendered):
            return False
        for call in message.tool_calls:
            as_python = str(_arguments(call))
            if call.name not in rendered or (as_python != call.arguments and as_python in rendered):
                return False
    return True


def _in_order(words: list[str], text: str) -> bool:
    position = 0
    for word in words:
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return True


def _one_system_message(messages: list[Message]) -> list[Message]:
    instructions = "\n\n".join(message.content for message in messages if message.role == "system")
    return [Message("system", instructions), *(message for message in messages if message.role != "system")]


def _no_system_message(messages: list[Message]) -> list[Message]:
    system, *rest = _one_system_message(messages)
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=f"{system.content}\n\n{rest[0].content}"), *rest[1:]]
    return [Message("user", system.content), *rest]


def _arguments(call: ToolCall) -> object:
    with suppress(ValueError):
        return json.loads(call.arguments)
    return call.arguments


def _as_dict(message: Message, form: CallForm) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.name is not None:
        fields["name"] = message.name
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    functions = [
        {"name": call.name, "arguments": call.arguments if form == "string" else _arguments(call)}
        for call in message.tool_calls
    ]
    if functions and form == "content":
        fields["content"] = f"{message.content}\n{json.dumps(functions, ensure_ascii=False)}".lstrip()
    elif functions:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": function}
            for call, function in zip(message.tool_calls, functions, strict=True)
        ]
    return fields
