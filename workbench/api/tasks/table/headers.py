"""Match the names in a template to a table's headers, as people type them."""

import re
import unicodedata
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import pandas as pd

from workbench.types.errors import InputError, suggest

Column = Callable[[], "pd.Series[Any]"]

_MISREAD_BOM = "\xef\xbb\xbf"  # in Latin-1 or Windows-1252
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
_SEPARATORS = ";\t|"
_TITLE_ROWS = 20


class Headers:
    """Headers finds the column that a name means: the one of that very name, or else the only one like it."""

    def __init__(self, columns: list[tuple[object, Column]]) -> None:
        self._exact: dict[str, list[Column]] = {}
        self._alike: dict[str, dict[str, None]] = {}
        for header, column in columns:
            self._exact.setdefault(name := unicodedata.normalize("NFC", str(header)), []).append(column)
            levels = header if isinstance(header, tuple) else ()
            for spelling in (name, " ".join(map(str, levels))):
                self._alike.setdefault(_folded(spelling), {})[name] = None
        self._alike.pop("", None)

    @property
    def names(self) -> list[str]:
        return list(self._exact)

    def is_exact(self, typed: str) -> bool:
        return unicodedata.normalize("NFC", typed) in self._exact

    def find(self, typed: str) -> str | None:
        """Return the header that a name means, or None. Raise InputError if it could mean several."""
        if self.is_exact(typed):
            return unicodedata.normalize("NFC", typed)
        first, *others = self._alike.get(_folded(typed)) or [None]
        if others:
            raise InputError(
                f"{{{typed}}} could be the column {' or '.join(map(repr, (first, *others)))}.",
                "Type its name exactly, or rename one.",
                option="template",
            )
        return first

    def column(self, name: str) -> "pd.Series[Any]":
        first, *others = self._exact[name]
        if others:
            raise InputError(f"{len(others) + 1} columns are called {name}.", "Rename or drop the others.")
        return first()

    def nearest(self, typed: str) -> str | None:
        """Return a header that the name nearly spells, or that begins with it if both are long."""
        folded = _folded(typed)
        begun = [key for key in self._alike if len(folded) >= 8 and key.startswith(folded)]
        letters = re.sub(r"\W", "", folded)
        same_letters = [key for key in self._alike if len(letters) > 3 and re.sub(r"\W", "", key) == letters]
        near = get_close_matches(folded, self._alike, n=1, cutoff=0.85) or same_letters or begun
        return next(iter(self._alike[near[0]])) if near else None

    def remedy_for(self, typed: str) -> str:
        """Say what to do about a name that is no column. Often the file was read in the wrong way."""
        folded = _folded(typed)
        for name, (column, *_) in self._exact.items():
            if name.startswith("sep="):
                return (
                    "The file's first line only names its separator: read it with skiprows=1, and that sep."
                )
            for separator in _SEPARATORS:
                if separator in name and folded in (
                    _folded(part.strip('"')) for part in name.split(separator)
                ):
                    return f"It is part of the header {name!r}: read the file with sep={separator!r}."
            for number, text in enumerate(column().iloc[:_TITLE_ROWS], 1):
                if isinstance(text, str) and _folded(text) == folded:
                    return f"It stands in a row below the header: read the file with header={number}."
            if not name.isascii() and folded == _folded(
                name.encode("latin-1", "ignore").decode(errors="ignore")
            ):
                return f"Its header is garbled as {name!r}: read the file with encoding='utf-8'."
        if nearest := self.nearest(typed):
            return f"Did you mean {' '.join(nearest.split())}?"
        return suggest(typed, [" ".join(name.split()) for name in self.names[:50]])


def _folded(name: str) -> str:
    """Return a name without what a person does not see or type alike: case, spaces and invisible marks."""
    text = unicodedata.normalize("NFKC", name.removeprefix(_MISREAD_BOM)).translate(_PLAIN_PUNCTUATION)
    return "".join(c for c in re.sub(r"[\s_]", "", text.casefold()) if unicodedata.category(c) != "Cf")
