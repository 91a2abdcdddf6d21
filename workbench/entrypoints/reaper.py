"""The reaper runs a command, and kills all its processes when it exits, on SIGTERM, or when the kernel dies.

Then it removes the command's private folder, if one is named.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from workbench.engines.child import REAPER_GRACE_S

_POLL_S = 0.2
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    parent_pid, folder, *command = sys.argv[1:]
    with suppress(AttributeError):  # on Linux, orphans become our children and so can still be found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop_signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_signals.append(number))
    try:
        server = subprocess.Popen(command)
        while server.poll() is None and not stop_signals and os.getppid() == int(parent_pid):
            time.sleep(_POLL_S)
        descendants = psutil.Process().children(recursive=True)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(REAPER_GRACE_S)
        _kill([*descendants, *psutil.Process().children(recursive=True)])
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if (status := server.wait()) < 0:  # end as it did
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
