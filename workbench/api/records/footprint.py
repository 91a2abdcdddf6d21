"""Measure the memory that a running model takes right now."""

import shutil
import subprocess
from contextlib import suppress

import psutil

from workbench.api.deployment import Deployment

_QUERY = ("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")


def footprint(deployment: Deployment) -> tuple[int | None, int | None]:
    """Return the bytes that a model's processes take in main memory and on NVIDIA GPUs; None if unknown."""
    plan = deployment.plan
    if deployment.pids:
        with suppress(psutil.Error):
            processes = list(map(psutil.Process, deployment.pids))
            processes += [
                child for process in processes if plan.python for child in process.children(recursive=True)
            ]
            on_gpus = (
                _gpu_bytes({member.pid for member in processes}) if plan.device.startswith("cuda") else None
            )
            return sum(member.memory_info().rss for member in processes), on_gpus
    return None, None


def _gpu_bytes(pids: set[int]) -> int | None:
    """Ask nvidia-smi for these processes' memory. In a container it may use other ids, which gives None."""
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            rows = subprocess.run(
                [program, *_QUERY], capture_output=True, text=True, timeout=2, check=True
            ).stdout
            pairs = (row.split(",") for row in rows.splitlines())
            return sum(int(mebibytes) << 20 for pid, mebibytes in pairs if int(pid) in pids) or None
    return None
