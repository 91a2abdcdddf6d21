"""Turn row results into a DataFrame, typed by the choices or the schema."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from workbench.api.tasks.table.row_result import RowResult
from workbench.types.errors import InputError
from workbench.types.requests import Constraint

Json = dict[str, Any]
_OWN = ("error", "finish_reason")
_TEXT: Json = {"type": "string"}
_DTYPES: dict[object, tuple[Any, tuple[type, ...]]] = {
    "string": (pd.Series([""]).dtype, (str,)),  # whichever this pandas takes for text
    "integer": ("Int64", (int, float)),
    "number": ("float64", (int, float)),
    "boolean": ("boolean", (bool,)),
}


class Columns:
    """Columns derives the result's column names and dtypes from the request's constraint."""

    def __init__(
        self, constraint: Constraint | None, *, with_probabilities: bool, name: str | None = None
    ) -> None:
        self._name = name
        kind, values = (constraint.kind, constraint.values) if constraint else (None, ())
        self._scored = values if with_probabilities else ()
        self._root: Json = {"enum": values} if kind == "choices" else _TEXT
        if kind == "schema":
            self._root = json.loads(values[0])
        top = self._resolved(self._root)
        # An open schema's keys are not known beforehand, so the whole object goes into one column.
        is_closed = not (
            top.get("additionalProperties") or top.keys() & {"patternProperties", "anyOf", "oneOf", "allOf"}
        )
        fields = top.get("properties") if is_closed else None
        self.fields: Json = fields if isinstance(fields, dict) else {}
        if taken := [name for name in _OWN if name in self.fields]:
            raise InputError(
                f"The schema has a field {taken[0]}, and the result has such a column of its own.",
                "Rename the field.",
                option="schema",
            )

    def frame(self, results: Sequence[RowResult], index: "pd.Index[Any]") -> pd.DataFrame:
        values = [result.value for result in results]
        columns = {
            name: self._typed([row.get(name) if isinstance(row, dict) else None for row in values], schema)
            for name, schema in self.fields.items()
        } or {"answer": self._typed(values, self._root)}
        for at, choice in enumerate(self._scored):
            shares = [result.probabilities and result.probabilities[at] for result in results]
            columns[f"p_{choice}"] = pd.Series(shares, dtype="float64")
        columns |= {name: self._typed([getattr(result, name) for result in results], _TEXT) for name in _OWN}
        if self._name:
            columns = {
                self._name if name == "answer" and not self.fields else f"{self._name}_{name}": column
                for name, column in columns.items()
            }
        return pd.DataFrame(columns).set_axis(index)

    def choices_of(self, field: str | None) -> list[Any] | None:
        """Return the only values that a field, or else the whole answer, can have, if they are listed."""
        listed = self._resolved(self._root if field is None else self.fields[field]).get("enum")
        return None if listed is None else list(listed)

    def type_of(self, field: str | None) -> object:
        """Return the JSON type of a field, or else of the whole answer, if the schema names one."""
        return self._resolved(self._root if field is None else self.fields.get(field)).get("type")

    def _typed(self, values: list[Any], described: object) -> "pd.Series[Any]":
        """Build a typed column. If a value does not fit, such as a huge number, the dtype is object."""
        schema, given = self._resolved(described), [value for value in values if value is not None]
        with suppress(TypeError, ValueError, OverflowError):
            categories = list(dict.fromkeys(item for item in schema.get("enum", ()) if item is not None))
            if categories and set(given) <= set(categories):
                return pd.Series(pd.Categorical(values, categories))
            if schema.get("format") in ("date", "date-time"):
                is_datetime = schema["format"] == "date-time"
                return pd.to_datetime(pd.Series(values, dtype=object), format="ISO8601", utc=is_datetime)
            dtype, kinds = _DTYPES.get(schema.get("type"), (object, ()))
            if all(isinstance(value, kinds) for value in given):
                return pd.Series(values, dtype=dtype)
        return pd.Series(values, dtype=object)

    def _resolved(self, schema: Any, depth: int = 0) -> Json:
        """Follow a schema's references, and drop the null that makes a field optional."""
        if not isinstance(schema, dict) or depth > 8:
            return {}
        with suppress(LookupError, TypeError, AttributeError):
            if "$ref" in schema:
                target = self._root
                for key in schema["$ref"].split("/")[1:]:
                    target = target[key]
                return self._resolved(target, depth + 1)
            if len(others := [one for one in schema.get("anyOf", ()) if one != {"type": "null"}]) == 1:
                return self._resolved(others[0], depth + 1)
        if (
            isinstance(kinds := schema.get("type"), list)
            and len(real := [k for k in kinds if k != "null"]) == 1
        ):
            return schema | {"type": real[0]}
        return schema
