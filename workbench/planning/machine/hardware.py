"""What this machine has free right now."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from workbench.engines.diagnosis import diagnose
from workbench.planning.machine import limits
from workbench.types.errors import LaunchError
from workbench.types.plan import Device, Hardware

_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, WSL

# Only an engine's own library knows which devices its build can use, and the kernel must not import it.
_TORCH_PROBE = """
import json, torch
found = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError:  # full, or in another's exclusive use
        free, total = 0, None
    found.append([f"cuda:{index}", free, torch.cuda.get_device_capability(index)[0] >= 8, total])
if torch.backends.mps.is_available():
    found.append(["mps", torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)])
print(json.dumps(found))
"""
_MLX_PROBE = """
import json, mlx.core as mx
free = mx.device_info(mx.gpu)["max_recommended_working_set_size"] if mx.metal.is_available() else None
print(json.dumps([["mps", free, True, None]] if free else []))
"""
_LLAMA_CPP_PROBE = """
import ctypes as c, json, llama_cpp
llama_cpp.llama_backend_init()
ggml = llama_cpp.llama_cpp._lib
ggml.ggml_backend_dev_get.restype, ggml.ggml_backend_dev_name.restype = c.c_void_p, c.c_char_p
by_type = {}
for index in range(ggml.ggml_backend_dev_count()):
    device, free, total = c.c_void_p(ggml.ggml_backend_dev_get(c.c_size_t(index))), c.c_size_t(), c.c_size_t()
    ggml.ggml_backend_dev_memory(device, c.byref(free), c.byref(total))
    name = ggml.ggml_backend_dev_name(device).decode()
    same = by_type.setdefault(ggml.ggml_backend_dev_type(device), [])
    label = f"{'cuda' if 'CUDA' in name else 'gpu'}:{len(same)}"
    same.append(["mps" if name.startswith(("MTL", "Metal")) else label, free.value, False, total.value])
print(json.dumps(by_type.get(1) or by_type.get(2, [])))  # as it does: discrete GPUs, or else integrated
"""


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def is_tuning_on() -> bool:
    return os.environ.get("WORKBENCH_TUNING") != "off"


def has_gpu_driver() -> bool:
    return any(Path(file).exists() for file in _GPU_DRIVER_FILES)


def detect(engine: str, python: str, *, cpu_only: bool = False) -> Hardware:
    cpu = Device("cpu", _free_memory())
    has_vulkan = engine == "llama.cpp" and Path("/dev/dri").exists()
    should_probe = not cpu_only and (is_apple_silicon() or has_gpu_driver() or has_vulkan)
    accelerators = probe_accelerators(engine, python, cpu) if should_probe else ()
    return Hardware(cpu, _num_cores(), accelerators, packs_weights=platform.machine() == "x86_64")


def probe_accelerators(engine: str, python: str, cpu: Device) -> tuple[Device, ...]:
    code = {"llama.cpp": _LLAMA_CPP_PROBE, "mlx": _MLX_PROBE}.get(engine, _TORCH_PROBE)
    probe = subprocess.run([python, "-P", "-c", code], capture_output=True, text=True, check=False)
    if probe.returncode:
        event, lines = f"{engine} cannot list the GPUs", probe.stderr.splitlines()
        raise diagnose(LaunchError, event, lines, engine, "Repair it, or use --device cpu.")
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
