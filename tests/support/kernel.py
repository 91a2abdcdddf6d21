"""A real Jupyter kernel, and what a notebook would save of each cell."""

import ast
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

from tests.support import ROOT


@dataclass
class Result:
    outputs: list = field(default_factory=list)  # bundles, in their last state
    history: list = field(default_factory=list)  # every state that one had
    stdout: str = ""
    stderr: str = ""
    error: str = ""

    @property
    def text(self):
        return "\n".join(filter(None, (bundle.get("text/plain") for bundle in self.outputs)))


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(cwd=ROOT)

    def run(self, code, interrupt_when=None):
        result, shown = Result(), {}

        def collect(message):
            nonlocal interrupt_when
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
            elif kind == "error":
                result.error = "\n".join(content["traceback"])
            elif kind in ("display_data", "update_display_data", "execute_result"):
                key = content.get("transient", {}).get("display_id", len(result.history))
                shown[key] = content["data"]
                result.history.append(content["data"])
                if interrupt_when and interrupt_when(content["data"].get("text/plain", "")):
                    interrupt_when = None
                    self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=collect, timeout=200, stop_on_error=False)
        result.outputs = list(shown.values())
        return result

    def ok(self, code):
        result = self.run(code)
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
