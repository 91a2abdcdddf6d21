"""`workbench.install` installs an engine without a restart of the kernel."""

from workbench.engines import environments, registry
from workbench.planning.machine import hardware
from workbench.render.progress import ProgressBar
from workbench.types.checking import refuse_unknown
from workbench.types.errors import InputError, LaunchError
from workbench.types.records import Progress


def installable() -> list[str]:
    return [*registry.names(), *environments.EXTRAS]


def install(engine: str, *, upgrade: bool = False, **unknown: object) -> None:
    """Install an engine or an optional extra. The next launch can use it, with no restart of the kernel.

    A server such as vLLM gets a virtual environment of its own. The others go into the kernel's environment.
    What is already installed is left alone, unless `upgrade` is set.

    Args:
        engine: An engine such as "llama.cpp", "mlx", "vllm" or "sglang", or one of the extras "bitsandbytes",
            "modelscope", "ray" and "vision".
        upgrade: Take the newest version that fits, even if one is installed.

    Raises:
        WorkbenchError: The name is unknown, the engine's published build needs a GPU that this machine lacks,
            or the installer fails.
    """
    refuse_unknown(unknown, ["upgrade"])
    spec = None if engine in environments.EXTRAS else registry.find(engine)
    if not upgrade and (environments.interpreter(spec) if spec else environments.has_extra(engine)):
        print(f"{engine} is already installed.")
        return
    if spec and not spec.requirements:
        raise InputError(f"{engine} names nothing to install.", "See the package that adds it.")
    if spec and spec.needs_gpu_to_install and not hardware.has_gpu_driver():
        raise LaunchError(
            f"The published build of {engine} needs a GPU, and this machine has no driver for one.",
            f"Build it for this machine, and launch with: --engine {engine} --python PATH",
        )
    requirements, problem = (spec.requirements, None) if spec else environments.extra_requirements(engine)
    bar = ProgressBar(engine)

    def show(line: str) -> None:
        bar.show(Progress("Installing", detail=line))

    try:
        if spec and spec.server:
            environments.install_apart(spec, upgrade, show)
        else:
            environments.install_here(requirements, upgrade, show)
    finally:
        bar.close()
    if problem:
        raise problem
    print(f"Installed {engine}.")
