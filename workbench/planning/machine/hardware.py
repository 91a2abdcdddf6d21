"""Detect the devices, cores and memory that this machine has free right now."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from workbench.engines.diagnosis import diagnose
from workbench.engines.specs.spec import EngineSpec
from workbench.planning.machine import limits
from workbench.types.errors import LaunchError
from workbench.types.plan import Device, Hardware

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, WSL


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def is_tuning_on() -> bool:
    return os.environ.get("WORKBENCH_TUNING") != "off"


def has_gpu_driver() -> bool:
    return any(Path(file).exists() for file in _GPU_DRIVER_FILES)


def detect(spec: EngineSpec, python: str, *, cpu_only: bool = False) -> Hardware:
    cpu = Device("cpu", _free_memory())
    has_own_driver = any(Path(file).exists() for file in spec.gpu_driver_files)
    should_probe = not cpu_only and (is_apple_silicon() or has_gpu_driver() or has_own_driver)
    accelerators = probe_accelerators(spec, python, cpu) if should_probe else ()
    return Hardware(cpu, _num_cores(), accelerators, packs_weights=platform.machine() == "x86_64")


def probe_accelerators(spec: EngineSpec, python: str, cpu: Device) -> tuple[Device, ...]:
    """List the GPUs that an engine can use, by running its probe in a subprocess."""
    probe = subprocess.run([python, "-P", "-c", spec.gpu_probe], capture_output=True, text=True, check=False)
    if probe.returncode:
        event = f"{spec.name} cannot list the GPUs"
        lines = probe.stderr.splitlines()
        raise diagnose(LaunchError, event, lines, spec.name, "Repair it, or use --device cpu.")
    return tuple(
        Device(name, min(free, cpu.free_bytes) if name == "mps" else free, *more)
        for name, free, *more in json.loads(probe.stdout.splitlines()[-1])
    )


def _free_memory() -> int:
    return min([psutil.virtual_memory().available, *limits.memory_left()])


def _num_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return min([cores, *limits.cores()])
