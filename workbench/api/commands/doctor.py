"""`workbench.doctor` describes this installation, for a bug report."""

import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from workbench.api import running
from workbench.api.model import Model
from workbench.engines import environments, registry
from workbench.engines.diagnosis import diagnose
from workbench.engines.specs.built_in import TRANSFORMERS
from workbench.planning.machine import hardware, limits, nvidia, versions
from workbench.render.cards import engine_facts
from workbench.render.page import printable
from workbench.types.errors import LaunchError, WorkbenchError
from workbench.types.units import format_bytes

_SHOWN = (
    *(
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "PYTORCH_CUDA_ALLOC_CONF",
        "OMP_NUM_THREADS",
        "LD_PRELOAD",
    ),
    *(
        "HF_HOME",
        "HF_HUB_CACHE",
        "HF_HUB_OFFLINE",
        "MODELSCOPE_CACHE",
        "WORKBENCH_TUNING",
        "WORKBENCH_WATCHDOG",
    ),
)
_ONLY_NAMED = re.compile(r"(HF|VLLM|SGLANG|NCCL|MODELSCOPE|WORKBENCH|GGML)_\w+|HTTPS?_PROXY", re.IGNORECASE)
_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SECRET = re.compile(r"\b(hf_|sk-|wb-)[\w-]{16,}|(?<=://)[^/\s@]+(?=@)")
_IMPORT_S = 120


def doctor() -> str:
    """Describe this installation, for a bug report.

    Each installed engine is imported in a process of its own, which takes some seconds.

    Returns:
        A text that lists the hardware, engines, package versions and conflicts, stale imports, environment
        variables and running models. It holds no key and no prompt.
    """
    with ThreadPoolExecutor() as pool:
        engines = list(pool.map(_engine, registry.names()))
    sections = {
        "Hardware": _hardware(),
        "Engines": engines,
        "Packages": [_packages(sorted(versions.PACKAGES))],
        "Conflicts": versions.conflicts(),
        "Stale imports": [f"{line}: restart the kernel to use it here" for line in versions.stale_imports()],
        "Environment": [
            *(f"{name}={os.environ[name]}" for name in _SHOWN if name in os.environ),
            *(f"{name} is set" for name in sorted(os.environ.keys() - _SHOWN) if _ONLY_NAMED.fullmatch(name)),
        ],
        "Models": [_model(model) for model in running.models()],
    }
    lines = [_headline()]
    for title, entries in sections.items():
        lines += [f"{title}:", *(f"  {entry}" for entry in entries)] if entries else [f"{title}: none"]
    return printable(without_secrets("\n".join(lines)))


def machine_summary() -> list[str]:
    """Return the lines that name this machine, and the libraries that run its models."""
    return [_headline(), *_hardware(), _packages(["torch", "transformers", "triton", "mlx", "mlx-lm"])]


def _headline() -> str:
    own_version = sys.modules["workbench"].__version__
    return f"Workbench {own_version}, Python {platform.python_version()}, {platform.platform()}"


def _packages(names: list[str]) -> str:
    return ", ".join(f"{name} {version}" for name in names if (version := versions.installed(name)))


def _hardware() -> list[str]:
    machine = hardware.detect(TRANSFORMERS, sys.executable, cpu_only=True)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    is_limited = any(left <= machine.cpu.free_bytes for left in limits.memory_left())
    free = f"{format_bytes(machine.cpu.free_bytes)} free"
    if is_limited:
        free += " within its limit"
    return [f"cpu: {name}, {machine.num_cores} cores, {free}", *map(_gpu, nvidia.cards())]


def _gpu(card: nvidia.Card) -> str:
    facts = (
        card.name,
        card.capability and f"capability {card.capability / 10}",
        card.total_bytes and f"{format_bytes(card.free_bytes or 0)} of {format_bytes(card.total_bytes)} free",
        f"driver {card.driver}",
    )
    return f"gpu: {', '.join(str(fact) for fact in facts if fact)}"


def _engine(name: str) -> str:
    """Try to import an engine in a subprocess, and describe the outcome in one line."""
    try:
        spec = registry.find(name)
        if (python := environments.interpreter(spec)) is None:
            return f"{name}: not installed"
        if spec.module is None:
            return f"{name}: added by a package"
        name = (
            f"{name} {environments.version_of(spec, environments.locate(spec.module, python)) or ''}".strip()
        )
        command = [python, "-P", "-c", spec.import_check or f"import {spec.module}"]
        attempt = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_IMPORT_S, check=False
        )
        if attempt.returncode:
            raise diagnose(LaunchError, "It cannot be imported", attempt.stderr.splitlines(), spec.name, "")
        gpus = (machine := hardware.detect(spec, python)).accelerators
        devices = ", ".join(["cpu", *(f"{gpu.id} ({format_bytes(gpu.free_bytes)} free)" for gpu in gpus)])
        return f"{name}: imports, and finds {devices}" + (
            f". {machine.unused_gpu.message}" if machine.unused_gpu else ""
        )
    except WorkbenchError as error:
        return f"{name}: {error}"
    except subprocess.TimeoutExpired:
        return f"{name}: its import takes more than {_IMPORT_S} s"


def _model(model: Model) -> str:
    deployment = model._deployment
    facts = engine_facts(deployment.info).values() if deployment.info else ()
    return "; ".join(filter(None, [f"{model.name}: {deployment.state}", *facts, deployment.problem]))


def without_secrets(text: str) -> str:
    """Hide keys, passwords and the home folder, since an error's text can quote anything."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "[hidden]")
    home = str(Path.home())
    return _SECRET.sub("[hidden]", text.replace(f"{home}/", "~/") if home != "/" else text)
