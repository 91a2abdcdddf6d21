"""Fill {name}, {name.attribute} and {name[0]} from the notebook. No code is evaluated."""

import ast
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from workbench.api.inputs.code import Code, is_alone
from workbench.types.errors import InputError

_WORD = r"[^\W\d]\w*"
NAME = rf"{_WORD}(?:\.{_WORD})*"
_KEY = r"""'[^'{}\n]*'|"[^"{}\n]*"|[\w :-]+"""
_STEP = re.compile(rf"\.({_WORD})|\[({_KEY})\]")
_PATH = re.compile(rf"({_WORD})((?:{_STEP.pattern})*)")
_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")
# An f-string's conversion or format. A colon before a plain number is JavaScript's.
_FORMAT = re.compile(r"(?:![rsa]|=|:(?!\d$|[1-9]\d+$)(?:%.+|.?[<>^]\d+\S*|\+?\d*[,_]?(?:\.\d+)?[dfegs%]?))$")
_AMOUNT = re.compile(r"-?[\d.,]+")
_OF_A_SECRET = re.compile(r"""(?:key|token|secret|passw(?:or)?d|auth|credentials?)['"\]]*$""", re.IGNORECASE)
_SECRET = re.compile(r"(?:sk-|hf_|wb-|ghp_)[!-~]{16,}")
_SHORTEST_SECRET = 16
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
        self._unknown: dict[str, None] = {}
        self._in_code: dict[str, None] = {}

    def fill(self, text: str) -> str:
        """Substitute the variables in `text`. `{{name}}` gives `{name}`."""
        code = Code(text if self._in_prompts else "")

        def substitute(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:-1] if _is_placeholder(match[1]) and not code.owns(match) else match[0]
            found = self.text_for(match, is_code=code.owns(match))
            return match[0] if found is None else found

        filled = _BRACES.sub(substitute, text)
        self.warn_of_unfilled()
        return filled

    def warn_of_unfilled(self) -> None:
        if unknown := list(self._unknown):
            self._warn(
                f"Unknown, so left as typed: {', '.join(unknown)}. Write {{{unknown[0]}}} if that is meant."
            )
        if in_code := ", ".join(self._in_code):
            self._warn(
                f"Code or a secret, so left as typed: {in_code}. Put it alone on a line to fill it in."
            )
        self._unknown, self._in_code = {}, {}

    def has(self, inner: str) -> bool:
        """Return whether the text between two braces starts with the name of a variable."""
        path = _PATH.fullmatch(inner)
        return path is not None and path[1] in self._scope

    def text_for(self, braces: re.Match[str], *, is_code: bool) -> str | None:
        """Return the text for a placeholder, or None if it stays as typed.

        Raise InputError if it plainly means a variable, and cannot be filled.
        """
        inner = braces[0][1:-1]
        if not self.has(inner):
            if not is_code:
                self._refuse_near_miss(inner)
                self._unknown |= {braces[0]: None} if _PATH.fullmatch(inner) else {}
            return None
        if is_code or self._is_held_back(braces, value := self._value_of(inner)):
            self._in_code[braces[0]] = None
            return None
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            raise InputError(f"{braces[0]} is an image, which has no text.", f"Show it with: --image {inner}")
        self.filled[inner] = None
        if isinstance(value, str | int):
            return str(value)
        from workbench.api.inputs.values import whole_text  # it imports pandas

        return whole_text(value, braces[0])

    def _is_held_back(self, braces: re.Match[str], value: object) -> bool:
        """Return whether a placeholder is likely to be in code of a kind that `Code` does not know."""
        if not self._in_prompts or is_alone(braces):
            return False
        if braces.string[braces.start() - 1 : braces.start()] in ("$", "#"):  # the shell's, or Ruby's
            return not _AMOUNT.fullmatch(str(value))
        if not isinstance(value, str) or len(value.split()) != 1:
            return False
        name = braces[0][1:-1]
        is_long = len(value) >= _SHORTEST_SECRET or "passw" in name.lower()
        return bool(_SECRET.fullmatch(value) or (is_long and _OF_A_SECRET.search(name)))

    def _value_of(self, inner: str) -> object:
        path = _PATH.fullmatch(inner)
        assert path
        value: Any = self._scope[path[1]]
        for step in _STEP.finditer(path[2]):
            try:
                value = getattr(value, step[1]) if step[1] else value[self._key(step[2].strip())]
            except Exception as error:  # a property or an index may raise anything
                cause = f"cannot be filled in: it fails at {step[0]} ({type(error).__name__})."
                raise _refusal(inner, cause, "Correct it.") from None
        return value

    def _key(self, text: str) -> object:
        if text[:1] in ("'", '"'):
            return text[1:-1]
        if ":" in text:
            return slice(*(self._key(part.strip()) if part.strip() else None for part in text.split(":")))
        return int(text) if text.removeprefix("-").isdecimal() else self._scope.get(text, text)

    def _refuse_near_miss(self, inner: str) -> None:
        if any(name in self._scope for name in _evaluated_names(inner)):
            cause = "is not filled in, because nothing in a prompt is evaluated."
            raise _refusal(inner, cause, "Put its value into a variable.")
        if (path := _PATH.fullmatch(inner.strip())) and len(path[1]) >= _SHORTEST_TYPO - 1:
            known = {name.casefold(): name for name in self._scope if len(name) >= _SHORTEST_TYPO}
            if near := get_close_matches(path[1].casefold(), known, 1, cutoff=0.8):
                raise _refusal(inner, "names no variable of the notebook.", f"Did you mean {known[near[0]]}?")


def escape(text: str) -> str:
    """Return the text that `Variables.fill` turns into `text`."""
    return re.sub(r"\{([^{}\n]+)\}", lambda m: f"{{{m[0]}}}" if _is_placeholder(m[1]) else m[0], text)


def _refusal(inner: str, cause: str, remedy: str) -> InputError:
    return InputError(f"{{{inner}}} {cause}", f"{remedy} For the text itself, write {{{{{inner}}}}}.")


def _is_placeholder(inner: str) -> bool:
    return bool(_PATH.fullmatch(inner.strip()) or _evaluated_names(inner))


def _evaluated_names(inner: str) -> list[str]:
    """Return the names that an f-string would use here for a call, an index or a format.

    A formula such as {f(x)} has none: a single letter counts only before a dot, an index or a format.
    """
    if _PATH.fullmatch(inner) or len(inner) > 200:
        return []
    expression = _FORMAT.sub("", inner)
    if expression != inner and not inner.endswith(":") and (path := _PATH.fullmatch(expression)):
        return [path[1]]
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression, mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return []
    if not isinstance(tree, ast.Call | ast.Subscript | ast.Attribute):
        return []
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return [name for name in names if len(name) > 1 or re.search(rf"\b{name}[.\[]|len\({name}", expression)]
