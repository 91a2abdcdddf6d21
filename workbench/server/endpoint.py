"""The server's thread, and the handle to it."""

import json
import logging
import socket
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Literal

import uvicorn

from workbench.api import running
from workbench.render import cards
from workbench.render.page import Bundle
from workbench.server import listener
from workbench.server.answer import Answer
from workbench.server.app import make_app
from workbench.server.keys import resolve_key
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.options import ServeOptions, check_options

if TYPE_CHECKING:
    import openai

_UVICORN_LOGGERS = ("uvicorn.error", "uvicorn.access")
_MAX_LOG_LINES = 500


class Endpoint:
    """Serves every launched model, those launched later too, on one port."""

    def __init__(self, connection: socket.socket, host: str, api_key: str | None, key_place: str) -> None:
        address, self._port = connection.getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self._port}/v1"
        self.api_key = api_key
        self._host, self._key_place = host, key_place
        self._answers: set[Answer] = set()
        self._log: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        config = uvicorn.Config(
            make_app(api_key, self._answers),
            log_config=None,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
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

    def client(self) -> "openai.OpenAI":
        """An `openai` client that has this endpoint's address and key."""
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)  # a proxy has no business with local traffic
        return openai.OpenAI(base_url=self.url, api_key=self.api_key or "none", http_client=direct)

    def logs(self) -> str:
        """The server's latest warnings and errors."""
        return "\n".join(self._log)

    def stop(self) -> None:
        """Cancel open requests and free the port. The models keep running."""
        self._server.should_exit = True
        for answer in list(self._answers):
            answer.cancel()
        self._thread.join()

    def __repr__(self) -> str:
        return f"<Endpoint {self.url}: {self._status}>"

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        if self._status == "stopped":
            return cards.card(self.url, self._status, {}, [])
        names = [deployment.name for deployment in running.deployments() if deployment.takes_requests]
        facts = {"Models": ", ".join(names) or "none yet", "Key": self._key_place}
        notes = [] if listener.is_loopback(self._host) else [f"It listens on {self._host}, over plain HTTP."]
        example = json.dumps(names[-1] if names else "NAME")
        code = (
            "import workbench\nclient = workbench.serve().client()  # an openai.OpenAI that has the key\n"
            f"client.chat.completions.create(model={example}, messages=[...])"
        )
        return cards.card(self.url, self._status, facts, notes, code)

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
                self._server.run([connection])
        except Exception:
            logging.getLogger(_UVICORN_LOGGERS[0]).exception("The server crashed")
        finally:
            for name in _UVICORN_LOGGERS:
                logging.getLogger(name).removeFilter(divert)


_endpoint: Endpoint | None = None
_changing = threading.Lock()


def current() -> Endpoint | None:
    return _endpoint if _endpoint and _endpoint._status == "serving" else None


def serve(
    *,
    port: int | None = None,
    host: str | None = None,
    api_key: str | Literal[False] | None = None,
    **unknown: object,
) -> Endpoint:
    """Serve the launched models on an OpenAI-compatible endpoint, from a background thread.

    By default on 127.0.0.1, port 8000 or else a free one, with the key in WORKBENCH_API_KEY or else a
    stored one. `api_key=False` turns the key off, on loopback only. If an endpoint is running, it is
    returned; if an argument differs from its settings, it is restarted with that change.
    """
    global _endpoint
    given = {"port": port} | ({} if host is None else {"host": host})
    options = check_options(ServeOptions, given | unknown)
    with _changing:
        old = current()
        host = old._host if old and host is None else options.host
        port = old._port if old and not options.port else options.port
        key, key_place = (old.api_key, old._key_place) if old and api_key is None else resolve_key(api_key)
        if old and (old._host, old._port, old.api_key) == (host, port, key):
            return old
        if key is None and not listener.is_loopback(host):
            raise InputError(f"Serving on {host} needs a key.", "Only a loopback address may go without one.")
        if old and port == old._port:
            listener.bind(host, 0).close()  # a wrong host must not cost the running endpoint
            old.stop()
        connection = listener.bind(host, port)
        if old:
            old.stop()
        _endpoint = Endpoint(connection, host, key, key_place)
        return _endpoint
