"""Fill in a template from each row of a table."""

import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, get_args

import numpy as np
import pandas as pd

from workbench.api.inputs import media
from workbench.api.inputs.fetching import is_url
from workbench.api.inputs.prompts import to_text
from workbench.types.errors import InputError, suggest
from workbench.types.media import Media, MediaKind
from workbench.types.requests import Message

LookUp = Callable[[str], str | None]  # for names that are no column

_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")
_NAME = re.compile(r"""(?=.*[^\W\d])[^"\\:,;=|^<>]+""")  # with a letter, and no sign of JSON or code
_FORMAT = re.compile(r"""[:!][^\s"'].*""")


class Prompts:
    """Prompts builds each row's prompt from a template and a table.

    The cells are copied, so the table may change while a job runs. They are inserted as they are: braces in a
    cell are not expanded.
    """

    def __init__(
        self, data: object, template: object, options: Mapping[str, object], look_up: LookUp = lambda _: None
    ) -> None:
        self.index, self._columns = _table(data)
        self._look_up = look_up
        self._texts = [""]  # around the columns in `_names`
        self._names: list[str] = []
        text, at = to_text(template, "template"), 0
        for match in _BRACES.finditer(text):
            self._texts[-1] += text[at : match.start()]
            at = match.end()
            if match[2] and (name := _composed(match[2])) in self._columns:
                self._names.append(name)
                self._texts.append("")
            else:
                self._texts[-1] += self._text_for(match)
        self._texts[-1] += text[at:]
        self._kinds = self._media_columns(options)
        unplaced = [name for name in self._kinds if name not in self._names]  # they go before the text
        self._names, self._texts = unplaced + self._names, [""] * len(unplaced) + self._texts
        if not self._names:
            raise InputError(
                "The template names no column, so every row would get the same prompt.",
                suggest("", map("{{{}}}".format, list(self._columns)[:20])),
                option="template",
            )
        self._cells = {name: self._copy(name) for name in self._names}
        for name, cells in self._cells.items():
            if _holds_images(cells):
                self._kinds.setdefault(name, "image")
        self._columns = {name: [] for name in self._columns}

    def __len__(self) -> int:
        return len(self.index)

    @property
    def has_media(self) -> bool:
        return bool(self._kinds)

    def prompt(self, row: int) -> Message:
        """Build a row's message, or raise an InputError that says why it has none.

        Its files are read on each call, so that no job holds them all in memory.
        """
        media_items = {
            name: _cell_media(name, self._cells[name][row], kind) for name, kind in self._kinds.items()
        }
        media.check_count(sum(map(len, media_items.values())))
        cells = (
            "".join(item.mark for item in media_items[name])
            if name in media_items
            else _cell_text(name, self._cells[name][row])
            for name in self._names
        )
        text = self._texts[0] + "".join(map(str.__add__, cells, self._texts[1:]))
        return Message("user", text, media=tuple(item for items in media_items.values() for item in items))

    def excerpt(self, row: int) -> str:
        return " · ".join(
            f"[{self._kinds[name]} of row {self.index[row]}]"
            if name in self._kinds and not isinstance(cells[row], str | os.PathLike)
            else str(cells[row])[:200]
            for name, cells in self._cells.items()
        )

    def refuse_columns_in(self, system: object) -> None:
        """Raise InputError if the system prompt names a column, since that would not be filled in."""
        for match in _BRACES.finditer(system if isinstance(system, str) else ""):
            if match[2] and _composed(match[2]) in self._columns:
                raise InputError(
                    f"system is the same for every row, so {match[0]} would not be filled in.",
                    "Move it to the template.",
                    option="system",
                )

    def _media_columns(self, options: Mapping[str, object]) -> dict[str, MediaKind]:
        kinds: dict[str, MediaKind] = {}
        for kind in get_args(MediaKind):
            given = options.get(option := f"{kind}s")
            if given is None:
                continue
            names = given if isinstance(given, list | tuple) else [given]
            for name in names:
                if not isinstance(name, str) or _composed(name) not in self._columns:
                    raise InputError(
                        f"For a table, {option} names columns, and {reprlib.repr(name)} is none.",
                        suggest(str(name)[:100], list(self._columns)[:50]),
                        option=option,
                    )
                kinds[_composed(name)] = kind
        return kinds

    def _text_for(self, match: re.Match[str]) -> str:
        """Return the text for braces that hold no column, or raise if they look like a mistyped one."""
        inner = _composed(match[1] or match[2])
        nearest = get_close_matches(_FORMAT.sub("", inner).strip(), self._columns, n=1, cutoff=0.85)
        if not (nearest or _NAME.fullmatch(inner)):  # JSON, a formula, a set
            return match[0]
        if match[1]:
            return match[0][1:-1]
        if (found := self._look_up(match[2])) is not None:
            return found
        known = f"Did you mean {nearest[0]}?" if nearest else suggest(inner, list(self._columns)[:50])
        raise InputError(
            f"The template names {match[0]}, which is no column.",
            f"{known} For the text itself, write {{{match[0]}}}.",
            option="template",
        )

    def _copy(self, name: str) -> list[object]:
        first, *others = self._columns[name]
        if others:
            raise InputError(f"{len(others) + 1} columns are called {name}.", "Rename or drop the others.")
        return list(first.array)  # tolist() would spell a float32's 0.1 with seventeen digits


def _table(data: object) -> tuple["pd.Index[Any]", dict[str, list["pd.Series[Any]"]]]:
    """Return the data's index, and its columns by name. A name may stand for several columns."""
    if isinstance(data, list | tuple | range | pd.Index) or (isinstance(data, np.ndarray) and data.ndim == 1):
        data = pd.Series(np.fromiter(data, dtype=object, count=len(data)), dtype=object)
    if isinstance(data, pd.Series):
        names = ["item", *([] if data.name is None else [_composed(str(data.name))])]
        return data.index, {name: [data] for name in names}
    if not isinstance(data, pd.DataFrame):
        how = "Convert it with .to_pandas()." if hasattr(data, "to_pandas") else ""
        raise InputError(
            f"The data must be a DataFrame, a Series or a list, not {reprlib.repr(data)}.", how, option="data"
        )
    columns: dict[str, list[pd.Series[Any]]] = {}
    for name, column in data.items():
        columns.setdefault(_composed(str(name)), []).append(column)
    return data.index, columns


def _composed(name: str) -> str:
    """Normalize a name to NFC: an accent can be stored apart from its letter, and looks the same."""
    return unicodedata.normalize("NFC", name)


def _is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def _holds_images(cells: list[object]) -> bool:
    return media.is_image(next((cell for cell in cells if not _is_missing(cell)), None))


def _cell_media(name: str, value: Any, kind: MediaKind) -> list[Media]:
    if _is_missing(value):
        raise InputError(f"{name} has no value.")
    if any(
        isinstance(item, str) and is_url(item) for item in (value if isinstance(value, list) else [value])
    ):
        raise InputError(f"{name} is a URL, and nothing is fetched for a table.", "Download the files first.")
    return media.to_media_list(value, kind)


def _cell_text(name: str, value: Any) -> str:
    if _is_missing(value):
        raise InputError(f"{name} has no value.")
    if media.is_image(value):
        raise InputError(
            f"{name} is an image, in a column of texts.", "If it holds images, name it in images=."
        )
    return to_text(str(value.tolist() if isinstance(value, np.ndarray) else value), name)
