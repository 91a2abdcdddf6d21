"""Fill in a template from each row of a table."""

import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, get_args

from msgspec.structs import replace

from workbench.api.inputs import media, values
from workbench.api.inputs.code import Code
from workbench.api.inputs.fetching import is_url
from workbench.api.inputs.prompts import to_messages, to_text
from workbench.api.tasks.table.headers import Headers
from workbench.api.tasks.table.tables import table_of, with_last_level
from workbench.types.checking import check_options
from workbench.types.errors import InputError, suggest
from workbench.types.media import Media, MediaKind
from workbench.types.options import MapOptions
from workbench.types.requests import Message

_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}]+)\}")
_NAME = re.compile(r"""(?=.*[^\W\d])[^"\\:,;=|^<>\n]+""")  # with a letter, and no sign of JSON or code
_SUBSCRIPT = re.compile(r"[^\W\d][\w.]*\[.+\]")
_FORMAT = re.compile(r"""[:!][^\s"'].*""")


class LookUp(Protocol):
    """A LookUp supplies the notebook's variables, for the names that are no column."""

    def has(self, inner: str) -> bool: ...

    def text_for(self, braces: re.Match[str], *, is_code: bool) -> str | None: ...


class _Part(NamedTuple):
    """A _Part is one message of a template, cut at the columns that it names."""

    message: Message
    texts: list[str]
    names: list[str]

    def filled(self, cells: dict[str, str], media_items: dict[str, list[Media]]) -> Message:
        text = self.texts[0] + "".join(
            cells[name] + after for name, after in zip(self.names, self.texts[1:], strict=True)
        )
        own = (item for name, items in media_items.items() if name in self.names for item in items)
        return replace(self.message, content=text, media=(*self.message.media, *own))


