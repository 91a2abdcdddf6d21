"""Keep the engine off an adapter that TRL has switched on only to compute a reference.

With PEFT, DPO and GRPO turn the trained adapter off for a moment in each step.
"""

import sys
import time
import traceback

from torch import nn

from workbench.engines.runners.transformers.live.changes import all_modules, switches
from workbench.types.live_model import LiveModel

_POLL_S = 0.005
_MAX_WAIT_S = 120  # a reward function may switch adapters itself, and then wait for us over HTTP


class AdapterWatch:
    """An AdapterWatch holds the setting of PEFT's switches that counts as the object's own."""

    def __init__(self, live_model: LiveModel) -> None:
        self._live_model = live_model
        self._own: set[str] | None = None

    def wait(self) -> None:
        """Return once the switches are as before, or have changed outside of TRL's code."""
        deadline = time.monotonic() + _MAX_WAIT_S
        while (now := _read(self._live_model.base)) != self._own:
            is_settled = not _is_trl_running() and _read(self._live_model.base) == now
            if is_settled or time.monotonic() > deadline:
                self._own = now
                return
            time.sleep(_POLL_S)

    def is_own(self, view: nn.Module) -> bool:
        """Return whether a module view was made while the switches had their own setting."""
        return _read(view) == self._own


def _read(model: nn.Module) -> set[str]:
    return set(map(switches, all_modules(model)))


def _is_trl_running() -> bool:
    """Return whether some thread is in TRL's code, and is not asking one of our models from there."""
    if "trl" not in sys.modules:
        return False
    for innermost in sys._current_frames().values():
        names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost))
        packages = {name.partition(".")[0] for name in names}
        if "trl" in packages and "workbench" not in packages:
            return True
    return False
