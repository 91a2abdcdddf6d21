"""Store finished rows in an SQLite file. docs/tables.md describes the format."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from workbench.api.inputs.files import users_file
from workbench.api.tasks.table.row_result import RowResult
from workbench.types.errors import InputError, innermost

FORMAT_VERSION = 1
_APPLICATION_ID = b"WBmp"
_CREATE = f"""
BEGIN IMMEDIATE;
PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE IF NOT EXISTS answers (
    key TEXT PRIMARY KEY, text TEXT NOT NULL, finish_reason TEXT NOT NULL, probabilities TEXT
);
COMMIT;
"""


class TableCheckpoint:
    """A TableCheckpoint maps keys to row results on disk. It refuses a file that is not a checkpoint."""

    def __init__(self, given: str) -> None:
        self._given = given
        with users_file(given) as path, self._explaining():
            _check_is_ours(path)
            # As an absolute path, no name means a database in memory.
            self._db = sqlite3.connect(path.absolute(), timeout=30, check_same_thread=False)
            try:
                if not self._db.execute("PRAGMA user_version").fetchone()[0]:
                    self._db.executescript(_CREATE)
                self.get("")
            except BaseException:
                self.close()
                raise

    def get(self, key: str) -> RowResult | None:
        with self._explaining():
            query = "SELECT text, finish_reason, probabilities FROM answers WHERE key = ?"
            row = self._db.execute(query, (key,)).fetchone()
            return RowResult(row[0], row[1], row[2] and json.loads(row[2])) if row else None

    def put(self, results: Mapping[str, RowResult]) -> None:
        rows = [
            (
                key,
                result.text,
                result.finish_reason,
                result.probabilities and json.dumps(result.probabilities),
            )
            for key, result in results.items()
        ]
        with self._explaining(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise InputError(
                f"The checkpoint {self._given} cannot be used.",
                "Check its folder, its permissions and the free space. If it is damaged, name another file.",
                detail=innermost(error),
            ) from None


def _check_is_ours(path: Path) -> None:
    """Check the file's header directly, since SQLite may write to a file that it merely opens."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    header = b""
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(100)
    if not header.startswith(b"SQLite format 3\0") or header[68:72] != _APPLICATION_ID:
        raise InputError(f"{path} is no checkpoint of Workbench, and is left as it is.", "Name another file.")
    if (version := int.from_bytes(header[60:64])) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this Workbench reads up to {FORMAT_VERSION}.",
            "Upgrade Workbench, or name another file.",
        )
