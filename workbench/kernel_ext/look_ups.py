"""Resolve the values of flags that name the notebook's variables or hold JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from workbench.kernel_ext.flags import Flag, read_value
from workbench.kernel_ext.output import warn
from workbench.kernel_ext.variables import NAME, Variables
from workbench.types.errors import InputError, suggest

_PLURALS = {"image": "images", "video": "videos"}
_BRACED = re.compile(rf"\{{{NAME}\}}")


def look_up(flags: list[Flag], options: dict[str, Any], variables: Mapping[str, object]) -> dict[str, Any]:
    """Return the parsed `options`, with each such flag's text replaced by the object that it stands for."""
    found = dict(options)
    for flag in (flag for flag in flags if flag.name in options):
        given = options[flag.name]
        if flag.kind == "media":  # for a table, they name columns
            is_table = "over" in options
            found[flag.name] = (
                [word.strip("{}") for word in given] if is_table else _media(flag, given, variables)
            )
        elif flag.kind == "settings":
            found[flag.name] = _settings(flag, given, variables)
        elif flag.kind == "source":  # a file's path, or else a variable
            is_variable = _BRACED.fullmatch(given) or (given.isidentifier() and given in variables)
            found[flag.name] = (
                _objects(replace(flag, kind="variable"), given, variables)
                if is_variable
                else Variables(variables, warn).fill(given)
            )
        elif flag.kind in ("variable", "object", "objects", "list"):
            found[flag.name] = _objects(flag, given, variables)
    return found


def _settings(flag: Flag, texts: list[str], variables: Mapping[str, object]) -> dict[str, object]:
    """Parse the values of --vary. Each text is NAME=A,B or NAME={variable}."""
    settings: dict[str, object] = {}
    for text in texts:
        name, has_values, values = text.partition("=")
        if not has_values or (name := _PLURALS.get(name, name.replace("-", "_"))) in settings:
            raise InputError(f"{flag.spelling} takes each option once, with its values.", f"{flag.purpose}.")
        if _BRACED.fullmatch(values):
            settings[name] = _objects(replace(flag, kind="list"), values, variables)
        else:
            words = [word.strip() for word in values.split(",")]
            settings[name] = [_setting(name, word, flag, variables) for word in words]
    return settings


def _media(flag: Flag, words: list[str], variables: Mapping[str, object]) -> list[object]:
    """Resolve the values of --image or --video. A word that is not a variable is a path or a URL."""
    found: list[object] = []
    for word in words:
        if not (_BRACED.fullmatch(word) or (word.isidentifier() and word in variables)):
            found.append(Variables(variables, warn).fill(word))
            continue
        from workbench.api.inputs.media import several

        found += several(
            _objects(replace(flag, kind="variable"), word, variables), are_videos=flag.name == "videos"
        )
    return found


def _setting(name: str, word: str, flag: Flag, variables: Mapping[str, object]) -> object:
    if name == "schema" or _BRACED.fullmatch(word):
        return _objects(replace(flag, kind="variable"), word, variables)
    if name in ("system", "stop", *_PLURALS.values()):
        return Variables(variables, warn, in_prompts=name == "system").fill(word)
    return word if name == "regex" else read_value(word)


def _objects(flag: Flag, text: str, variables: Mapping[str, object]) -> object:
    """Resolve a flag's text to a variable, a list or a JSON value, as the flag's kind allows."""

    def find(word: str) -> object:
        name, *attributes = word.strip().strip("{}").split(".")
        try:
            return reduce(getattr, attributes, dict if name == "dict" else variables[name])
        except (KeyError, AttributeError):
            remedy = suggest(name, [known for known in variables if known[0] == name[:1]])
            raise InputError(f"{flag.spelling} names no variable of the notebook: {word}.", remedy) from None

    if flag.kind == "list":
        return find(text) if _BRACED.fullmatch(text) else [word.strip() for word in text.split(",")]
    if flag.kind == "objects":
        found = map(find, text.split(","))
        return [tool for item in found for tool in (item if isinstance(item, list | tuple) else [item])]
    if flag.kind == "variable" or re.fullmatch(rf"\{{?{NAME}\}}?", text):
        return find(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{flag.spelling} is neither a variable nor JSON ({error}).", "Put JSON in single quotes."
        ) from None
