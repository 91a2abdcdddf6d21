"""Derive flags from the option structs, and parse them for the magics and the command line."""

import io
import json
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from msgspec import Struct

from workbench.types.checking import as_flag, describe
from workbench.types.errors import InputError, suggest

_ESCAPED = "stop"  # a line has no other way to hold a line break
_REPEATED = ("texts", "settings", "media")


@dataclass(frozen=True)
class Flag:
    """A Flag describes one option of a command line.

    `kind` says how its value is read. "on" and "off" take none. "text" has its variables filled in, "value"
    is also parsed by `read_value`, and "texts" is a repeatable "text". "verbatim" stays as typed. The other
    kinds may name notebook variables, which `look_ups.look_up` resolves.
    """

    name: str  # of the Python argument
    purpose: str
    kind: Literal[
        "text",
        "value",
        "texts",
        "on",
        "off",
        "verbatim",
        "variable",
        "object",
        "objects",
        "list",
        "settings",
        "media",
        "source",
    ] = "text"
    choices: tuple[str, ...] = ()

    @property
    def spelling(self) -> str:
        if self.kind == "media":  # each use adds one to the list
            return as_flag(self.name.removesuffix("s"))
        return as_flag(f"no_{self.name}" if self.kind == "off" else self.name)

    @property
    def spellings(self) -> tuple[str, ...]:
        """Return the accepted spellings. A media flag also works under its Python argument's plural name."""
        return (self.spelling, as_flag(self.name)) if self.kind == "media" else (self.spelling,)

    @property
    def takes_value(self) -> bool:
        return self.kind not in ("on", "off")


def flags_of(options: type[Struct]) -> list[Flag]:
    """Make a flag for each field of an option struct, from its type and its description."""
    flags = []
    for option in describe(options).values():
        leaves = set(_leaves(option.type)) - {type(None)}
        choices = tuple(sorted(leaf for leaf in leaves if isinstance(leaf, str)))
        if leaves == {bool}:
            purpose = (
                f"Do not {option.purpose[0].lower()}{option.purpose[1:]}"
                if option.default
                else option.purpose
            )
            flags.append(Flag(option.name, purpose, "off" if option.default else "on"))
        elif option.name.endswith("_kwargs"):
            flags.append(Flag(option.name, option.purpose, "object"))
        elif list in leaves:
            escapes = ", and knows \\n and \\t" if option.name == _ESCAPED else ""
            flags.append(Flag(option.name, f"{option.purpose}; may be repeated{escapes}", "texts"))
        else:
            flags.append(
                Flag(option.name, option.purpose, "text" if str in leaves or choices else "value", choices)
            )
    return flags


def _leaves(hint: Any) -> Iterable[Any]:
    """Yield the alternatives of a type: classes, and the values of literals."""
    if get_origin(hint) in (list, dict):
        yield get_origin(hint)
    elif hasattr(hint, "__metadata__"):
        yield from _leaves(hint.__origin__)
    elif arguments := get_args(hint):
        for argument in arguments:
            yield from _leaves(argument)
    else:
        yield hint


class Words:
    """Words splits a line as a shell would, except that a backslash is an ordinary character."""

    def __init__(self, line: str) -> None:
        self._line, self._source = line, io.StringIO(line)
        self._lexer = shlex.shlex(self._source, posix=True)
        self._lexer.whitespace_split, self._lexer.commenters, self._lexer.escape = True, "", ""

    @property
    def rest(self) -> str:
        """Return the part of the line that has not been read, as typed."""
        return self._line[self._source.tell() :].strip()

    def take(self) -> str | None:
        try:
            return self._lexer.get_token()
        except ValueError:
            raise InputError(
                "A quotation mark is not closed.", "Close it, or wrap it in the other kind."
            ) from None


def parse(
    words: Words, flags: list[Flag], fill: Callable[[str], str] = str, *, ends_in_text: bool = False
) -> tuple[list[str], dict[str, Any]]:
    """Parse a line into positional arguments and options. `fill` substitutes variables in values.

    With `ends_in_text`, the flags come first and the rest is one argument, as typed.
    """
    arguments: list[str] = []
    options: dict[str, Any] = {}
    while words.rest:
        if words.rest.startswith("--"):
            if (word := words.take() or "") != "--":
                _read_flag(word, words, flags, fill, options)
                continue
        elif words.rest.startswith("#") and not ends_in_text:
            break
        if ends_in_text:
            return [words.rest], options
        arguments.append(fill(words.take() or ""))
    return arguments, options


def _read_flag(
    word: str, words: Words, flags: list[Flag], fill: Callable[[str], str], into: dict[str, Any]
) -> None:
    spelling, has_value, value = word.partition("=")
    known = {each: flag for flag in flags for each in flag.spellings}
    if (flag := known.get(spelling)) is None:
        raise InputError(
            f"There is no flag {spelling}.", suggest(spelling, known) or "This command has none."
        )
    if flag.name in into and flag.kind not in _REPEATED:
        raise InputError(f"{spelling} sets {flag.name} a second time.", "Keep one of the two.")
    if not flag.takes_value:
        if has_value:
            raise InputError(f"{spelling} takes no value.")
        into[flag.name] = flag.kind == "on"
        return
    if not has_value:
        if not words.rest or words.rest.split()[0] in known:
            raise InputError(f"{spelling} needs a value.", f"{flag.purpose}.")
        value = words.take() or ""
    if flag.name == _ESCAPED:
        value = value.replace("\\n", "\n").replace("\\t", "\t")
    if flag.kind in _REPEATED:
        into.setdefault(flag.name, []).append(fill(value) if flag.kind == "texts" else value)
    elif flag.kind not in ("text", "value"):  # here braces are not placeholders
        into[flag.name] = value
    else:
        into[flag.name] = fill(value) if flag.kind == "text" else read_value(fill(value))


def read_value(text: str) -> object:
    """Parse a boolean, a number, a list of numbers, or a JSON mapping of token ids.

    Any other text is returned as it is, for the option's own check to judge.
    """
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    with suppress(ValueError):
        return [int(part) for part in text.split(",")]
    with suppress(ValueError):
        return [float(part) for part in text.split(",")]
    with suppress(ValueError, AttributeError):
        return {int(key): value for key, value in json.loads(text).items()}
    return text


def describe_flags(flags: list[Flag]) -> str:
    usages = [
        ", ".join(flag.spellings) + (f" {'|'.join(flag.choices) or 'VALUE'}" if flag.takes_value else "")
        for flag in flags
    ]
    width = max(map(len, usages), default=0)
    return "\n".join(f"  {usage:{width}}  {flag.purpose}" for usage, flag in zip(usages, flags, strict=True))


def in_flag_terms(error: InputError, flags: list[Flag]) -> InputError:
    """Reword an error that names a Python argument, so that it names the flag that the user typed."""
    for flag in flags:
        if str(error).startswith(f"{flag.name} must"):
            return InputError(str(error).replace(flag.name, flag.spelling, 1))
    return error
