"""An Endpoint runs the HTTP server on a thread, and is the user's handle to it."""

import asyncio
import errno
import logging
import math
import os
import reprlib
import socket
import textwrap
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import uvicorn

from workbench.api import running
from workbench.api.model import Model
from workbench.render import cards
from workbench.render.hosting import reach_note
from workbench.render.page import Bundle, in_notebook
from workbench.server.app import make_app
from workbench.server.card import snippets
from workbench.server.config import write_config
from workbench.server.http import listener
from workbench.server.http.tracker import RequestTracker
from workbench.server.settings import Settings
from workbench.server.traffic import replay, views
from workbench.server.traffic.call import Call
from workbench.server.traffic.log import TrafficLog
from workbench.server.traffic.reading import read_entries
from workbench.server.traffic.store import CallStore
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.event_loop import run_on_own_loop
from workbench.types.forks import check_owner
from workbench.types.hosts import connectable
from workbench.types.interrupts import Flag, uninterrupted

if TYPE_CHECKING:
    import openai
    import pandas as pd

    from workbench.widgets.serving import ServePanel

_UVICORN_LOGGERS = ("uvicorn.error", "uvicorn.access")
_MAX_LOG_LINES = 500
_MAX_LINE_CHARS = 400
_MAX_FETCHES = 32
_CLOSING_S = 2
_LISTED_CALLS = 50
_OUT_OF_FILES = (
    "New connections wait until others end: the process is near its limit on open files (ulimit -n)."
)


