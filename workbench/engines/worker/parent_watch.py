"""A child process ends with its parent."""

import os
import signal
import time
from collections.abc import Callable

_POLL_S = 0.25


def end_with_parent(parent_pid: int, meanwhile: Callable[[], None] = lambda: None) -> None:
    """Poll until the parent has died, calling `meanwhile` each time. Then kill this process group.

    The socket alone cannot show that the kernel died: a process that it forked keeps it open.
    """
    while os.getppid() == parent_pid:
        meanwhile()
        time.sleep(_POLL_S)
    end_group()


def end_group() -> None:
    """Kill this process and its group. There is nothing to save, and a library's own children must go too."""
    os.killpg(os.getpid(), signal.SIGKILL)
