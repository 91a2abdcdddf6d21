"""Prompts as people and clients give them, checked and in one shape."""

import json
from collections.abc import Mapping
from typing import Any

from workbench.api.reply import Reply
from workbench.types.errors import InputError, suggest
from workbench.types.options import plain
from workbench.types.requests import Message, ToolCall

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def to_messages(prompt: object, system: object = None) -> list[Message]:
    if isinstance(prompt, str | Reply):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise _wrong("The prompt must be a text, or a list of at least one message.")
    prompt = [part for item in prompt for part in (item.messages if isinstance(item, Reply) else [item])]
    messages = [_message(item, f"messages[{index}]") for index, item in enumerate(prompt)]
    return messages if system is None else [Message("system", to_text(system, "system")), *messages]


def to_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, str | Reply):
        return to_text(prompt, "prompt")
    ids = plain(prompt)
    if not isinstance(ids, list) or not all(type(item) is int and abs(item) < 2**63 for item in ids):
        raise InputError("The prompt must be a text or a list of token ids.", option="prompt")
    return ids


def _wrong(cause: str, remedy: str = "") -> InputError:
    return InputError(cause, remedy, option="messages")


def _message(item: Any, where: str) -> Message:
    fields = item.model_dump() if hasattr(item, "model_dump") else item  # as the openai client returns them
    if not isinstance(fields, Mapping) or "role" not in fields:
        raise _wrong(f"{where} is not a message.", 'One looks like {"role": "user", "content": "Hi"}.')
    role = to_text(fields["role"], f"{where}.role")
    if role not in _ROLES:
        raise _wrong(f"{where} has the unknown role {role!r}.", suggest(role, _ROLES))
    if "content" not in fields and role != "assistant":
        raise _wrong(f"{where} has no content.")
    calls = fields.get("tool_calls") or []
    if not isinstance(calls, list):
        raise _wrong(f"{where}.tool_calls must be a list.")
    name, call_id = fields.get("name"), fields.get("tool_call_id")
    return Message(
        _ROLES[role],
        _content(fields.get("content"), f"{where}.content"),
        None if name is None else to_text(name, f"{where}.name"),
        tuple(_tool_call(call, f"{where}.tool_calls") for call in calls),
        None if call_id is None else to_text(call_id, f"{where}.tool_call_id"),
        to_text(fields.get("reasoning_content") or fields.get("reasoning") or "", f"{where}.reasoning"),
    )


def _content(content: object, where: str) -> str:
    if not isinstance(content, list | tuple):
        return "" if content is None else to_text(content, where)
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text":
            raise _wrong(f"{where} has a part of type {kind!r}.", "Only parts of type 'text' are supported.")
        texts.append(to_text(part.get("text"), where))
    return "\n".join(texts)


def _tool_call(call: object, where: str) -> ToolCall:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise _wrong(f"Each of {where} needs a function.")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return ToolCall(
        to_text(call.get("id") or "", where), to_text(function.get("name"), where), to_text(arguments, where)
    )


def to_text(value: object, where: str) -> str:
    if not isinstance(value, str | Reply):
        raise InputError(f"{where} must be a text, not {type(value).__name__}.", option=where)
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} has half a surrogate pair at position {error.start}.", option=where
        ) from None
    return text
