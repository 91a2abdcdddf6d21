"""Keep each cell's source and text output, and the last error. Nothing leaves the kernel from here."""

import linecache
import re
import sys
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from workbench.types.errors import InputError

MAX_CELLS = 1000
KEPT_CHARS = 20_000  # of each end of an output
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"[^\n\r]*\r(?!\n)")  # as by a progress bar
_FIX = re.compile(r"^\s*(?:[\w.]+\s*=\s*)?%%?llm\s+fix\b", re.MULTILINE)


@dataclass
class Cell:
    """A Cell is one run of a cell. `key` is the same for each run of it."""

    source: str
    key: str
    number: int
    start: str = ""
    end: str = ""
    num_dropped: int = 0  # characters between the two
    displays: dict[object, str] = field(default_factory=dict)  # the last text of each one that is updated

    def add(self, text: str) -> None:
        room = KEPT_CHARS - len(self.start)
        self.start += text[:room]
        self.end += text[room:]
        if len(self.end) > 2 * KEPT_CHARS:
            self.num_dropped += len(self.end) - KEPT_CHARS
            self.end = self.end[-KEPT_CHARS:]

    @property
    def output(self) -> str:
        gap = f"\n[… {self.num_dropped:,} characters left out …]\n" if self.num_dropped else ""
        text = "\n".join([(self.start + gap + self.end).rstrip(), *self.displays.copy().values()])
        return _OVERWRITTEN.sub("", _ESCAPES.sub("", text)).strip("\n")


class CellHistory:
    """A CellHistory reads outputs from the kernel's own messages, since IPython 7 and 8 keep only results."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._cells = shell, OrderedDict[int, Cell]()
        self._by_message: OrderedDict[object, Cell] = OrderedDict()  # by the request that ran it
        self._session = getattr(getattr(shell, "kernel", None), "session", None)
        self.current = Cell("", "", 0)
        self.last_error: tuple[BaseException, str] | None = None  # with its cell's source
        if (error := getattr(sys, "last_value", None)) and not isinstance(error, KeyboardInterrupt):
            self.last_error = error, _source_of(error)

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before)
        self._shell.events.register("post_run_cell", self._after)
        if self._session:
            self._send = self._session.send
            self._session.send = self._read_and_send

    def stop(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        if self._session and self._session.send == self._read_and_send:
            self._session.send = self._send

    def find(self, number: int) -> tuple[Cell, bool]:
        """Return the cell with an execution count, and whether all its output was seen."""
        if number in self._cells and self._cells[number] is not self.current:
            return self._cells[number], self._session is not None
        sources = self._shell.history_manager.input_hist_raw
        if not 0 < number < len(sources) - 1:
            raise InputError(
                f"No earlier cell has the number {number}.",
                "It is the number in brackets beside a cell that has run.",
            )
        (cell := Cell(sources[number], "", number)).add(self._result_of(number))
        return cell, False

    def _result_of(self, number: int) -> str:
        results = self._shell.history_manager.output_hist
        return repr(results[number]) if number in results else ""

    def _before(self, info: Any) -> None:
        parent = self._shell.get_parent() if self._session else {}
        metadata = parent.get("metadata") or {}
        cell_id = metadata.get("cellId") or (metadata.get("colab") or {}).get("cell_id")
        key = f"id {cell_id}" if cell_id else f"source {info.raw_cell}"
        self.current = cell = Cell(info.raw_cell, key, len(self._shell.history_manager.input_hist_raw))
        if info.store_history:
            self._cells[cell.number] = self._by_message[parent.get("header", {}).get("msg_id")] = cell
        for kept in (self._cells, self._by_message):
            if len(kept) > MAX_CELLS:
                kept.popitem(last=False)

    def _after(self, result: Any) -> None:
        error = result and (result.error_before_exec or result.error_in_exec)
        if error and not isinstance(error, KeyboardInterrupt) and not _FIX.search(self.current.source):
            self.last_error = error, self.current.source or _source_of(error)
        if not self._session:
            self.current.add(self._result_of(self.current.number))

    def _read_and_send(
        self, stream: Any, message: Any, content: Any = None, parent: Any = None, *args: Any, **options: Any
    ) -> Any:
        with suppress(Exception):  # the kernel's messages must go out whatever they hold
            if isinstance(message, dict):
                self._read(message["header"]["msg_type"], message["content"], message["parent_header"])
            else:
                self._read(message, content, parent.get("header", parent))
        return self._send(stream, message, content, parent, *args, **options)

    def _read(self, kind: str, content: Any, parent_header: dict[str, Any]) -> None:
        if (cell := self._by_message.get(parent_header.get("msg_id"))) is None:
            return
        if kind == "stream":
            cell.add(content["text"])
        elif kind == "clear_output":
            cell.start, cell.end, cell.num_dropped, cell.displays = "", "", 0, {}
        elif kind == "error":
            cell.add(f"{content['ename']}: {content['evalue']}\n")
        elif kind in ("display_data", "update_display_data", "execute_result"):
            text, display_id = (
                content["data"].get("text/plain", ""),
                content.get("transient", {}).get("display_id"),
            )
            if display_id:
                cell.displays[display_id] = text[:KEPT_CHARS]
            else:
                cell.add(f"{text}\n")


def _source_of(error: BaseException) -> str:
    """Return the source of the cell that raised an error before the extension was loaded."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_name != "<module>":
        trace = trace.tb_next
    return "".join(linecache.getlines(trace.tb_frame.f_code.co_filename)) if trace else ""
