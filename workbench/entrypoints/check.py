"""This process runs the checks of `workbench.check`, and prints a line before and after each."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from workbench.api.commands.check import DEVICE_CHECK, CheckResult
from workbench.engines.diagnosis import is_fatal
from workbench.engines.worker.parent_watch import end_group, end_with_parent
from workbench.types.errors import WorkbenchError, innermost


def main() -> None:
    parent_pid, asked, folder, *done = sys.argv[1:]
    threading.Thread(target=end_with_parent, args=(int(parent_pid),), daemon=True).start()
    from workbench.device_checks.suite import checks_for, find_device

    try:
        device = find_device(asked or None)
    except WorkbenchError as error:
        CheckResult(DEVICE_CHECK, "failed", str(error)).announce()
    else:
        CheckResult(DEVICE_CHECK, "passed", device).announce()
        checks = {name: check for name, check in checks_for(device, Path(folder)).items() if name not in done}
        for name in checks:
            CheckResult(name, "waiting").announce()
        for name, check in checks.items():
            if not _run(name, check):
                break
    end_group()


def _run(name: str, check: Callable[[], str]) -> bool:
    """Run one check, and return whether this process is fit to run another."""
    from workbench.device_checks.target import CheckFailedError, CheckSkippedError

    CheckResult(name, "running").announce()
    started, is_fit = time.monotonic(), True
    try:
        result = CheckResult(name, "passed", check())
    except CheckSkippedError as reason:
        result = CheckResult(name, "skipped", str(reason))
    except (CheckFailedError, WorkbenchError) as error:
        result, is_fit = CheckResult(name, "failed", str(error)), not is_fatal(error)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        result, is_fit = CheckResult(name, "failed", f"{innermost(error)} ({where})"), not is_fatal(error)
    replace(result, seconds=time.monotonic() - started).announce()
    return is_fit
