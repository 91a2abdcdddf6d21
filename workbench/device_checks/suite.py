"""List the checks that suit a device."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

from workbench.benchmarking.bench import bench
from workbench.device_checks import memory
from workbench.device_checks.equality import check_equality
from workbench.device_checks.fast_paths import check_parts, parts_for
from workbench.device_checks.models import KINDS, sized_model
from workbench.device_checks.target import Target
from workbench.engines import environments
from workbench.engines.specs.built_in import MLX, TRANSFORMERS
from workbench.planning.machine import hardware
from workbench.planning.sizing.devices import choose_devices
from workbench.types.options import DType, FastPath, LaunchOptions

STREAMS = (1, 16, 64)
Check = Callable[[], str]


def find_device(asked: str | None) -> str:
    """Return the device that a launch would take. Raise LaunchError if that would leave a GPU unused."""
    machine = hardware.detect(TRANSFORMERS, sys.executable, cpu_only=asked == "cpu")
    if machine.unused_gpu:
        raise machine.unused_gpu.error()
    return choose_devices(machine, LaunchOptions(device=asked), TRANSFORMERS)[0].id


def checks_for(device: str, folder: Path) -> dict[str, Check]:
    """Return the checks by name. A check returns what it found, and raises if it fails."""
    specs = [MLX, TRANSFORMERS] if device == "mps" and environments.interpreter(MLX) else [TRANSFORMERS]
    return {
        f"{spec.name}: {name}": check
        for spec in specs
        for name, check in _of_engine(Target(spec.name, device, folder)).items()
    }


def _of_engine(target: Target) -> dict[str, Check]:
    return {
        **{
            f"{kind} model equals the library in {dtype}": partial(check_equality, target, kind, dtype)
            for kind in KINDS
            for dtype in get_args(DType)
        },
        **(_of_fast_paths(target) if target.engine == TRANSFORMERS.name else {}),
        "memory is as planned": partial(memory.check_plan, target),
        "stop() frees the device": partial(memory.check_stop, target),
        "it recovers from a lack of memory": partial(memory.check_recovery, target),
        "speed": partial(_measure_speed, target),
    }


def _of_fast_paths(target: Target) -> dict[str, Check]:
    parts, dtype = parts_for(target.device), "float32" if target.device == "cpu" else "float16"
    checks = {
        f"{name} equals the library": partial(check_parts, target, needed, "windowed", dtype)
        for name, needed in parts.items()
    }
    return checks | {
        f"{kind} model equals the library with all of those": partial(
            check_parts, target, _usable(parts, kind), kind, dtype
        )
        for kind in KINDS
    }


def _usable(parts: dict[FastPath, tuple[FastPath, ...]], kind: str) -> tuple[FastPath, ...]:
    """Leave graphs out for experts: on most cards, the library asks the GPU which of them to run."""
    return tuple(part for part in parts if not (part == "cuda-graphs" and kind == "experts"))


def _measure_speed(target: Target) -> str:
    source, max_tokens = sized_model(target.device, target.folder), 8 if target.device == "cpu" else 64
    with target.launched(source, max_batch=max(STREAMS), context=256) as model:
        speeds = bench(model, concurrency=STREAMS, prompt_words=4, max_tokens=max_tokens).frame[
            "tokens_per_s"
        ]
        plan = model._deployment.plan
    figures = ", ".join(f"{speed:,.0f} at {streams}" for streams, speed in speeds.items())
    return f"tokens/s by streams: {figures} ({plan.num_parameters / 1e6:.0f}M parameters, {plan.dtype})"
