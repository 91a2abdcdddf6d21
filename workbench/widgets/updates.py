"""Turn a panel's states into numbered updates, and keep the latest for pages that must ask for them."""

import threading
from collections import deque
from typing import Any

PanelState = dict[str, Any]
Update = dict[str, Any]

_NUM_KEPT = 16


class Updates:
    """Updates numbers the changes of a state. One thread adds states, and another may ask what it missed."""

    def __init__(self) -> None:
        self.state: PanelState = {}
        self._number = 0
        self._recent: deque[Update] = deque(maxlen=_NUM_KEPT)
        self._lock = threading.Lock()

    def add(self, state: PanelState, *, is_whole: bool) -> Update:
        """Return the update from the last state to this one. A whole one needs no earlier update."""
        with self._lock:
            changed = {key: value for key, value in state.items() if self.state.get(key, ...) != value}
            removed = [key for key in self.state if key not in state]
            self.state, self._number = state, self._number + 1
            self._recent.append({"number": self._number, "whole": False, "set": changed, "remove": removed})
            return self._whole() if is_whole else self._recent[-1]

    def since(self, number: int) -> list[Update]:
        """Return the updates that bring a page from `number` to the present. Zero stands for no state."""
        with self._lock:
            missed = [update for update in self._recent if update["number"] > number]
            if number == self._number or (number and len(missed) == self._number - number):
                return missed
            return [self._whole()]

    def _whole(self) -> Update:
        return {"number": self._number, "whole": True, "set": self.state, "remove": []}
