"""Find packages that changed on disk after they were imported, and packages that contradict each other."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from workbench.engines.specs.spec import EngineSpec
from workbench.types.errors import LaunchError

# Modules, by the distributions that hold them.
PACKAGES = {
    "jupyter-llm-workbench": "workbench",
    "llama-cpp-python": "llama_cpp",
    "mlx": "mlx.core",
    "modelscope-hub": "modelscope_hub",
    **{
        name: name.replace("-", "_")
        for name in (
            *("torch", "torchvision", "torchaudio", "transformers", "tokenizers", "safetensors", "numpy"),
            *("huggingface-hub", "peft", "accelerate", "bitsandbytes", "mlx-lm", "flash-attn", "triton"),
            *("av", "pillow"),
            *("ipykernel", "ipywidgets", "anywidget", "jupyterlab", "fastapi", "pydantic", "openai"),
        )
    },
}
_SHARED = ("numpy", "transformers", "tokenizers", "huggingface-hub", "safetensors")


def installed(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def stale_imports(names: Iterable[str] = PACKAGES) -> list[str]:
    found = []
    for name in names:
        imported = getattr(sys.modules.get(PACKAGES[name]), "__version__", None)
        with suppress(InvalidVersion):  # a build's suffix is often in only one of the two
            if imported and (on_disk := installed(name)) and _release(imported) != _release(on_disk):
                found.append(f"{name} {imported} is imported, and {on_disk} is on disk")
    return found


def check_fresh(spec: EngineSpec) -> None:
    """Raise LaunchError if a library that the engine needs has changed on disk since it was imported.

    Half of the old version and half of the new one fail in any number of ways.
    """
    if stale := stale_imports([*spec.libraries, *_SHARED]):
        raise LaunchError(
            f"{'; '.join(stale)}.", "Restart the kernel, or leave out --in-kernel: a worker needs no restart."
        )


def conflicts() -> list[str]:
    found = []
    for name in PACKAGES:
        if not installed(name):
            continue
        for line in metadata.requires(name) or []:
            with suppress(InvalidRequirement, InvalidVersion):
                needed = Requirement(line)
                if needed.marker and not needed.marker.evaluate({"extra": ""}):
                    continue
                version = installed(needed.name)
                if version is None or not needed.specifier.contains(version, prereleases=True):
                    have = f"{version} is installed" if version else "it is missing"
                    found.append(
                        f"{name} {installed(name)} needs {needed.name}{needed.specifier}, and {have}"
                    )
    return found


def _release(version: object) -> tuple[int, ...]:
    return Version(str(version)).release
