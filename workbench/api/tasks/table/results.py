"""JobResults holds a table's rows by their keys, with the result that each has so far."""

from collections import Counter, deque
from typing import Literal

from workbench.api.tasks.table.row_result import NOT_RUN, RowResult

Source = Literal["computed", "reused"]

_NUM_LATEST = 5
_OTHER_WEIGHTS = "The weights have changed since this row was computed. Run it again once they are at rest."


class JobResults:
    """The job's thread writes JobResults, and any thread may read them. Rows with one key get one answer."""

    def __init__(self, num_rows: int) -> None:
        self.by_row = [NOT_RUN] * num_rows
        self.rows: dict[str, list[int]] = {}  # by key
        self.keys: dict[int, str] = {}  # by row
        self.counts = Counter[str]()
        self.latest: deque[int] = deque(maxlen=_NUM_LATEST)
        self.latest_version = ""  # of the weights
        self._sources: dict[str, tuple[Source, str | None]] = {}  # of each key's result, with its version

    def add_row(self, row: int, key: str) -> bool:
        """Give a row its key, and return whether that is new."""
        rows = self.rows.setdefault(key, [])
        rows.append(row)
        self.keys[row] = key
        if key in self._sources:
            self._fill([row], self.by_row[rows[0]], self._sources[key][0])
        return len(rows) == 1

    def refuse_row(self, row: int, error: str) -> None:
        self._fill([row], RowResult(error=error))

    def set(self, key: str, result: RowResult, source: Source, version: str | None) -> None:
        self._sources[key] = source, version
        self.latest_version = self.latest_version if version is None else version
        self._fill(self.rows[key], result, source)

    def unset(self, key: str) -> None:
        rows = self.rows[key]
        self._count(self.by_row[rows[0]], -len(rows))
        del self._sources[key]
        for row in rows:
            self.by_row[row] = NOT_RUN

    def outdated(self) -> list[str]:
        """Return the keys whose result is not from the latest weights that the job has seen."""
        return [key for key, (_, version) in self._sources.copy().items() if version != self.latest_version]

    def checked(self) -> list[RowResult]:
        """Return each row's result, with an error for those that are outdated."""
        results = list(self.by_row)
        for key in self.outdated():
            for row in self.rows[key]:
                results[row] = results[row]._replace(error=results[row].error or _OTHER_WEIGHTS)
        return results

    def _fill(self, rows: list[int], result: RowResult, source: Source | None = None) -> None:
        for row in rows:
            self.by_row[row] = result
        self.latest.append(rows[0])
        if source:
            self.counts[source] += len(rows)
        self._count(result, len(rows))

    def _count(self, result: RowResult, num_rows: int) -> None:
        if result.error:
            self.counts["cut" if result.finish_reason == "length" else "failed"] += num_rows
        self.counts["done"] += num_rows
