"""This package holds what the test modules share. They never import each other."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from workbench.types.requests import EngineCommand

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ROOT = Path(__file__).parents[2]
VLLM_PYTHON = os.environ.get("WORKBENCH_VLLM_PYTHON")
LLAMA_CPP_SOURCE = os.environ.get("WORKBENCH_LLAMA_CPP_SOURCE")
LARGE_MODELS = os.environ.get("WORKBENCH_LARGE_MODELS")
HOSTILE = (
    "It costs $5 or $6. <script>alert(1)</script> <img src=x onerror=alert(2)> "
    "[a](javascript:alert(3)) ![b](http://127.0.0.1:9/b.png) **bold**"
)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def process_tree(pid):
    """Return the ids of a process and of all its descendants."""
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def held_blocks(model):
    blocks = model._deployment.telemetry.snapshot().blocks
    return [index for index, block in blocks.items() if block.state != "idle"]


@contextmanager
def arriving_together(model, count):
    """Pause until `count` more requests have arrived. A tiny model could otherwise finish the first early."""
    num_requests = len(model.requests()) + count
    model._deployment.send_command(EngineCommand.PAUSE)
    yield
    eventually(lambda: len(model.requests()) == num_requests)
    model._deployment.send_command(EngineCommand.RESUME)


def command(panel, do, **fields):
    """Send a panel a command as a page does, and return the state that it then sends."""
    serial = panel._updates.state.get("handled", {}).get("test", -1) + 1
    panel._commands.put({"do": do, "page": "test", "serial": serial, **fields})
    eventually(lambda: panel._updates.state.get("handled", {}).get("test") == serial)
    return panel._updates.state


def replica_states(model):
    return [replica.engine_status.state for replica in model._deployment.replicas]


def asked(model):
    """Return the records of a model's requests, without those of its self-tests."""
    requests = model.requests()
    return requests[requests.origin != "trial"]
