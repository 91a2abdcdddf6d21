"""Write a table's cell or a notebook's variable as the text that a person sees, and whole."""

import dataclasses
import datetime
import inspect
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd

from workbench.types.errors import InputError

_DIGITS = 15  # as many as a spreadsheet shows, which hides the error of binary fractions
_SAID = {"content", "tool_calls"}
_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+>")


def is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def cells_of(column: "pd.Series[Any]") -> list[object]:
    """Copy a column's cells. If all its times are midnight, they become dates."""
    dtype = column.dtype.categories.dtype if isinstance(column.dtype, pd.CategoricalDtype) else column.dtype
    cells = list(column.array)
    if (exact := getattr(dtype, "numpy_dtype", dtype)) in (np.float32, np.float16):
        # As a Python float, a float32's 0.1 would have seventeen digits.
        return [cell if is_missing(cell) else exact.type(cell) for cell in cells]
    cells = [pd.Timestamp(cell) if isinstance(cell, np.datetime64) else cell for cell in cells]
    times = {at: c for at, c in enumerate(cells) if isinstance(c, datetime.datetime) and not is_missing(c)}
    if all(time.time() == datetime.time() for time in times.values()):
        for at, time in times.items():
            cells[at] = str(time).partition(" ")[0]  # Python's own dates end with the year 9999
    return cells


def cell_text(value: object, name: str) -> str:
    """Return a cell as a spreadsheet shows it. `name` stands for it in error messages."""
    if isinstance(value, float | np.floating):
        return _number(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        with suppress(OverflowError, ValueError):
            return _duration(pd.Timedelta(value))
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    return whole_text(value, name)


def whole_text(value: Any, name: str) -> str:
    """Return all of a value's text, where `str` would shorten it. Raise InputError if it has no text."""
    if isinstance(value, str | int | np.integer | np.bool_):
        return str(value)
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{name} holds bytes that are not UTF-8.", "Decode them first.") from None
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, pd.DataFrame | pd.Series):
        return _csv(value, name)
    if hasattr(value, "to_pandas") and not inspect.isclass(value):  # as of polars, pyarrow and datasets
        with suppress(ImportError):
            return _csv(value.to_pandas(), name)
        raise InputError(f"{name} cannot be converted to pandas.", "Install pyarrow, or make it a list.")
    if messages := conversation_in(value):
        return _transcript(messages)
    text = str(plain_value(value))
    if inspect.isroutine(value) or isinstance(value, Iterator) or _ADDRESS.fullmatch(text):
        raise InputError(
            f"{name} is a {type(value).__name__}, which has no text.", "Make a text or a list of it first."
        )
    return text


def conversation_in(value: object) -> list[Any] | None:
    """Return the messages that a value holds, or None if it is no conversation."""
    items = [value] if isinstance(value, Mapping) and value.keys() == {"role", "content"} else value
    if not isinstance(items, list | tuple | np.ndarray) or getattr(items, "ndim", 1) != 1:
        return None
    messages = [part for item in items for part in getattr(item, "messages", [item])]  # a Reply has several
    if messages and all(isinstance(m, Mapping) and "role" in m and m.keys() & _SAID for m in messages):
        is_chat = any(message["role"] in ("user", "assistant", "system") for message in messages)
        return list(map(plain_value, messages)) if is_chat else None
    return None


def plain_value(value: Any) -> Any:
    """Replace arrays, tensors and tables, at any depth, by lists and dicts, which print whole."""
    if isinstance(value, pd.DataFrame):
        return plain_value((value.reset_index() if _has_labels(value) else value).to_dict("records"))
    if isinstance(value, pd.Series) and _has_labels(value):
        return plain_value(value.to_dict())
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return value.astype(str).tolist()
    if str(getattr(value, "dtype", "")).endswith("float32") and hasattr(value, "tolist"):
        return np.array(value.tolist(), np.float32).astype(str).astype(float).tolist()  # 0.1 stays 0.1
    if hasattr(value, "tolist") and not inspect.isclass(value):
        has_objects = str(getattr(value, "dtype", "object")) == "object"
        return plain_value(value.tolist()) if has_objects else value.tolist()
    if type(value) in (list, tuple) or isinstance(value, MappingView):
        return (tuple if isinstance(value, tuple) else list)(map(plain_value, value))
    if type(value) is dict:
        return {plain_value(key) if np.isscalar(key) else key: plain_value(v) for key, v in value.items()}
    if (parts := _parts_of(value)) is not None and "..." in str(value):  # any other prints as it likes
        return plain_value(parts)
    return value


def _parts_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return list(value) if isinstance(value, list | tuple | deque) else None


def _has_labels(table: "pd.DataFrame | pd.Series[Any]") -> bool:
    return not isinstance(table.index, pd.RangeIndex) or table.index.name is not None


def _number(value: "float | np.floating[Any]") -> str:
    if not 1e-9 <= abs(float(value)) < 2**53:  # beyond that, digits are lost, which must show
        return "0" if value == 0 else str(value)
    digits = None if float(value).is_integer() else _DIGITS  # an id keeps all its digits
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def _duration(span: pd.Timedelta) -> str:
    sign = "-" if span < pd.Timedelta(0) else ""
    days, _, clock = str(abs(span)).partition(" days ")
    parts = [f"{days} day{'' if days == '1' else 's'}"] if days != "0" else []
    if clock != "00:00:00" or not parts:
        parts.append(clock.rstrip("0") if "." in clock else clock)
    return sign + " ".join(parts)


def _csv(table: "pd.DataFrame | pd.Series[Any]", name: str) -> str:
    frame = table.to_frame() if isinstance(table, pd.Series) else table
    columns = [
        ["" if is_missing(cell) else cell_text(cell, f"A cell of {name}") for cell in cells_of(column)]
        for _, column in frame.items()
    ]
    shown = pd.DataFrame(dict(enumerate(columns)), index=frame.index).set_axis(frame.columns, axis=1)
    return shown.to_csv(index=_has_labels(frame)).removesuffix("\n")


def _transcript(messages: list[Any]) -> str:
    given = ({key for key, part in message.items() if part is not None} for message in messages)
    if all(keys == {"role", "content"} for keys in given) and all(
        isinstance(m["content"], str) for m in messages
    ):
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)
    return json.dumps(messages, ensure_ascii=False, default=str)
