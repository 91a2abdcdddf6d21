"""What this machine has free right now."""

import json
import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.types.errors import LaunchError
from workbench.types.plan import Device, Hardware

_CGROUP = Path("/sys/fs/cgroup")
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, WSL

# Only torch knows which devices its build can use, and the kernel must not import it.
_PROBE = """
import json, torch
found = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    try:
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # full, or in another's exclusive use
        free = 0
    found.append([f"cuda:{index}", free, torch.cuda.get_device_capability(index)[0] >= 8])
if torch.backends.mps.is_available():
    found.append(["mps", torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)])
print(json.dumps(found))
"""


def detect(*, cpu_only: bool = False) -> Hardware:
    cpu = Device("cpu", _free_memory())
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    may_have_gpu = is_apple_silicon or any(Path(file).exists() for file in _GPU_DRIVER_FILES)
    return Hardware(cpu, _num_cores(), probe_accelerators(cpu) if may_have_gpu and not cpu_only else ())


def probe_accelerators(cpu: Device) -> tuple[Device, ...]:
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        last_line = probe.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"torch cannot list the GPUs ({last_line}).", "Repair it, or use --device cpu.")
    return tuple(
        Device(name, min(free, cpu.free_bytes) if name == "mps" else free, fast_bfloat16)
        for name, free, fast_bfloat16 in json.loads(probe.stdout.splitlines()[-1])
    )


def _free_memory() -> int:
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no container, or no limit
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return free


def _num_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
