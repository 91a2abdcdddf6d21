"""Check prompts in the forms that users and clients give, and normalize them.

Throughout, `where` names the value in error messages.
"""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from workbench.api.inputs import media
from workbench.api.inputs.fetching import Hosts, is_url
from workbench.api.reply import Reply
from workbench.types.checking import plain
from workbench.types.errors import InputError, suggest
from workbench.types.media import Media, MediaKind
from workbench.types.requests import Message, ToolCall

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MEDIA: dict[str, MediaKind] = {
    "image_url": "image",
    "image": "image",
    "video_url": "video",
    "video": "video",
}


def to_messages(prompt: object, system: object = None, hosts: Hosts = ()) -> list[Message]:
    """Convert a text, or a list of messages and Replies. Media is fetched only from `hosts`."""
    if isinstance(prompt, str | Reply):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise _wrong("The prompt must be a text, or a list of at least one message.")
    prompt = [part for item in prompt for part in (item.messages if isinstance(item, Reply) else [item])]
    contents = (item.get("content") for item in prompt if isinstance(item, Mapping))
    parts = [
        part for own in contents if isinstance(own, list | tuple) for part in own if _kind(part) in _MEDIA
    ]
    media.check_count(len(parts))
    media.check_unencoded([_given_in(part, _kind(part)) for part in parts if _MEDIA[_kind(part)] == "image"])
    messages = [_message(item, f"messages[{index}]", hosts) for index, item in enumerate(prompt)]
    return messages if system is None else [Message("system", to_text(system, "system")), *messages]


def has_media_urls(messages: object) -> bool:
    """Return whether messages that have not been checked yet name an image or a video to fetch."""
    items = messages if isinstance(messages, list) else []
    contents = (item.get("content") for item in items if isinstance(item, Mapping))
    parts = (part for own in contents if isinstance(own, list) for part in own if _kind(part) in _MEDIA)
    return any(isinstance(given := _given_in(part, _kind(part)), str) and is_url(given) for part in parts)


def is_media_part(part: object) -> bool:
    return _kind(part) in _MEDIA


def load_media_part(part: Mapping[str, Any], where: str, hosts: Hosts) -> dict[str, Any]:
    """Return a message's image or video part with its media loaded and checked."""
    return {"type": _kind(part), _kind(part): _media(part, _kind(part), where, hosts)}


def with_media(messages: list[Message], images: object, videos: object) -> list[Message]:
    """Put images and videos before the text of the last user message, as models are trained."""
    if not (added := (*media.to_media_list(images, "image"), *media.to_media_list(videos, "video"))):
        return messages
    media.check_count(len(added) + sum(len(message.media) for message in messages))
    at = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if at is None:
        raise _wrong("An image or a video needs a message of the user to go with.")
    own = messages[at]
    joined = replace(
        own, content="".join(item.mark for item in added) + own.content, media=(*added, *own.media)
    )
    return [*messages[:at], joined, *messages[at + 1 :]]


def to_prompt(prompt: object) -> str | list[int]:
    """Check a completion's prompt, which is a text or a list of token ids."""
    if isinstance(prompt, str | Reply):
        return to_text(prompt, "prompt")
    ids = plain(prompt)
    if not isinstance(ids, list) or not all(type(item) is int and abs(item) < 2**63 for item in ids):
        raise InputError("The prompt must be a text or a list of token ids.", option="prompt")
    return ids


def _wrong(cause: str, remedy: str = "") -> InputError:
    return InputError(cause, remedy, option="messages")


