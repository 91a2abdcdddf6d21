"""Fill {name} and {name.attribute} from the notebook. Nothing is evaluated."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce

from workbench.kernel_ext.flags import Flag, read_value
from workbench.kernel_ext.output import warn
from workbench.types.errors import InputError, suggest

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def fill(text: str, variables: Mapping[str, object], warn: Callable[[str], None]) -> str:
    unknown: dict[str, None] = {}

    def substitute(match: re.Match[str]) -> str:
        if literal := match[1]:
            return literal
        if (found := text_of(variables, match[2])) is None:
            unknown[match[0]] = None
        return match[0] if found is None else found

    filled = _PLACEHOLDER.sub(substitute, text)
    if unknown:
        first = next(iter(unknown))
        warn(f"Unknown, so left as typed: {', '.join(unknown)}. Write {{{first}}} if that is meant.")
    return filled


def text_of(variables: Mapping[str, object], dotted: str) -> str | None:
    name, *attributes = dotted.split(".")
    try:
        value = reduce(getattr, attributes, variables[name])
    except (KeyError, AttributeError):
        return None
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        raise InputError(f"{{{dotted}}} is a picture, which has no text.", f"Show it with: --image {dotted}")
    return _whole_text(value)


def escape(text: str) -> str:
    """What `fill` turns into `text`."""
    return re.sub(rf"\{{{_NAME}\}}", r"{\g<0>}", text)


def look_up_settings(flag: Flag, texts: list[str], variables: Mapping[str, object]) -> dict[str, object]:
    """Each text is NAME=A,B or NAME={variable}."""
    settings: dict[str, object] = {}
    for text in texts:
        name, has_values, values = text.partition("=")
        if not has_values or (name := name.replace("-", "_")) in settings:
            raise InputError(f"{flag.spelling} takes each option once, with its values.", f"{flag.purpose}.")
        if re.fullmatch(rf"\{{{_NAME}\}}", values):
            settings[name] = look_up(replace(flag, kind="list"), values, variables)
        else:
            words = [word.strip() for word in values.split(",")]
            settings[name] = [_setting(name, word, flag, variables) for word in words]
    return settings


def look_up_media(flag: Flag, words: list[str], variables: Mapping[str, object]) -> list[object]:
    """A word that is no variable is a path or a URL."""
    found: list[object] = []
    for word in words:
        if not (re.fullmatch(rf"\{{{_NAME}\}}", word) or (word.isidentifier() and word in variables)):
            found.append(fill(word, variables, warn))
            continue
        from workbench.api.media import several

        found += several(
            look_up(replace(flag, kind="variable"), word, variables), are_videos=flag.name == "videos"
        )
    return found


def _setting(name: str, word: str, flag: Flag, variables: Mapping[str, object]) -> object:
    if name == "schema" or re.fullmatch(rf"\{{{_NAME}\}}", word):
        return look_up(replace(flag, kind="variable"), word, variables)
    if name in ("system", "stop"):
        return fill(word, variables, warn)
    return word if name == "regex" else read_value(word)


def look_up(flag: Flag, text: str, variables: Mapping[str, object]) -> object:
    """The value of a flag that names objects of the notebook."""

    def find(word: str) -> object:
        name, *attributes = word.strip().strip("{}").split(".")
        try:
            return reduce(getattr, attributes, dict if name == "dict" else variables[name])
        except (KeyError, AttributeError):
            remedy = suggest(name, [known for known in variables if known[0] == name[:1]])
            raise InputError(f"{flag.spelling} names no variable of the notebook: {word}.", remedy) from None

    if flag.kind == "list":
        return (
            find(text)
            if re.fullmatch(rf"\{{{_NAME}\}}", text)
            else [word.strip() for word in text.split(",")]
        )
    if flag.kind == "objects":
        found = map(find, text.split(","))
        return [tool for item in found for tool in (item if isinstance(item, list | tuple) else [item])]
    if flag.kind == "variable" or re.fullmatch(rf"\{{?{_NAME}\}}?", text):
        return find(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{flag.spelling} is neither a variable nor JSON ({error}).", "Put JSON in single quotes."
        ) from None


def _whole_text(value: object) -> str:
    """`str` would cut a long table or array short."""
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return str(value.to_csv(index=not isinstance(value.index, pandas.RangeIndex))).removesuffix("\n")
    if (numpy and isinstance(value, numpy.ndarray)) or (pandas and isinstance(value, pandas.Index)):
        return str(value.tolist())
    return str(value)
