"""Serve from a terminal: print a line for each call, and end in order on a signal."""

import os
import signal
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import workbench
from workbench.api import running
from workbench.render.page import printable
from workbench.server import serving
from workbench.server.endpoint import Endpoint
from workbench.server.traffic.call import Call
from workbench.server.traffic.views import terminal_line
from workbench.types.errors import UnavailableError

DRAIN_S = 20  # Kubernetes kills a process 30 s after its SIGTERM
_TICK_S = 0.1
_MAX_UNPRINTED = 10_000


def serve_until_stopped(settings: dict[str, Any], source: str | None, options: dict[str, Any]) -> None:
    """Serve a config, or else `source`. Raise UnavailableError once no model takes requests."""
    try:
        # The port comes first: finding it busy after minutes of loading would waste them.
        endpoint = workbench.serve(**settings)
        if source:
            workbench.launch(source, **options)
        served = running.deployments()
        for deployment in served:
            print(printable(workbench.get(deployment.name)._repr_mimebundle_()["text/plain"]))
        signals = _note_sigterm()
        print(f"Serving at {endpoint.url} (key: {endpoint._settings.key_place})", flush=True)
        printer = _Printer(endpoint)
        while not signals:
            if not any(deployment.takes_requests for deployment in served):
                raise UnavailableError(served[-1].problem or "The model was stopped.")
            time.sleep(_TICK_S)
        endpoint._stop(DRAIN_S)
        printer.close()
    finally:
        if left := serving.current():
            left.stop()


def _note_sigterm() -> list[int]:
    """Return a list that the first SIGTERM is added to. A second one interrupts."""
    signals: list[int] = []

    def note(number: int, _frame: object) -> None:
        signals.append(number)
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    signal.signal(signal.SIGTERM, note)
    return signals


class _Printer:
    """A _Printer prints calls and warnings from a thread, so that a full or closed pipe holds nothing up."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._is_closed = endpoint, False
        self._calls: deque[Call] = deque(endpoint._calls.all(), _MAX_UNPRINTED)
        endpoint._calls.listener = self._calls.append
        self._thread = threading.Thread(target=self._run, name="workbench-printer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join(1)

    def _run(self) -> None:
        printed, is_last = set[str](), False
        # It does not print: a blocked thread would hold the lock of sys.stdout at the exit.
        with suppress(OSError):
            while not is_last:
                time.sleep(_TICK_S)
                is_last, warnings = self._is_closed, self._endpoint.logs().splitlines()
                lines = [printable(line) for line in warnings if line not in printed]
                lines += [terminal_line(self._calls.popleft()) for _ in range(len(self._calls))]
                printed = set(warnings)
                for line in lines:
                    os.write(sys.stdout.fileno(), f"{line}\n".encode(errors="replace"))
