"""Append calls to a traffic log, from a thread. docs/traffic.md describes the format."""

import fcntl
import json
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

from workbench.api.inputs.files import users_file
from workbench.server.traffic.call import Call, decode
from workbench.types.errors import InputError
from workbench.types.interrupts import uninterrupted

VERSION = 1
MAX_PENDING_BYTES = 256 * 2**20
_LINE_START = b'{"version":'
_INTERVAL_S = 0.2
_RECORD_BYTES = 1024  # a call takes about this much besides its texts
_BATCH_BYTES = 2**20
_READ_BYTES = 2**16


def is_cut(line: bytes) -> bool:
    """Return whether a line is the start of one that a TrafficLog was writing."""
    is_ours = _LINE_START.startswith(line[: len(_LINE_START)])
    return is_ours and not line.endswith(b"\n") and not isinstance(decode(line), dict)


def check_log(given: str) -> Path:
    """Create a log's file, or make sure that an existing one is a log. Return its absolute path."""
    with users_file(given) as path:
        if path.is_file():
            with path.open("rb") as file:
                first = file.readline()
            line = decode(first)
            if not (is_cut(first) or (isinstance(line, dict) and "body" in line)):
                raise InputError(
                    f"{given} exists, and is not a traffic log.", "Choose another file.", option="log"
                )
            if isinstance(line, dict) and line.get("version", VERSION) != VERSION:
                raise InputError(
                    f"{given} is of another version of Workbench.", "Choose another file.", option="log"
                )
        _open(path).close()
        return path.absolute()


class TrafficLog:
    """A TrafficLog writes the calls that it is given. While it cannot, they wait in bounded memory."""

    def __init__(self, path: Path, report: Callable[[str], None]) -> None:
        self.path, self.problem = path, ""
        self._report = report
        self._pending: deque[Call] = deque()
        self._added_bytes = self._written_bytes = 0  # each is changed by one thread at a time
        self._num_lost = 0
        self._writing, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="workbench-traffic", daemon=True)
        self._thread.start()

    @property
    def notes(self) -> list[str]:
        lost = f"{self._num_lost:,} calls are missing from {self.path.name}." if self._num_lost else ""
        return list(filter(None, [self.problem, lost]))

    def add(self, call: Call) -> None:
        if self._added_bytes - self._written_bytes > MAX_PENDING_BYTES:
            self._num_lost += 1
            self._report(f"Calls are left out of {self.path}, because too many wait to be written.")
            return
        self._added_bytes += _size(call)
        self._pending.append(call)

    def flush(self) -> None:
        uninterrupted(self._write_pending)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self._pending:
            self._report(f"{len(self._pending):,} calls were never written to {self.path}.")

    def _run(self) -> None:
        while not self._closing.wait(_INTERVAL_S):
            self._write_pending()
        self._write_pending()

    def _write_pending(self) -> None:
        with self._writing:
            try:
                calls = deque(self._pending.copy())
                while calls:
                    self._write_batch(calls)
            except OSError as error:
                self.problem = (
                    f"The traffic log {self.path} cannot be written ({error.strerror}). "
                    "The serving goes on, and calls wait in memory until it can."
                )
                self._report(self.problem)

    def _write_batch(self, calls: deque[Call]) -> None:
        lines, num_bytes = [], 0
        while calls and num_bytes < _BATCH_BYTES:
            num_bytes += _size(calls[0])
            lines.append(_line_of(calls.popleft()))
            time.sleep(0)  # lets the server's thread have the interpreter
        _append(self.path, b"".join(lines))
        for _ in lines:
            self._pending.popleft()
        self._written_bytes += num_bytes
        self.problem = ""


def _size(call: Call) -> int:
    return call.num_bytes + _RECORD_BYTES


def _line_of(call: Call) -> bytes:
    fields = {
        "version": VERSION,
        "custom_id": call.id,
        "method": "POST",
        "url": call.route,
        "body": call.body,
        "time": datetime.fromtimestamp(call.time, UTC).isoformat(timespec="microseconds"),
        "latency_s": round(call.latency_s, 6),
        "model": call.model,
        "request_id": call.request_id,
        "status": call.status,
        "error": call.error,
        "response": call.response,
    }
    try:
        text = json.dumps(fields, separators=(",", ":"), allow_nan=False)
    except (ValueError, RecursionError):  # Python reads NaN, which other readers of the file would refuse
        texts = {"body": call.raw_body, "response": call.raw_response}
        as_text = {name: raw and raw.decode(errors="replace") for name, raw in texts.items()}
        text = json.dumps(fields | as_text, separators=(",", ":"))
    return text.encode() + b"\n"


def _open(path: Path) -> FileIO:
    file = FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))
    try:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            os.fchmod(file.fileno(), 0o600)
    except OSError:
        file.close()
        raise
    return file


def _append(path: Path, lines: bytes) -> None:
    """Add whole lines or nothing. The file is opened anew, since it may be rotated, or shared by kernels."""
    with _open(path) as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if is_regular:
            fcntl.flock(file, fcntl.LOCK_EX)
            _end_last_line(file)
        size, rest = os.fstat(file.fileno()).st_size, memoryview(lines)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            if is_regular:
                file.truncate(size)
            raise


def _end_last_line(file: FileIO) -> None:
    """Drop a line that a killed process left unfinished, and end any other that has no line break."""
    start = size = os.fstat(file.fileno()).st_size
    while start:
        length = min(start, _READ_BYTES)
        start -= length
        if (at := os.pread(file.fileno(), length, start).rfind(b"\n")) >= 0:
            start += at + 1
            break
    if start == size:
        return
    if is_cut(os.pread(file.fileno(), size - start, start)):
        file.truncate(start)
    else:
        file.write(b"\n")
