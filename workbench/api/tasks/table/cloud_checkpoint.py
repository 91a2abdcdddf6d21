"""Keep a checkpoint on a mounted cloud drive, which uploads a file only once it is closed and left alone."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import platformdirs
import psutil

from workbench.api.inputs.files import users_file
from workbench.api.tasks.table.checkpoint import TableCheckpoint
from workbench.api.tasks.table.row_result import RowResult
from workbench.types.errors import InputError

UPLOAD_INTERVAL_S = 30


class CloudCheckpoint:
    """A CloudCheckpoint has the interface of a TableCheckpoint, and writes to its file only now and then.

    Until then the rows wait in a checkpoint on the local disk. After a crash, the next job sends them.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._file: TableCheckpoint | None = None
        self._timer: threading.Timer | None = None
        folder = platformdirs.user_cache_path("jupyter-llm-workbench") / "unsent-rows"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        start, is_new = hashlib.sha256(bytes(path)).hexdigest(), not path.exists()
        with self._open() as file:
            self.is_writable, self.has_rows_of_version_1 = file.is_writable, file.has_rows_of_version_1
            for left in folder.glob(f"{start}-*.db"):
                if self.is_writable and not psutil.pid_exists(int(left.stem.split("-")[1])):
                    with closing(TableCheckpoint(str(left))) as unsent:
                        file.put({} if is_new else unsent.all())  # the user has deleted it, to start anew
                    left.unlink()
        self._unsent_path = folder / f"{start}-{os.getpid()}-{uuid4().hex}.db"
        self._unsent = TableCheckpoint(str(self._unsent_path))

    def get(self, key: str) -> RowResult | None:
        with self._open() as file:
            return self._unsent.get(key) or file.get(key)

    def put(self, results: Mapping[str, RowResult]) -> None:
        with self._lock:
            self._unsent.put(results)
            self._upload_later()

    def remove(self, keys: Iterable[str]) -> None:
        with self._open() as file:
            self._unsent.remove(listed := list(keys))
            file.remove(listed)

    def probes(self, server: str) -> dict[str, Any]:
        with self._open() as file:
            return file.probes(server)

    def put_probe(self, server: str, version: str, replies: object) -> None:
        with self._open() as file:
            file.put_probe(server, version, replies)

    def close(self) -> None:
        with self._lock, closing(self._unsent):
            self._upload()
        self._unsent_path.unlink(missing_ok=True)

    @contextmanager
    def _open(self) -> Iterator[TableCheckpoint]:
        with self._lock:
            self._file = self._file or TableCheckpoint(str(self._path))
            self._upload_later()
            yield self._file

    def _upload_later(self) -> None:
        def upload() -> None:
            with suppress(InputError):  # the rows stay, and `close` reports what is still wrong
                self._upload()

        if self._timer is None:
            self._timer = threading.Timer(UPLOAD_INTERVAL_S, upload)
            self._timer.daemon = True
            self._timer.start()

    def _upload(self) -> None:
        """Write the waiting rows into the file, and close it."""
        with self._lock:
            try:
                if rows := self._unsent.all():
                    with self._open() as file:
                        file.put(rows)
                    self._unsent.remove(rows)
            finally:
                if self._timer:
                    self._timer.cancel()
                if self._file:
                    self._file.close()
                self._timer = self._file = None


AnyCheckpoint = TableCheckpoint | CloudCheckpoint


def open_checkpoint(given: str) -> AnyCheckpoint:
    with users_file(given) as path:
        place = path.resolve()
    return CloudCheckpoint(place) if _is_on_fuse(place) else TableCheckpoint(given)


def _is_on_fuse(path: Path) -> bool:
    """Return whether the path lies on a file system such as Colab's Drive, gcsfuse or rclone."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.partition(".")[0] == "fuse"
