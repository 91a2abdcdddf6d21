import os
import time
from pathlib import Path

import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def held_blocks(model):
    blocks = model._deployment.telemetry.snapshot().blocks
    return [index for index, block in blocks.items() if block.state != "idle"]


def command(panel, do, **fields):
    """Has a panel obey, as from a page, and returns the state that it then sends."""
    serial = panel._sent.get("obeyed", {}).get("test", -1) + 1
    panel._commands.put({"do": do, "page": "test", "serial": serial, **fields})
    eventually(lambda: panel._sent.get("obeyed", {}).get("test") == serial)
    return panel._sent
