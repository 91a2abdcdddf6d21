"""Read a table's gold labels, check them against the possible answers, and score answers by them."""

import ast
import json
import math
import reprlib
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from workbench.api.inputs import values
from workbench.api.tasks.table.columns import Columns
from workbench.api.tasks.table.tables import Table
from workbench.types.errors import InputError, innermost, suggest

Metric = Callable[[Any, Any], object]


def folded(value: Any) -> object:
    """Return what exact match compares. A spreadsheet's 3.0 and TRUE equal a model's 3 and true."""
    if isinstance(value, Mapping):
        return {key: folded(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(folded, value))
    if values.is_missing(value):
        return None
    return unicodedata.normalize("NFC", values.cell_text(value, "A label")).strip().casefold()


class Gold:
    """Gold holds the labels of those rows that have one. `rows` has their places in the table."""

    def __init__(self, table: Table, given: object) -> None:
        headers = table.headers
        is_one = isinstance(given, str) or (isinstance(given, list | tuple) and len(given) == 1)
        names = [given] if isinstance(given, str) else given
        by_field = (
            names
            if isinstance(names, Mapping)
            else {name: name for name in names}
            if isinstance(names, list | tuple)
            else {}
        )
        if not by_field:
            raise InputError("gold must name a column, or several for a schema's fields.", option="gold")
        columns = {}
        for field, typed in by_field.items():
            if (name := headers.find(str(typed))) is None:
                raise InputError(
                    f"gold names {typed}, which is no column.", headers.remedy_for(str(typed)), option="gold"
                )
            columns[field] = list(map(_cleaned, values.cells_of(headers.column(name))))
        self._name, self._is_one = str(next(iter(columns))), is_one
        cells = (
            columns[self._name]
            if is_one
            else [
                {field: cell for field, cell in zip(columns, row, strict=True) if cell is not None} or None
                for row in zip(*columns.values(), strict=True)
            ]
        )
        self.rows = [row for row, cell in enumerate(cells) if cell is not None]
        self.labels, self._index = [cells[row] for row in self.rows], table.index[self.rows]
        if not self.rows:
            raise InputError(f"No row has a gold label in {self._name}.", option="gold")

    def typed(self, columns: Columns) -> list[Any]:
        """Return the labels in the schema's types, since a CSV file holds numbers and lists as text."""
        fields = list(columns.fields)

        def typed(label: Any) -> Any:
            if not fields:
                return _parsed(label, columns.type_of(None))
            if isinstance(label, str) and label.lstrip().startswith("{"):
                label = _parsed(label, "object")
            if isinstance(label, Mapping):
                return {name: _parsed(own, columns.type_of(name)) for name, own in label.items()}
            return _parsed(label, columns.type_of(fields[0] if len(fields) == 1 else self._name))

        return list(map(typed, self.labels))

    def by_field(self, columns: Columns) -> list[dict[str | None, Any]]:
        """Return each label by its field, or under None without a schema. Check that it can be answered."""
        labels = [self._fields_of(label, columns) for label in self.typed(columns)]
        for field in dict.fromkeys(field for label in labels for field in label):
            if field is not None and field not in columns.fields:
                raise InputError(
                    f"gold has {field}, which is no field of the schema.",
                    suggest(str(field), columns.fields),
                    option="gold",
                )
            if (choices := columns.choices_of(field)) is not None:
                self._check_choices([label.get(field) for label in labels], choices)
        return labels

    def _fields_of(self, label: Any, columns: Columns) -> dict[str | None, Any]:
        if not (fields := list(columns.fields)):
            return {None: label}
        if self._is_one and columns.type_of(self._name) == "object":
            return {self._name: label}
        if isinstance(label, Mapping):
            return dict(label)
        if self._name in fields or len(fields) == 1:
            return {self._name if self._name in fields else fields[0]: label}
        raise InputError(
            f"The schema has several fields, and the gold column {self._name} is none of them.",
            f"Say which it is, as gold={{{fields[0]!r}: {self._name!r}}}.",
            option="gold",
        )

    def _check_choices(self, labels: list[Any], choices: list[Any]) -> None:
        allowed = list(map(folded, choices))
        if odd := [
            row for row, label in enumerate(labels) if label is not None and folded(label) not in allowed
        ]:
            others = f", nor are those of {len(odd) - 1:,} more rows" if odd[1:] else ""
            raise InputError(
                f"The gold label {reprlib.repr(labels[odd[0]])} of row {self._index[odd[0]]} is not among "
                f"the choices{others}.",
                f"Correct it, or add it to them. {suggest(str(labels[odd[0]]), map(str, choices))}",
                option="gold",
            )


def checked_score(metric: Metric, answer: object, gold: object, label: object) -> float:
    remedy = "Correct it and run this again. The answers are kept."
    try:
        score = metric(answer, gold)
    except Exception as error:
        raise InputError(
            f"metric failed on row {label}.", remedy, detail=innermost(error), option="metric"
        ) from None
    if not (isinstance(score, Real | np.bool_) and math.isfinite(score)):
        raise InputError(
            f"metric gave {reprlib.repr(score)} on row {label}, which is no number.", remedy, option="metric"
        )
    return float(score)


def _parsed(cell: Any, kind: object) -> Any:
    """Read a text as JSON or as pandas writes a list or a dict, unless the schema wants a text."""
    if isinstance(cell, str) and kind in ("object", "array", "number", "integer", "boolean"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(cell.strip())
    return cell


def _cleaned(cell: Any) -> Any:
    """Return None for a cell that a person left empty."""
    if values.is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return None
    return (
        cell.model_dump(mode="json", by_alias=True)
        if hasattr(cell, "model_dump")
        else values.plain_value(cell)
    )
