"""What a reply may look like, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from workbench.engines.text.calls import Schema, fill, text_choices
from workbench.engines.text.tool_formats import ToolFormat
from workbench.types.errors import InputError
from workbench.types.requests import Constraint, Tool

# With free white space, a small model writes line breaks until its limit.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"
_ADDS_KEYS = {"anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "additionalProperties"}


class Grammar:
    def __init__(self, form: ToolFormat) -> None:
        self._form = form
        self._rules: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def answer(self, constraint: Constraint) -> str:
        [value, *_] = constraint.values
        if constraint.kind == "schema":
            body = self._json(json.loads(value))
        elif constraint.kind == "regex":
            body = self._rule(_regex(value))
        else:
            body = self._rule(" | ".join(map(_literal, constraint.values)))
        return f'"<|channel|>final<|message|>" {body}' if self._form.has_channels else body

    def calls(self, tools: Sequence[Tool], *, is_parallel: bool) -> str:
        form = self._form
        call = self._rule(" | ".join(self._call(form.call, tool) for tool in tools))
        more = f"({_literal(form.between)} {call})*" if is_parallel and form.between is not None else ""
        return f"{_literal(form.before)} {call} {more} {_literal(form.after)}"

    def text_or_calls(self, tools: Sequence[Tool], *, is_parallel: bool) -> str:
        """Free until the format's first marker, and bound from there on."""
        form = self._form
        if form.has_channels:
            return f'({self.calls(tools, is_parallel=False)} | "<|channel|>final<|message|>" {_ANY})'
        if form.is_bare:
            return rf"({self.calls(tools, is_parallel=False)} | /(?s:\s*[^{{\s].*)/)"
        marker = next(m for m in (*form.wrappers, *form.opens) if (form.before or form.call).startswith(m))
        call = self._rule(" | ".join(self._call(form.call, tool) for tool in tools))
        if form.before:
            first = f"{_literal(form.before.removeprefix(marker))} {call}"
        else:
            first = self._rule(" | ".join(self._call(form.call.removeprefix(marker), tool) for tool in tools))
        more = f"({_literal(form.between)} {call})*" if is_parallel and form.between is not None else ""
        return f"({_ANY} | {self._up_to(marker)} {first} {more} {_literal(form.after)})"

    def thought(self, opener: str, closer: str) -> str:
        return f"{_literal(opener)} {self._up_to(closer)} /\\n{{1,2}}/?"

    def _rule(self, body: str, attribute: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attribute}: {body}")
        return name

    def _up_to(self, marker: str) -> str:
        return self._rule(f"{_ANY} {_literal(marker)}", "[lazy]")

    def _json(self, schema: Schema) -> str:
        narrowed = schema if '"allOf"' in json.dumps(schema) else _without_other_keys(schema)
        return self._rule(f"%json {json.dumps(narrowed | {'x-guidance': _SPACING})}")

    def _call(self, template: str, tool: Tool) -> str:
        before, _, after = template.rpartition("ARGUMENTS")
        schema = {"type": "object", **json.loads(tool.parameters)}
        arguments = self._pairs(tool.name, schema) if self._form.pair else self._json(schema)
        return f"{_literal(fill(before, NAME=tool.name))} {arguments} {_literal(after)}"

    def _pairs(self, name: str, schema: Schema) -> str:
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        is_plain = isinstance(properties, dict) and isinstance(required, list)
        if (
            not is_plain
            or schema.keys() & {*_ADDS_KEYS - {"additionalProperties"}, "allOf"}
            or any(key not in properties for key in map(str, required))
        ):
            raise InputError(
                f"The parameters of {name} cannot be enforced in this model's format.",
                "List them all under `properties`.",
                option="tools",
            )
        shared: Schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        return " ".join(
            f"({self._pair(key, value, shared)}){'' if key in required else '?'}"
            for key, value in properties.items()
        )

    def _pair(self, key: str, schema: Any, shared: Schema) -> str:
        before, _, after = str(self._form.pair).partition("VALUE")
        choices = text_choices(schema)
        opening = _literal(fill(before, KEY=key, IS_TEXT=json.dumps(choices is not None)))
        if choices == []:
            return f"{opening} {self._up_to(after.strip())} {_literal(after[len(after.rstrip()) :])}"
        if choices:
            return f"{opening} ({' | '.join(map(_literal, choices))}) {_literal(after)}"
        return (
            f"{opening} {self._json((schema if isinstance(schema, dict) else {}) | shared)} {_literal(after)}"
        )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    """Between slashes, on one line."""
    plain = {
        "/": r"\/",
        "\n": r"\n",
        "\r": r"\r",
        "\\": "(",
        "\\\n": r"\n",
    }  # a last lone backslash stays an error
    return "/" + re.sub(r"\\.|[/\n\r\\]", lambda m: plain.get(m[0], m[0]), pattern, flags=re.DOTALL) + "/"


def _without_other_keys(schema: Any) -> Any:
    """An object may have keys that its schema does not list, but nobody who lists some wants others."""
    if not isinstance(schema, dict):
        return schema
    narrowed = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            narrowed[key] = {name: _without_other_keys(value) for name, value in schema[key].items()}
    if "items" in schema:
        narrowed["items"] = _without_other_keys(schema["items"])
    if isinstance(listed := schema.get("properties"), dict):
        required = schema.get("required", [])
        if (
            not schema.keys() & _ADDS_KEYS
            and isinstance(required, list)
            and set(map(str, required)) <= listed.keys()
        ):
            narrowed["additionalProperties"] = False
    elif isinstance(schema.get("anyOf"), list) and "required" not in schema:
        narrowed["anyOf"] = list(map(_without_other_keys, schema["anyOf"]))
    return narrowed
