"""Fill {name}, {name.attribute} and {name[0]} from the notebook. No code is evaluated."""

import re
import sys
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from workbench.api.inputs.code import Code
from workbench.types.errors import InputError

_WORD = r"[^\W\d]\w*"
NAME = rf"{_WORD}(?:\.{_WORD})*"
_KEY = r"""'[^'{}\n]*'|"[^"{}\n]*"|[\w :-]+"""
_STEP = re.compile(rf"\.({_WORD})|\[({_KEY})\]")
_PATH = re.compile(rf"({_WORD})((?:{_STEP.pattern})*)")
_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")
# What an f-string would take beyond a path: a call, a list of keys, a conversion or a format.
_EXPRESSION = re.compile(
    rf"{_PATH.pattern}(?:[(\[].*|![rsa]|=|:[<>^+,_]?\d*[,_]?(?:\.\d+)?[dfegs%]|:[,_]|:[<>^]\d+)"
)
_AMOUNT = re.compile(r"-?[\d.,]+")
_SHORTEST_TYPO = 4


class Variables:
    """Variables fills one magic's placeholders, and remembers which variables it has used.

    Only a prompt can hold code, whose braces stay as they are typed.
    """

    def __init__(
        self, scope: Mapping[str, object], warn: Callable[[str], None], *, in_prompts: bool = False
    ) -> None:
        self.filled: dict[str, None] = {}
        self._scope, self._warn, self._in_prompts = scope, warn, in_prompts

    def fill(self, text: str) -> str:
        """Substitute the variables in `text`. `{{name}}` gives `{name}`."""
        code = Code(text if self._in_prompts else "")
        unknown, in_code = dict[str, None](), dict[str, None]()

        def substitute(match: re.Match[str]) -> str:
            inner = match[1] or match[2]
            if code.owns(match):
                if match[2] and self.has(inner):
                    in_code[match[0]] = None
                return match[0]
            if match[1]:
                return match[0][1:-1] if _is_placeholder(inner) else match[0]
            found = self.text_of(inner, after=text[match.start() - 1 : match.start()])
            if found is None and _PATH.fullmatch(inner):
                (in_code if self.has(inner) else unknown)[match[0]] = None
            return match[0] if found is None else found

        filled = _BRACES.sub(substitute, text)
        if unknown:
            first = next(iter(unknown))
            self._warn(
                f"Unknown, so left as typed: {', '.join(unknown)}. Write {{{first}}} if that is meant."
            )
        if in_code:
            self._warn(
                f"Code, so left as typed: {', '.join(in_code)}. One that is alone on its line is filled."
            )
        return filled

    def has(self, inner: str) -> bool:
        """Return whether the text between two braces starts with the name of a variable."""
        path = _PATH.fullmatch(inner)
        return path is not None and path[1] in self._scope

    def text_of(self, inner: str, after: str = "") -> str | None:
        """Return the text for a placeholder that follows the character `after`, or None if it stays.

        Raise InputError if it plainly means a variable, and cannot be filled.
        """
        if (path := _PATH.fullmatch(inner)) is None:
            self._refuse_expression(inner)
            return None
        if path[1] not in self._scope:
            self._refuse_typo(path[1], inner)
            return None
        value = self._value_of(path)
        # After a dollar sign, it is a price, or else a variable of the shell or of JavaScript.
        if after == "$" and self._in_prompts and not _AMOUNT.fullmatch(str(value)):
            return None
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            raise InputError(f"{{{inner}}} is an image, which has no text.", f"Show it with: --image {inner}")
        self.filled[inner] = None
        if isinstance(value, str | int):
            return str(value)
        from workbench.api.inputs.values import whole_text  # it imports pandas

        return whole_text(value, f"{{{inner}}}")

    def _value_of(self, path: re.Match[str]) -> object:
        value: Any = self._scope[path[1]]
        for step in _STEP.finditer(path[2]):
            try:
                value = getattr(value, step[1]) if step[1] else value[self._key(step[2].strip())]
            except Exception as error:  # a property or an index may raise anything
                raise InputError(
                    f"{{{path[0]}}} cannot be filled in: it fails at {step[0]} ({type(error).__name__}).",
                    f"Correct it. For the text itself, write {{{{{path[0]}}}}}.",
                ) from None
        return value

    def _key(self, text: str) -> object:
        if text[:1] in ("'", '"'):
            return text[1:-1]
        if ":" in text:
            return slice(*(self._key(part.strip()) if part.strip() else None for part in text.split(":")))
        return int(text) if text.removeprefix("-").isdecimal() else self._scope.get(text, text)

    def _refuse_expression(self, inner: str) -> None:
        if _EXPRESSION.fullmatch(inner) and any(word in self._scope for word in re.findall(_WORD, inner)):
            raise InputError(
                f"{{{inner}}} is not filled in, because nothing in a prompt is evaluated.",
                f"Put its value into a variable. For the text itself, write {{{{{inner}}}}}.",
            )

    def _refuse_typo(self, name: str, inner: str) -> None:
        known = {variable.casefold(): variable for variable in self._scope if len(variable) >= _SHORTEST_TYPO}
        if len(name) >= _SHORTEST_TYPO and (near := get_close_matches(name.casefold(), known, 1, cutoff=0.8)):
            raise InputError(
                f"{{{inner}}} names no variable of the notebook.",
                f"Did you mean {known[near[0]]}? For the text itself, write {{{{{inner}}}}}.",
            )


def escape(text: str) -> str:
    """Return the text that `Variables.fill` turns into `text`."""
    return re.sub(r"\{([^{}\n]+)\}", lambda m: f"{{{m[0]}}}" if _is_placeholder(m[1]) else m[0], text)


def _is_placeholder(inner: str) -> bool:
    return bool(_PATH.fullmatch(inner) or _EXPRESSION.fullmatch(inner))
