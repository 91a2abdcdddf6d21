"""Describe the option structs, and validate a user's values against them."""

import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Struct

from workbench.types.errors import InputError, suggest

Options = TypeVar("Options", bound=Struct)


class Option(Struct, frozen=True):
    """An Option describes one field of an option struct, for help texts and error messages."""

    name: str
    type: Any
    default: Any
    purpose: str
    expects: str


_described: dict[type[Struct], dict[str, Option]] = {}


def describe(kind: type[Struct]) -> dict[str, Option]:
    """Return the options of a struct, by name."""
    if kind not in _described:
        defaults, options = kind(), {}
        for name, hint in get_type_hints(kind, include_extras=True).items():
            meta = get_args(hint)[-1]
            options[name] = Option(name, hint, getattr(defaults, name), meta.description, meta.title)
        _described[kind] = options
    return _described[kind]


def changed(options: Struct) -> dict[str, Any]:
    """Return the options that differ from their defaults."""
    known = describe(type(options))
    return {name: value for name in known if (value := getattr(options, name)) != known[name].default}


def check_options(kind: type[Options], given: Mapping[str, object]) -> Options:
    """Build an option struct from a user's values. Raise InputError for an unknown name or a bad value."""
    options, values = describe(kind), {}
    refuse_unknown(given, options)
    for name, value in given.items():
        try:
            values[name] = msgspec.convert(plain(value), options[name].type)
            msgspec.msgpack.encode(values[name])  # refuses half a surrogate pair
        except (msgspec.ValidationError, ValueError, OverflowError):
            raise InputError(
                f"{name} must be {options[name].expects}, not {reprlib.repr(value)}.", option=name
            ) from None
    return kind(**values)


def refuse_unknown(given: Iterable[str], known: Collection[str], where: str = "") -> None:
    """Raise InputError, with a suggestion, for the first name that is not in `known`."""
    for name in given:
        if name not in known:
            raise InputError(f"There is no option {name}{where}.", suggest(name, known), option=name)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def one_or_several(given: str | list[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else given or []


def check_key(key: object, where: str) -> str:
    """Return `key` if it can be an API key in an HTTP header. Raise InputError otherwise."""
    if not (isinstance(key, str) and key and all("!" <= character <= "~" for character in key)):
        raise InputError(
            f"{where} must be a text of ASCII characters with no spaces, since it travels in a header."
        )
    return key


def plain(value: object) -> object:
    """Convert arrays, tensors, NumPy scalars and paths to Python's own types, at any depth."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