class Prompts:
    """Prompts builds each row's messages from a template and a table.

    The cells are copied, so the table may change while a job runs. Braces in a cell are not expanded.
    """

    def __init__(
        self, data: object, template: object, options: Mapping[str, object], look_up: LookUp | None = None
    ) -> None:
        table = table_of(data)
        headers, num_draws = table.headers, check_options(MapOptions, {"n": options.get("n")}).n
        self._num_draws = num_draws or 1
        self.index = (
            with_last_level(table.index, [num_draws] * len(table.index), "sample")
            if num_draws
            else table.index
        )
        self.is_conversation = isinstance(template, list | tuple)
        messages = (
            to_messages(template)
            if self.is_conversation
            else [Message("user", to_text(template, "template"))]
        )
        self._parts = [_Part(message, *_split(message.content, headers, look_up)) for message in messages]
        refuse_columns_in(options.get("system"), table)
        self._kinds = _media_columns(options, headers)
        placed = [name for part in self._parts for name in part.names]
        unplaced = [name for name in self._kinds if name not in placed]  # they go before the last question
        last = next((part for part in reversed(self._parts) if part.message.role == "user"), self._parts[-1])
        last.names[:0], last.texts[:0] = unplaced, [""] * len(unplaced)
        self._names = unplaced + placed
        if not self._names:
            raise InputError(
                "The template names no column, so every row would get the same prompt.",
                suggest("", map("{{{}}}".format, headers.names[:20])),
                option="template",
            )
        self._is_one_cell = len(self._names) == 1 and not (
            self.is_conversation or "".join(last.texts).strip()
        )
        self._cells = {name: values.cells_of(headers.column(name)) for name in self._names}
        for name, cells in self._cells.items():
            if _holds_images(cells):
                self._kinds.setdefault(name, "image")

    def __len__(self) -> int:
        return len(self.index)

    @property
    def has_media(self) -> bool:
        return bool(self._kinds) or any(part.message.media for part in self._parts)

    def messages(self, row: int) -> list[Message]:
        """Build a row's messages, or raise an InputError that says why it has none.

        Its files are read on each call, so that no job holds them all in memory.
        """
        row //= self._num_draws
        if self._is_one_cell and (conversation := _conversation(self._names[0], self._cells, row)):
            return conversation
        media_items = {
            name: _cell_media(name, self._cells[name][row], kind) for name, kind in self._kinds.items()
        }
        media.check_count(sum(map(len, media_items.values())))
        cells = {
            name: "".join(item.mark for item in media_items[name])
            if name in media_items
            else _cell_text(name, own[row])
            for name, own in self._cells.items()
        }
        return [part.filled(cells, media_items) for part in self._parts]

    def cell_spans(self, row: int) -> tuple[tuple[int, int], ...]:
        """Return where the cells stand in the prompt of a row without media. A conversation has none."""
        row //= self._num_draws
        if self._is_one_cell and values.conversation_in(self._cells[self._names[0]][row]):
            return ()
        spans, at = [], 0
        for before, name in zip(self._parts[0].texts, self._names, strict=False):
            start = at + len(before)
            spans.append((start, at := start + len(_cell_text(name, self._cells[name][row]))))
        return tuple(spans)

    def excerpt(self, row: int) -> str:
        def shown(name: str, cell: object) -> str:
            if name in self._kinds and not isinstance(cell, str | os.PathLike):
                return f"[{self._kinds[name]} of row {self.index[row]}]"
            try:
                return _cell_text(name, cell)[:200]
            except InputError:
                return "\N{EN DASH}" if values.is_missing(cell) else str(cell)[:200]

        return " · ".join(shown(name, cells[row // self._num_draws]) for name, cells in self._cells.items())


def _split(template: str, headers: Headers, look_up: LookUp | None) -> tuple[list[str], list[str]]:
    """Return a template's columns, and the texts around them with their variables filled in."""
    texts, names, code, at = [""], [], Code(template), 0
    for match in _BRACES.finditer(template):
        texts[-1] += template[at : match.start()]
        at, typed = match.end(), match[2]
        if typed and (name := headers.find(typed)):
            if look_up and look_up.has(typed) and not headers.is_exact(typed):
                raise InputError(
                    f"{match[0]} could be the column {name!r} or the notebook's variable.",
                    "Type the column's name exactly, or rename one of the two.",
                    option="template",
                )
            names.append(name)
            texts.append("")
        else:
            texts[-1] += _text_for(match, headers, look_up, is_code=code.owns(match))
    texts[-1] += template[at:]
    return texts, names


def _text_for(match: re.Match[str], headers: Headers, look_up: LookUp | None, *, is_code: bool) -> str:
    """Return the text for braces that hold no column, or raise if they look like a mistyped one."""
    inner = match[1] or match[2]
    if match[1] and inner != inner.strip() and headers.find(inner):  # as Jinja writes a variable
        raise InputError(
            f"{match[0]} would not be filled in.", f"Write {{{inner.strip()}}}.", option="template"
        )
    bare = _FORMAT.sub("", inner).strip()
    is_name = headers.nearest(bare) or _NAME.fullmatch(inner) or _SUBSCRIPT.fullmatch(inner)
    if match[1]:
        return match[0][1:-1] if is_name or _NAME.fullmatch(bare) else match[0]
    if look_up and (look_up.has(inner) or not is_name):
        found = look_up.text_for(match, is_code=is_code)
        return match[0] if found is None else found
    if not is_name:
        return match[0]  # JSON, a formula, a set
    raise InputError(
        f"The template names {match[0]}, which is no column.",
        f"{headers.remedy_for(bare)} For the text itself, write {{{match[0]}}}.",
        option="template",
    )


def refuse_columns_in(system: object, data: object) -> None:
    """Raise InputError if the system prompt names a column, since that would not be filled in."""
    matches = list(_BRACES.finditer(system if isinstance(system, str) else ""))
    headers = table_of(data).headers if matches else Headers([])
    for match in matches:
        if match[2] and headers.find(match[2]):
            raise InputError(
                f"system is the same for every row, so {match[0]} would not be filled in.",
                "Move it to the template.",
                option="system",
            )


def _media_columns(options: Mapping[str, object], headers: Headers) -> dict[str, MediaKind]:
    kinds: dict[str, MediaKind] = {}
    for kind in get_args(MediaKind):
        given = options.get(option := f"{kind}s")
        if given is None:
            continue
        for typed in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(typed, str) or (name := headers.find(typed)) is None:
                raise InputError(
                    f"For a table, {option} names columns, and {reprlib.repr(typed)} is none.",
                    headers.remedy_for(str(typed)[:100]),
                    option=option,
                )
            kinds[name] = kind
    return kinds


def _holds_images(cells: list[object]) -> bool:
    return media.is_image(next((cell for cell in cells if not values.is_missing(cell)), None))


def _conversation(name: str, cells: dict[str, list[object]], row: int) -> list[Message] | None:
    """Return the conversation in a cell that is the whole prompt, or None if it holds something else."""
    cell: Any = cells[name][row]
    if messages := values.conversation_in(cell):
        return to_messages(messages)
    first = next(iter(cell), None) if isinstance(cell, list) or getattr(cell, "ndim", 0) == 1 else None
    if isinstance(first, Mapping) and (
        first.keys() >= {"from", "value"} or first.get("role") in ("user", "system")
    ):
        raise InputError(
            f"{name} looks like a conversation, but not all its messages have a role and a content.",
            'One looks like {"role": "user", "content": "Hi"}.',
        )
    return None


def _cell_media(name: str, value: Any, kind: MediaKind) -> list[Media]:
    if values.is_missing(value):
        raise InputError(f"{name} has no value.")
    if any(
        isinstance(item, str) and is_url(item) for item in (value if isinstance(value, list) else [value])
    ):
        raise InputError(f"{name} is a URL, and nothing is fetched for a table.", "Download the files first.")
    return media.to_media_list(value, kind)


def _cell_text(name: str, value: Any) -> str:
    if values.is_missing(value):
        raise InputError(f"{name} has no value.")
    if media.is_image(value):
        raise InputError(
            f"{name} is an image, in a column of texts.", "If it holds images, name it in images=."
        )
    return to_text(values.cell_text(value, name), name)
