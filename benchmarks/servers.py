"""Start a server on loopback for the length of a benchmark."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1"}


@contextmanager
def serving(command: list[str], environment: dict[str, str] | None = None) -> Iterator[str]:
    """Runs `command` with --host and --port added, and yields its URL once /v1/models answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=log,
            env=os.environ | _QUIET | (environment or {}),
            start_new_session=True,
        )
        try:
            while not _has_a_model(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} ended before it served:\n{log.read()}")
                time.sleep(0.5)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _has_a_model(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return bool(httpx.get(f"{url}/models", trust_env=False).raise_for_status().json()["data"])
    return False
