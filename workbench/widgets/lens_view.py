"""A LensView computes the inspector's lens on a thread, and only for the tokens that are in view."""

import threading
from typing import Any, NamedTuple

from workbench.api.tasks.branches import Branch
from workbench.api.tasks.lens import Lens
from workbench.types.errors import WorkbenchError, innermost
from workbench.widgets.updates import PanelState

_COLUMNS = 10
_EMPTY: PanelState = {"lensTokens": None, "lensGrid": None, "lensAttention": None, "lensError": ""}


class _Choice(NamedTuple):
    """A _Choice is what the user wants to see. None leaves it to the view."""

    branch: Branch | None = None
    position: int | None = None
    layer: int | None = None
    head: int = 0


class LensView:
    """A LensView keeps showing its last result until the next is ready."""

    def __init__(self) -> None:
        self._wanted = self._done = _Choice()
        self._lens: Lens | None = None
        self._thread: threading.Thread | None = None
        self._shown = _EMPTY

    def choose(self, command: dict[str, Any]) -> None:
        given: dict[str, Any] = {
            name: max(0, command[name]) for name in _Choice._fields[1:] if isinstance(command.get(name), int)
        }
        self._wanted = self._wanted._replace(**given)

    def state(self, branch: Branch | None) -> PanelState:
        if branch is not self._wanted.branch and (branch is None or branch.ending):
            self._wanted = self._wanted._replace(branch=branch, position=None)
        is_busy = self._thread is not None and self._thread.is_alive()
        if self._wanted != self._done and not is_busy:
            self._thread = threading.Thread(
                target=self._work, args=(self._wanted,), name="workbench-lens", daemon=True
            )
            self._thread.start()
        return self._shown | {"lensBusy": self._wanted != self._done or bool(branch and not branch.ending)}

    def _work(self, choice: _Choice) -> None:
        try:
            if choice.branch is not self._done.branch:
                self._lens, self._shown = None, _EMPTY
            if choice.branch and not choice.branch.error:
                self._lens = self._lens or Lens(choice.branch)
                self._compute(self._lens, choice)
        except Exception as error:
            self._shown = self._shown | {
                "lensError": str(error) if isinstance(error, WorkbenchError) else innermost(error)
            }
        self._done = choice

    def _compute(self, lens: Lens, choice: _Choice) -> None:
        count, layers = len(lens.texts), lens.attending_layers
        position = max(
            0, min(count - 1, lens.num_prompt_tokens - 1 if choice.position is None else choice.position)
        )
        grid = self._shown["lensGrid"]
        if not (grid and grid["first"] <= position < grid["first"] + _COLUMNS):
            num_before = 1 if choice.position is None else _COLUMNS // 2  # at first, show the reply
            first = max(0, min(position - num_before, count - _COLUMNS))
            rows = [
                [
                    [[(text, round(share, 4)) for text, share in own.likeliest], round(own.of_next, 4)]
                    for own in layer
                ]
                for layer in lens.predictions(range(first, min(count, first + _COLUMNS)))
            ]
            grid = {"first": first, "rows": rows}
        tokens = {"texts": lens.texts, "layers": layers, "numHeads": lens.internals.num_heads}
        self._shown = self._shown | {
            "lensTokens": tokens,
            "lensGrid": grid,
            "lensPosition": position,
            "lensError": "",
        }
        if layers:
            layer = choice.layer if choice.layer in layers else layers[len(layers) // 2]
            head = min(choice.head, lens.internals.num_heads - 1)
            weights = [round(weight, 4) for weight in lens.attention(layer, head, position)]
            self._shown = self._shown | {"lensAttention": {"layer": layer, "head": head, "weights": weights}}
