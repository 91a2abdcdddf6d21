"""This module drives a real Jupyter kernel, and collects what a notebook would show below each cell."""

import ast
import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

from tests.support import ROOT

_CELL_TIMEOUT_S = 200


@dataclass
class Result:
    """A result holds one cell's outputs. A later update of one of its displays changes it."""

    outputs: list = field(default_factory=list)  # bundles, in their last state
    history: list = field(default_factory=list)  # every state that one had
    stdout: str = ""
    stderr: str = ""
    error: str = ""

    @property
    def text(self):
        return "\n".join(filter(None, (bundle.get("text/plain") for bundle in self.outputs)))

    @property
    def error_lines(self):
        return re.sub(r"\x1b\[\d+m", "", self.error).splitlines()


class Kernel:
    """This is a kernel in the repository's root. As a context manager, it shuts down at the end."""

    def __init__(self):
        self.manager, self.client = start_new_kernel(cwd=ROOT)
        self._results = {}  # by the id of the request that ran the cell
        self._displays = defaultdict(list)  # for each display id: the results that show it, and where

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, code, interrupt_when=None, cell_id=None):
        """Run a cell. It is interrupted once `interrupt_when` is true of the text of one of its outputs."""
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        request = self.client.session.msg(
            "execute_request", content, metadata={"cellId": cell_id} if cell_id else {}
        )
        self.client.shell_channel.send(request)
        request_id = request["msg_id"]
        result = self._results[request_id] = Result()
        deadline = time.monotonic() + _CELL_TIMEOUT_S
        while True:
            message = self.client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            self._deliver(message)
            if interrupt_when and result.history and interrupt_when(result.history[-1].get("text/plain", "")):
                interrupt_when = None
                self.manager.interrupt_kernel()
            if _parent_id(message) == request_id and message["content"].get("execution_state") == "idle":
                break
        while _parent_id(self.client.get_shell_msg(timeout=60)) != request_id:
            pass
        return result

    def ok(self, code, cell_id=None):
        result = self.run(code, cell_id=cell_id)
        assert not result.error, result.error
        return result

    def value(self, expression):
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stdout)

    def complete(self, code):
        content = self.client.complete(code, reply=True, timeout=60)["content"]
        return [code[: content["cursor_start"]] + match for match in content["matches"]]

    def restart(self, now=False):
        self.manager.restart_kernel(now=now)
        self.client.wait_for_ready(timeout=60)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def _deliver(self, message):
        """Give an update to the cells that made its display, and any other output to its own cell."""
        kind, content = message["msg_type"], message["content"]
        display_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            for owner, index in self._displays[display_id]:
                owner.outputs[index] = content["data"]
                owner.history.append(content["data"])
        elif result := self._results.get(_parent_id(message)):
            if kind == "stream":
                setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
            elif kind == "error":
                result.error = "\n".join(content["traceback"])
            elif kind in ("display_data", "execute_result"):
                if display_id:
                    self._displays[display_id].append((result, len(result.outputs)))
                result.outputs.append(content["data"])
                result.history.append(content["data"])


def _parent_id(message):
    return message["parent_header"].get("msg_id")
