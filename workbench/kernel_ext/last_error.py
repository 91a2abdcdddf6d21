"""Describe the notebook's last error for `%llm fix`: its cell, its traceback and its variables' forms."""

import re
import traceback
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any

from workbench.kernel_ext.context import Context

QUESTION = (
    "That cell of my Jupyter notebook failed. Explain the cause briefly, and then give the corrected code."
)
_MAX_FRAMES = 8
_MAX_VARIABLES = 30
_MAX_COLUMNS = 100
# Reading the shape of anything else could run slow code, or the user's own.
_ARRAY_LIBRARIES = {
    "numpy",
    "pandas",
    "torch",
    "polars",
    "pyarrow",
    "scipy",
    "datasets",
    "jax",
    "jaxlib",
    "mlx",
}


def add_error(context: Context, error: BaseException, source: str, namespace: Mapping[str, Any]) -> None:
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [frame for frame, _ in frames if frame.f_globals is namespace]
    context.add("The cell", source)
    context.add("Traceback", trace := _trimmed(error, frames, own))
    scope = {**namespace, **(own[-1].f_locals if own else {})}
    names = [
        name
        for name in dict.fromkeys(re.findall(r"(?<![\w.])[^\W\d_]\w*", f"{source}\n{trace}"))
        if name in scope
    ]
    lines = [
        f"{name}: {form}" for name in names if name not in ("In", "Out") and (form := _form_of(scope[name]))
    ]
    context.add("Variables", "\n".join(lines[:_MAX_VARIABLES]))
    if lines[_MAX_VARIABLES:]:
        context.notes.append(f"Only {_MAX_VARIABLES} of its {len(lines)} variables are described.")


def _trimmed(error: BaseException, frames: list[tuple[FrameType, int]], own: list[FrameType]) -> str:
    """Keep the notebook's own frames, and the one that raised."""
    start = next((at for at, (frame, _) in enumerate(frames) if frame in own), len(frames))
    kept = [(frame, line) for frame, line in frames[start:] if frame in own or frame is frames[-1][0]]
    kept = kept if len(kept) <= _MAX_FRAMES else [*kept[:2], *kept[2 - _MAX_FRAMES :]]
    lines = []
    for (frame, _), entry in zip(kept, traceback.StackSummary.extract(kept), strict=True):
        where = "the notebook" if frame in own else frame.f_globals.get("__name__")
        lines.append(f"In {where}, {entry.name}, line {entry.lineno}:\n    {entry.line}\n")
    if num_left_out := len(frames) - start - len(kept):
        lines.insert(-1, f"[… calls left out: {num_left_out} …]\n")
    lines += traceback.format_exception_only(error)
    inner = error.exceptions[:_MAX_FRAMES] if isinstance(error, BaseExceptionGroup) else ()
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    for cause in filter(None, (*inner, earlier)):
        lines += ["It was caused by: ", *traceback.format_exception_only(cause)]
    return "".join(lines)


def _form_of(value: Any) -> str:
    """Describe a variable without its values. Modules, functions and classes get no description."""
    if isinstance(value, ModuleType | type) or type(value).__name__.endswith(("function", "method")):
        return ""
    kind, library = type(value).__name__, type(value).__module__.partition(".")[0]
    if isinstance(value, str | bytes | list | tuple | dict | set):
        return f"{kind} of length {len(value):,}"
    if library not in _ARRAY_LIBRARIES:
        return kind
    parts = [f"{library} {kind}"]
    with suppress(Exception):  # each has only some of these
        parts.append(f"shape {tuple(value.shape)}")
        parts.append(
            _columns_of(value) if kind in ("DataFrame", "Table", "Dataset") else f"dtype {value.dtype}"
        )
    return ", ".join(parts)


def _columns_of(table: Any) -> str:
    if hasattr(type(table), "column_names"):
        columns = list(map(repr, table.column_names))
    else:
        columns = [f"{name!r} ({dtype})" for name, dtype in zip(table.columns, table.dtypes, strict=True)]
    more = f" and {len(columns) - _MAX_COLUMNS:,} more" if columns[_MAX_COLUMNS:] else ""
    return f"columns {', '.join(columns[:_MAX_COLUMNS])}{more}"
