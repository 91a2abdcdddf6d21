"""This module has engines as another package would add them, and a server that sends what it is told to."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

import workbench
from tests.support import ROOT, eventually
from workbench.engines.environments import is_importable


def need(name):
    """Skip the test if an optional engine is absent."""
    module = {"llama.cpp": "llama_cpp", "mlx": "mlx_lm", "bitsandbytes": "bitsandbytes", "ray": "ray"}.get(
        name
    )
    if (module and not is_importable(module)) or (
        name in ("llama-server", "ollama") and not shutil.which(name)
    ):
        import pytest  # Servers import this module too.

        pytest.skip(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, port, environment, route="health"):
    """Run a real server that listens on this port of loopback, and yield its address once it answers."""
    url, quiet = f"http://127.0.0.1:{port}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, start_new_session=True, **quiet) as server:

        def is_up():
            assert server.poll() is None, "the server has ended"
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/{route}", trust_env=False).is_success

        try:
            eventually(is_up, seconds=60)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def busy_gauges(model, num_at_once):
    """Return a server's gauges while it runs all the requests that it can, and one more waits."""
    options = {"max_tokens": 400, "ignore_eos": True}
    streams = [model._deployment.chat(f"Story {n}", options, origin="python") for n in range(num_at_once + 1)]
    try:
        snapshot = model._deployment.telemetry.snapshot
        return eventually(lambda: [g for g in snapshot().gauges if g.waiting and g.running == num_at_once])[
            -1
        ]
    finally:
        for stream in streams:
            stream.cancel()


def llama_server_command(path, port, num_slots=2, context=8192):
    sizes = ["--parallel", str(num_slots), "--ctx-size", str(num_slots * context)]
    return [
        "llama-server",
        "--model",
        str(path),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--metrics",
        *sizes,
    ]


class LlamaServer(workbench.ServerEngine):
    reads_gguf = True
    options = ("max_batch",)
    stages = {"loading model": "Reading the file"}  # noqa: RUF012

    def command(self, launch):
        return llama_server_command(launch.path, launch.port, launch.options.get("max_batch", 2))

    def environment(self, launch):
        return {"LLAMA_API_KEY": launch.api_key}


class Script(workbench.ServerEngine):
    """This server runs its engine_arg as Python, which may call serve()."""

    def command(self, launch):
        start = f"import sys; sys.path.append({str(ROOT)!r}); from tests.support.servers import scripted; "
        serve = f"serve = lambda: (server := scripted(port={launch.port}), server.__enter__(), server)[1:]; "
        return [sys.executable, "-c", start + serve + "exec(sys.argv[1])"]


class Installable(Script):
    module = "six"
    requirements = ("six",)


_ENTRIES = {
    "llama-server": f"{__name__}:LlamaServer",
    "script": f"{__name__}:Script",
    "installable": f"{__name__}:Installable",
    "broken": f"{__name__}:Gone",
}


def write_package(folder, name="some_engines", entries=_ENTRIES):
    """Write the metadata of a package that adds engines, and return `folder`, to be put on the path."""
    info = folder / f"{name}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    lines = [f"{engine} = {target}" for engine, target in entries.items()]
    (info / "entry_points.txt").write_text("\n".join(["[workbench.engines]", *lines]))
    return folder


def chunk(text=None, finish=None, **delta):
    return {"choices": [{"index": 0, "delta": {"content": text, **delta}, "finish_reason": finish}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pages = {"/health": "", "/v1/models": json.dumps({"data": self.server.models})} | self.server.pages
        self._send(200 if self.path in pages else 404, pages.get(self.path, ""))

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.server.refused in self.server.bodies[-1]:
            return self._send(400, "Not supported")
        events = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in self.server.events)
        is_fine = self.server.status == 200
        return self._send(self.server.status, "".join(f"data: {e}\r\n\r\n" if is_fine else e for e in events))

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def on_loopback(handler, port=0, **state):
    with ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
        vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def scripted(port=0, **card):
    """Set its `events`, `status`, `models`, `pages` and a `refused` field; read the `bodies` that it got."""
    models, events = [{"id": "org/scripted", **card}], [chunk("Hi", "stop"), "[DONE]"]
    return on_loopback(
        _Handler, port, models=models, events=events, pages={}, bodies=[], status=200, refused=None
    )
