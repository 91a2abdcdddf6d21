"""ServePanel is how a notebook shows the endpoint."""

import threading
from collections.abc import Callable
from typing import Any

from workbench.render.page import Bundle
from workbench.types.errors import WorkbenchError, innermost
from workbench.widgets import assets
from workbench.widgets.panel import Panel
from workbench.widgets.updates import PanelState


class ServePanel(Panel):
    """A ServePanel shows the endpoint's address, its latest calls and example code.

    The key and the calls reach the page in a message, which no notebook saves. The key is never drawn.
    """

    _esm = assets.script("serving.js")
    _css = assets.styles("serving.css")
    _secret_keys = ("key", "calls", "selected", "replayed")

    def __init__(
        self,
        describe: Callable[[], PanelState],
        card: Callable[[], Bundle],
        details: Callable[[str], PanelState | None],
        replay: Callable[[str, str], str],
    ) -> None:
        """`details` describes the call with an id, and `replay` returns a model's new answer to it."""
        self._describe, self._card, self._details, self._replay = describe, card, details, replay
        self._selected: PanelState | None = None
        self._replayed: PanelState = {}
        super().__init__()

    def _build(self) -> PanelState:
        return self._describe() | {"selected": self._selected, "replayed": dict(self._replayed) or None}

    def _static(self) -> Bundle:
        return self._card()

    def _handle(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "select", "id": call_id}:
                self._selected, self._replayed = self._details(str(call_id)), {}
            case {"do": "replay", "id": str(call_id), "model": str(model)}:
                self._replayed = {"model": model, "answer": "", "error": "", "isRunning": True}
                arguments = (call_id, model, self._replayed)
                threading.Thread(
                    target=self._send_again, args=arguments, name="workbench-replay", daemon=True
                ).start()
            case _:
                super()._handle(command)

    def _send_again(self, call_id: str, model: str, shown: PanelState) -> None:
        try:
            shown["answer"] = self._replay(call_id, model)
        except Exception as error:
            shown["error"] = str(error) if isinstance(error, WorkbenchError) else innermost(error)
        shown["isRunning"] = False
