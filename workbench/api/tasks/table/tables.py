"""Read a table in whatever form people hold it."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from workbench.api.tasks.table.headers import Column, Headers
from workbench.types.errors import InputError


@dataclass(frozen=True)
class Table:
    """A Table reads a column only when it is used: one of a dataset may hold gigabytes of images."""

    index: "pd.Index[Any]"
    columns: list[tuple[object, Column]]

    @property
    def headers(self) -> Headers:
        return Headers(self.columns)

    def take(self, rows: list[int]) -> "Table":
        def some_of(column: Column) -> "pd.Series[Any]":
            return column().iloc[rows]

        return Table(self.index[rows], [(name, partial(some_of, column)) for name, column in self.columns])


def table_of(data: Any) -> Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, pd.DataFrame):
        return Table(data.index, [(name, partial(_same, column)) for name, column in data.items()])
    if isinstance(data, pd.Series):
        return _of_items(data)
    if isinstance(data, list | tuple | range | pd.Index) or (isinstance(data, np.ndarray) and data.ndim == 1):
        return _of_items(_series(data))
    if (datasets := sys.modules.get("datasets")) and type(data).__module__.startswith("datasets."):
        return _of_dataset(data, datasets)
    return _of_other_frame(data)


def with_last_level(index: "pd.Index[Any]", counts: Sequence[int], name: str) -> pd.MultiIndex:
    """Repeat each label so many times, and number its repeats in a new level."""
    repeated = index.repeat(np.array(counts, int))
    levels: list[Any] = [repeated.get_level_values(level) for level in range(index.nlevels)]
    numbers = np.array([number for count in counts for number in range(count)], int)
    while name in index.names:
        name = f"sub{name}"
    return pd.MultiIndex.from_arrays([*levels, numbers], names=[*index.names, name])


def _same(column: "pd.Series[Any]") -> "pd.Series[Any]":
    return column


def _series(cells: Iterable[Any]) -> "pd.Series[Any]":
    return pd.Series(np.fromiter(cells, dtype=object), dtype=object)


def _lazily(read: Callable[[Any], "pd.Series[Any]"], names: Iterable[Any]) -> list[tuple[object, Column]]:
    return [(name, cache(partial(read, name))) for name in names]


def _of_items(items: "pd.Series[Any]") -> Table:
    """Each element is called `item`. The keys of dicts are columns too."""
    own = dict.fromkeys(["item", *([] if items.name is None else [items.name])])
    has_dicts = items.dtype == object and any(isinstance(item, Mapping) for item in items.iloc[:100])
    rows = [item if isinstance(item, Mapping) else {} for item in items] if has_dicts else []
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = _lazily(lambda key: _series(row.get(key) for row in rows), keys)
    return Table(
        items.index, [*columns, *((name, partial(_same, items)) for name in own if name not in keys)]
    )


def _of_dataset(data: Any, datasets: Any) -> Table:
    if isinstance(data, Mapping):
        raise InputError(
            "The data is a dataset with several splits.",
            f"Choose one, as data[{next(iter(data), '')!r}].",
            option="data",
        )
    if isinstance(data, datasets.IterableDataset):
        raise InputError(
            "The data is a stream, which has no length.",
            "Take its rows, as list(data.take(1000)).",
            option="data",
        )
    if not isinstance(data, datasets.Dataset):  # one of its columns
        return _of_items(_series(data))

    def read(name: str) -> "pd.Series[Any]":
        cells, feature = data.with_format(None).select_columns(name)[:][name], data.features[name]
        if isinstance(feature, datasets.ClassLabel):  # -1 stands for no label
            cells = [None if cell is None or cell < 0 else feature.names[cell] for cell in cells]
        return (
            pd.Series(cells, dtype="float32")
            if getattr(feature, "dtype", "") == "float32"
            else _series(cells)
        )

    return Table(pd.RangeIndex(len(data)), _lazily(read, data.column_names))


def _of_other_frame(data: Any) -> Table:
    import narwhals as nw

    frame = nw.from_native(data, pass_through=True, allow_series=True)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame

    def read(column: Any) -> "pd.Series[Any]":
        return (
            pd.Series(column.to_list(), dtype="float32")
            if column.dtype == nw.Float32
            else _series(column.to_list())
        )

    if isinstance(frame, nw.Series):
        return _of_items(read(frame).rename(frame.name or None))
    if not isinstance(frame, nw.DataFrame):
        remedy = "Read the file first, as with pd.read_csv()." if isinstance(data, str) else ""
        raise InputError(
            f"The data must be a DataFrame, a Series, a Dataset or a list, not {reprlib.repr(data)}.",
            remedy,
            option="data",
        )
    return Table(pd.RangeIndex(len(frame)), _lazily(lambda name: read(frame[name]), frame.columns))