def _message(item: Any, where: str, hosts: Hosts) -> Message:
    fields = item.model_dump() if hasattr(item, "model_dump") else item  # as the openai client returns them
    if not isinstance(fields, Mapping) or "role" not in fields:
        raise _wrong(f"{where} is not a message.", 'One looks like {"role": "user", "content": "Hi"}.')
    role = to_text(fields["role"], f"{where}.role")
    if role not in _ROLES:
        raise _wrong(f"{where} has the unknown role {role!r}.", suggest(role, _ROLES))
    if "content" not in fields and role != "assistant":
        raise _wrong(f"{where} has no content.")
    if fields.get("images"):  # Ollama's own spelling
        raise _wrong(
            f"{where}.images is not supported.", "Put each into the content, as a part of type image_url."
        )
    calls = fields.get("tool_calls") or []
    if not isinstance(calls, list):
        raise _wrong(f"{where}.tool_calls must be a list.")
    name, call_id = fields.get("name"), fields.get("tool_call_id")
    content, media_items = _content(fields.get("content"), f"{where}.content", hosts)
    return Message(
        _ROLES[role],
        content,
        None if name is None else to_text(name, f"{where}.name"),
        tuple(_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        None if call_id is None else to_text(call_id, f"{where}.tool_call_id"),
        to_text(fields.get("reasoning_content") or fields.get("reasoning") or "", f"{where}.reasoning"),
        media_items,
    )


def _content(content: object, where: str, hosts: Hosts) -> tuple[str, tuple[Media, ...]]:
    """Return a message's text, with a placeholder for each image or video, and those media."""
    if not isinstance(content, list | tuple):
        return "" if content is None else to_text(content, where), ()
    pieces, media_items, follows_text = [], [], False
    for index, part in enumerate(content):
        if (kind := _kind(part)) in _MEDIA:
            media_items.append(_media(part, kind, f"{where}[{index}]", hosts))
            pieces.append(media_items[-1].mark)
        elif kind == "text":
            if follows_text:
                pieces.append("\n")
            pieces.append(to_text(part.get("text"), where))
        else:
            raise _wrong(
                f"{where} has a part of type {kind!r}.", "These are taken: text, image_url, video_url."
            )
        follows_text = kind == "text"
    return "".join(pieces), tuple(media_items)


def _kind(part: object) -> str:
    return str(part.get("type")) if isinstance(part, Mapping) else type(part).__name__


def _media(part: Mapping[str, Any], key: str, where: str, hosts: Hosts) -> Media:
    """Load an image or video part of a message.

    Messages may come from anyone, so no text in them may name a file. Objects can only be the notebook's own.
    """
    if isinstance(given := _given_in(part, key), str):
        return media.from_url(given, _MEDIA[key], where, hosts)
    frames = given if isinstance(given, list | tuple) else [given]
    if any(frame is None or isinstance(frame, str | Mapping | list | int | float) for frame in frames):
        raise _wrong(
            f"{where} has no URL.",
            'One looks like {"type": "image_url", "image_url": {"url": "data:…"}}.',
        )
    return media.to_media(given, _MEDIA[key], where)


def _given_in(part: Mapping[str, Any], key: str) -> Any:
    given = part.get(key, part.get("url"))
    return given.get("url") if isinstance(given, Mapping) else given


def _tool_call(call: object, where: str) -> ToolCall:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise _wrong(f"{where} needs a function.")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return ToolCall(
        to_text(call.get("id") or "", f"{where}.id"),
        to_text(function.get("name"), f"{where}.function.name"),
        to_text(arguments, f"{where}.function.arguments"),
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


def to_texts(given: object, where: str) -> list[str]:
    items = (
        [given] if isinstance(given, str) else plain(given.to_list() if hasattr(given, "to_list") else given)
    )
    if not isinstance(items, list):
        raise InputError(
            f"{where} must be a text or a list of texts, not {reprlib.repr(given)}.", option=where
        )
    if not all(isinstance(item, str) for item in items):
        _refuse_missing(given, items, where)
    return [to_text(item, f"{where}[{index}]") for index, item in enumerate(items)]


def _refuse_missing(given: object, items: list[object], where: str) -> None:
    """Raise InputError for a gap among texts, and name it by a Series' own index."""
    import pandas as pd

    from workbench.api.inputs.values import is_missing

    if gaps := [at for at, item in enumerate(items) if is_missing(item)]:
        label = given.index[gaps[:1]].tolist()[0] if isinstance(given, pd.Series) else gaps[0]
        others = f", and {len(gaps) - 1:,} more" if gaps[1:] else ""
        raise InputError(
            f"{where} has a missing value at the index {label!r}{others}.",
            'Leave such rows out, as by .dropna(), or fill them, as by .fillna("").',
            option=where,
        )
