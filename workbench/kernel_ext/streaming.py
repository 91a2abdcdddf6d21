"""Stream a reply into the running cell or the terminal."""

import time

from workbench.api.deployment import Deployment
from workbench.api.reply import Reply, summary
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.kernel_ext.output import Interrupted
from workbench.render.live import LiveOutput
from workbench.render.page import in_notebook, printable
from workbench.render.reply import reply_bundle, reply_text, with_copy_buttons
from workbench.types.events import Finished, rounds_of

_INTERVAL_S = 0.08
_REFUSAL_S = 2


def stream_into_cell(
    tool_loop: ToolLoop, deployment: Deployment, note: str, *, can_copy_code: bool = False
) -> Reply:
    """Start a reply, show it, run its tools on this thread, and return it. `note` goes below it."""
    events = tool_loop.events
    view = _Cell(tool_loop, note, can_copy_code) if in_notebook() else _Terminal(tool_loop, note)
    try:
        tool_loop.start()
        if deployment.state == "ready":
            events.read(0, _REFUSAL_S)  # a refusal needs no output beside its error
        while not events.ended:
            started, is_due = time.perf_counter(), tool_loop.is_due
            doing = "running…" if is_due else "writing…" if events.read(1, 0) else "reading the prompt…"
            view.paint(deployment.wait_note or doing)
            if is_due:
                tool_loop.advance()
            else:  # a long reply takes a while to render, which must not take a core from the model
                time.sleep(max(_INTERVAL_S, 5 * (time.perf_counter() - started)))
        (reply := tool_loop.stream().reply)._note = note
        return reply
    except KeyboardInterrupt:
        tool_loop.close()
        raise Interrupted(tool_loop.stream().reply if _is_finished(tool_loop) else None) from None
    finally:
        tool_loop.close()
        view.close()


def _is_finished(tool_loop: ToolLoop) -> bool:
    return tool_loop.events.ended and isinstance(tool_loop.events.read(0)[-1], Finished)


class _Cell:
    """A _Cell redraws the reply in one notebook output."""

    def __init__(self, tool_loop: ToolLoop, note: str, can_copy_code: bool) -> None:
        self._tool_loop, self._note, self._output = tool_loop, note, LiveOutput()
        self._can_copy_code = can_copy_code

    def paint(self, footer: str, *, is_live: bool = True) -> None:
        rounds = rounds_of(self._tool_loop.events.read(0, 0), self._tool_loop.prepared.prefill)
        is_data = self._tool_loop.prepared.parse is not None
        footer = " · ".join(filter(None, (footer, self._note)))
        shown = reply_bundle(rounds, footer, is_data=is_data, is_live=is_live)
        self._output.show(with_copy_buttons(shown) if self._can_copy_code and not is_live else shown)

    def close(self) -> None:
        if _is_finished(self._tool_loop):
            reply = Reply(self._tool_loop.events.read(0))
            self.paint(summary(reply), is_live=False)
        elif self._output.is_shown:
            self.paint("incomplete", is_live=False)


class _Terminal:
    """A _Terminal prints the reply's new text as it arrives."""

    def __init__(self, tool_loop: ToolLoop, note: str) -> None:
        self._tool_loop, self._note, self._printed = tool_loop, note, ""

    def paint(self, _footer: str) -> None:
        text = reply_text(rounds_of(self._tool_loop.events.read(0, 0), self._tool_loop.prepared.prefill))
        print(printable(text.removeprefix(self._printed)), end="", flush=True)
        self._printed = text

    def close(self) -> None:
        self.paint("")
        print(printable(f"\n({self._note})") if self._note else "")
