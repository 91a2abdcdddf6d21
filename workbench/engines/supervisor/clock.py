"""The supervisor reads the time and waits only through a Clock, so that a test can replace it."""

import threading
import time


class Clock:
    """This clock follows real time."""

    def now(self) -> float:
        """Return the seconds since some fixed moment."""
        return time.monotonic()

    def wait(self, event: threading.Event, seconds: float | None) -> bool:
        """Wait until `event` is set, or for `seconds` at most. Return whether it is set."""
        return event.wait(seconds)