class Endpoint:
    """An Endpoint serves every launched model on one port, also those launched later.

    `workbench.serve` returns one. A notebook shows it as a panel with example code.

    Attributes:
        url: The base URL for clients, ending in "/v1".
        api_key: The key that clients must send, or None if it is turned off.
    """

    def __init__(self, connection: socket.socket, settings: Settings, calls: CallStore) -> None:
        address, self._port = connection.getsockname()[:2]
        address = connectable(address)
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self._port}/v1"
        self.api_key, self._settings, self._calls = settings.api_key, settings, calls
        self._tracker, self._owner_pid = RequestTracker(), os.getpid()
        self._panel: ServePanel | None = None
        self._log: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        self._start(connection)

    def _start(self, connection: socket.socket) -> None:
        self._fetching_threads = ThreadPoolExecutor(_MAX_FETCHES, "workbench-fetch")
        self._traffic_log = TrafficLog(self._settings.log, self._log_once) if self._settings.log else None
        config = uvicorn.Config(
            make_app(self._settings, self._tracker, self._fetching_threads, self._log_once, self._record),
            log_config=None,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_CLOSING_S,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._run, args=(connection,), name="workbench-http", daemon=True
        )
        self._thread.start()
        while self._thread.is_alive() and not self._server.started:
            time.sleep(0.005)
        if not self._server.started:
            raise WorkbenchError("The server did not start.", self.logs().rpartition("\n")[2])

    def _log_once(self, line: str) -> None:
        """Log a warning that each of an agent's requests would repeat."""
        line = textwrap.shorten(line[: 2 * _MAX_LINE_CHARS], _MAX_LINE_CHARS, placeholder="…")
        if not any(earlier.endswith(line) for earlier in self._log.copy()):
            self._log.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}")

    def _record(self, call: Call) -> None:
        self._calls.add(call)
        if self._traffic_log:
            self._traffic_log.add(call)

    def client(self) -> "openai.OpenAI":
        """Return an `openai.OpenAI` client that has this endpoint's address and key."""
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)  # a proxy has no business with local traffic
        return openai.OpenAI(base_url=self.url, api_key=self.api_key or "none", http_client=direct)

    def requests(self) -> "pd.DataFrame":
        """List the last 10,000 finished calls to the models' routes, refused ones too.

        Returns:
            A DataFrame with a row for each call, oldest first: `id` (as the client saw it), `request_id` (as
            in `Model.requests`), `time`, `route`, `model`, `status`, `error`, `body`, `response` and
            `latency_s`. A streamed response is put together. `body` and `response` are None if the model was
            launched with `record=False`, or if they have been dropped for newer ones.
        """
        self._catch_up()
        return views.calls_frame(self._calls.all())

    def replay(self, id: str, model: "str | Model | None" = None, **changes: object) -> dict[str, Any]:
        """Send a recorded call again, and wait for its whole response.

        Args:
            id: The call's `id` in `requests`, or in the endpoint's log.
            model: Another model to send it to, or its name.
            **changes: Fields of the body to set, such as `temperature=0`. None removes a field.

        Returns:
            The response's body.

        Raises:
            WorkbenchError: There is no such call, its body was not recorded, or the endpoint refuses it.

        Example:
            >>> failed = endpoint.requests().query("status >= 400")
            >>> endpoint.replay(failed["id"].iloc[-1], max_tokens=100)
        """
        route, body = self._find(id)
        if model is not None:
            changes["model"] = running.find(model).name
        return replay.send(
            self.url.removesuffix("/v1"), self.api_key, route, replay.changed_body(route, body, changes)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file from which `workbench.serve(config=path)` brings this service up again.

        It has the endpoint's settings, and each served model with its options and its commit. It has no key.

        Raises:
            WorkbenchError: A model was launched from an object, or the file cannot be written.
        """
        served = [deployment for deployment in running.deployments() if deployment.state != "failed"]
        write_config(path, self._settings, served)

    def _find(self, call_id: object) -> tuple[str, object]:
        """Return a call's route and body, from memory or else from the log."""
        self._catch_up()
        call = self._calls.find(call_id) if isinstance(call_id, str) else None
        if call and call.raw_body is not None:
            return call.route, call.body
        log = self._settings.log
        for entry in read_entries(log) if log and log.is_file() else ():
            if entry.id == call_id and entry.body is not None:
                return entry.route, entry.body
        if call:
            raise InputError(
                f"The body of {call.id} was not recorded.",
                "None is kept for a model with record=False, or of a call without the key. "
                "Old ones are dropped "
                "unless serve has a log.",
            )
        raise InputError(
            f"No recorded call has the id {reprlib.repr(call_id)}.", "endpoint.requests() lists them."
        )

    def _catch_up(self) -> None:
        """Wait until the calls whose answers have reached their clients are in the store and in the log."""
        check_owner(self._owner_pid, "The endpoint")
        has_turned = Flag()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(has_turned.set)
            has_turned.wait(_CLOSING_S)
        if self._traffic_log:
            self._traffic_log.flush()

    def logs(self) -> str:
        """Return the last 500 lines of the server's warnings and errors, and of what it left out."""
        return "\n".join(self._log.copy())

    def stop(self) -> None:
        """Cancel the open requests and free the port. The models keep running."""
        check_owner(self._owner_pid, "The endpoint")
        uninterrupted(self._stop)

    def _stop(self, drain_s: float = 0) -> None:
        """Take no more connections, give the open requests `drain_s` to finish, and cancel the rest."""
        self._server.config.timeout_graceful_shutdown = math.ceil(drain_s + _CLOSING_S)
        self._server.should_exit = True
        self._thread.join(drain_s)
        self._tracker.cancel_all()
        self._thread.join()

    def __repr__(self) -> str:
        return f"<Endpoint {self.url}: {self._status}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if not in_notebook():
            display(self._card(), raw=True)
            return
        from workbench.widgets.serving import ServePanel

        self._panel = self._panel or ServePanel(
            self._describe, lambda: self._card("saved"), self._details, self._replayed
        )
        display(self._panel)

    def _details(self, call_id: str) -> dict[str, Any] | None:
        return views.details_of(call) if (call := self._calls.find(call_id)) else None

    def _replayed(self, call_id: str, model: str) -> str:
        return views.answer_text(self.replay(call_id, model))

    def _card(self, status: str = "serving") -> Bundle:
        if (state := self._describe())["status"] == "stopped":
            return cards.card(self.url, "stopped", {}, [])
        facts = {"Models": state["served"], "Key": self._settings.key_place}
        facts |= {"Log": state["log"]} if state["log"] else {}
        return cards.card(self.url, status, facts, state["notes"], "\n\n".join(state["snippets"].values()))

    def _describe(self) -> dict[str, Any]:
        """Return the state that the panel and the card show."""
        served = [deployment for deployment in running.deployments() if deployment.takes_requests]
        names = [deployment.name for deployment in served]
        shown = max(reversed(served), key=lambda deployment: deployment.generates, default=None)
        statuses, is_serving = dict(self._tracker.statuses), self._status == "serving"
        num_refused = sum(count for status, count in statuses.items() if status >= 400)
        is_loopback = listener.resolves_to_loopback(self._settings.host)
        notes = list(
            filter(
                None, [reach_note(self._settings.host, is_loopback=is_loopback, has_key=bool(self.api_key))]
            )
        )
        notes += [f"Clients may have it fetch images from {host}." for host in self._settings.media_hosts]
        notes += self._traffic_log.notes if self._traffic_log else []
        return {
            "status": self._status,
            "names": names,
            "calls": [views.row_of(call) for call in reversed(self._calls.latest(_LISTED_CALLS))],
            "log": self._settings.log.name if self._settings.log else "",
            "url": self.url,
            "served": (", ".join(names) or "none yet") if is_serving else "none",
            "key": self.api_key if is_serving else None,
            "keyPlace": self._settings.key_place,
            "requests": {
                "open": self._tracker.num_open,
                "answered": sum(statuses.values()) - num_refused,
                "refused": num_refused,
            },
            "notes": notes + [f"Web pages of {origin} may call it." for origin in self._settings.origins],
            "snippets": snippets(
                self.url,
                shown.name if shown else "NAME",
                shown.info.task if shown and shown.info else "generate",
                has_key=self.api_key is not None,
            ),
        }

    @property
    def _status(self) -> str:
        return "serving" if self._thread.is_alive() else "stopped"

    def _run(self, connection: socket.socket) -> None:
        def divert(record: logging.LogRecord) -> bool:
            # Left alone, this thread's records would be printed into whichever cell is running.
            if record.thread == self._thread.ident:
                self._log.extend(logging.Formatter("%(asctime)s %(message)s").format(record).splitlines())
            return record.thread != self._thread.ident

        for name in _UVICORN_LOGGERS:
            logging.getLogger(name).addFilter(divert)
        try:
            with connection:
                run_on_own_loop(self._serve(connection))
        except Exception:
            logging.getLogger(_UVICORN_LOGGERS[0]).exception("The server crashed")
        finally:
            for name in _UVICORN_LOGGERS:
                logging.getLogger(name).removeFilter(divert)
            self._fetching_threads.shutdown(wait=False, cancel_futures=True)
            if self._traffic_log:
                self._traffic_log.close()

    async def _serve(self, connection: socket.socket) -> None:
        def log(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            error, logger = context.get("exception"), logging.getLogger(_UVICORN_LOGGERS[0])
            if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
                logger.error(context["message"], exc_info=error)
            elif not (self._log and self._log[-1].endswith(_OUT_OF_FILES)):
                logger.warning(_OUT_OF_FILES)

        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(log)
        await self._server.serve([connection])
