"""Write and parse the text of tool calls, in any format."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from workbench.engines.text.arguments import dump, load, typed
from workbench.engines.text.tool_formats import ToolFormat
from workbench.types.requests import Tool, ToolCall, new_call_id


def fill(template: str, **values: str) -> str:
    """Substitute all placeholders in one pass, since a value may itself contain a placeholder's name."""
    return re.sub("|".join(values), lambda match: values[match[0]], template)


def write_calls(form: ToolFormat, calls: Iterable[ToolCall]) -> str:
    def arguments(text: str) -> str:
        if not form.pair or not isinstance(given := load(text), dict):
            return text
        return "".join(
            fill(
                form.pair,
                KEY=key,
                IS_TEXT=json.dumps(is_text := isinstance(value, str)),
                VALUE=value if is_text else dump(value),
            )
            for key, value in given.items()
        )

    written = (fill(form.call, NAME=call.name, ARGUMENTS=arguments(call.arguments)) for call in calls)
    return form.before + ("\n" if form.between is None else form.between).join(written) + form.after


def read_calls(form: ToolFormat, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """Parse the text between a format's markers. Return [] unless all of it is calls of these tools."""
    body = body.strip()
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if form.head is None or body.startswith(("[", "{")):
            return [make_call(tools[item["name"]], _arguments_in(item)) for item in _objects(body)]
        if match := re.fullmatch(form.head, body, re.DOTALL):
            tool, rest = tools[match["name"]], (match["rest"] or "").strip()
            return [make_call(tool, _read_pairs(form.pair, rest, tool) if form.pair else rest or None)]
    return []


def make_call(tool: Tool, arguments: object) -> ToolCall:
    """Build a call. Raise ValueError if the arguments are not an object, or are missing but required."""
    if arguments is None and not json.loads(tool.parameters).get("required"):
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    (text := dump(arguments)).encode()  # refuses half a surrogate pair
    return ToolCall(new_call_id(), tool.name, text)


def is_within_value(form: ToolFormat, body: str) -> bool:
    """Return whether a marker after `body` may be part of an argument, such as a file's text."""
    if form.pair:
        closing = form.pair.partition("VALUE")[2].strip()
        return body.count(form.pair.partition("KEY")[0]) > body.count(closing)
    return re.sub(r"\\.", "", body).count('"') % 2 == 1


def _objects(body: str) -> list[Any]:
    """Parse a JSON list, or several JSON objects in a row."""
    found, position, decoder = [], 0, json.JSONDecoder(strict=False)  # models put real line breaks in strings
    while position < len(body):
        item, position = decoder.raw_decode(body, position)
        found += item if isinstance(item, list) else [item]
        position = len(body) - len(body[position:].lstrip(";, \n"))
    return found


def _arguments_in(item: dict[str, Any]) -> object:
    if item.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("stray keys")  # they may be arguments in the wrong place
    return item.get("arguments", item.get("parameters"))


@cache
def _pair_pattern(pair: str) -> re.Pattern[str]:
    opening = re.escape(pair.partition("KEY")[0])
    before, after = (re.escape(part.strip()).replace("\\\n", r"\s*") for part in pair.split("VALUE"))
    edge = r"\n?" if "\nVALUE" in pair else ""  # only that one line break is the format's
    start = fill(before, KEY=r'(?P<key>[^<>"\n]+)', IS_TEXT="(?P<is_text>true|false)")
    return re.compile(rf"{start}{edge}(?P<value>.*?){edge}{after}\s*(?={opening}|\Z)", re.DOTALL)


def _read_pairs(pair: str, text: str, tool: Tool) -> dict[str, object] | None:
    root, arguments, position = json.loads(tool.parameters), {}, 0
    while position < len(text):
        if not (match := _pair_pattern(pair).match(text, position)):
            raise ValueError("no pair")
        key, value, is_text = match["key"], match["value"], match.groupdict().get("is_text") == "true"
        arguments[key] = value if is_text else typed(value, root.get("properties", {}).get(key), root)
        position = match.end()
    return arguments or None


def end_of_json(body: str) -> int | None:
    """Return the index at which a call's JSON ends, for a model that goes on without closing the call."""
    with suppress(ValueError, RecursionError):
        if start := re.search(r"\[?\s*\{", body):
            return json.JSONDecoder(strict=False).raw_decode(
                body, len(body) - len(body[start.start() :].lstrip())
            )[1]
    return None
