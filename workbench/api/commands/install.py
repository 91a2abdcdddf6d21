"""`workbench.install` installs an engine without a restart of the kernel."""

from contextlib import closing

from workbench.api.commands import llama_cpp_build
from workbench.engines import environments, registry
from workbench.engines.specs.built_in import LLAMA_CPP
from workbench.engines.specs.spec import EngineSpec
from workbench.planning.machine import nvidia, versions
from workbench.render.progress import ProgressBar
from workbench.types.checking import refuse_unknown
from workbench.types.errors import InputError, LaunchError
from workbench.types.records import Progress


def installable() -> list[str]:
    return [*registry.names(), *environments.EXTRAS]


def install(engine: str, *, upgrade: bool = False, **unknown: object) -> None:
    """Install an engine or an optional extra. The next launch can use it, with no restart of the kernel.

    A server such as vLLM gets a virtual environment of its own. The others go into the kernel's environment.
    What is already installed is left alone, unless `upgrade` is set. llama.cpp comes in the build for
    this machine's GPU, and one that does not use the GPU is replaced.

    Args:
        engine: An engine such as "llama.cpp", "mlx", "vllm" or "sglang", or one of the extras "bitsandbytes",
            "compressed-tensors", "gptqmodel", "kernels", "modelscope", "ray" and "vision".
        upgrade: Take the newest version that fits, even if one is installed.

    Raises:
        WorkbenchError: The name is unknown, the engine's published build needs a GPU or a driver that this
            machine lacks, or the installer fails.
    """
    refuse_unknown(unknown, ["upgrade"])
    spec = None if engine in environments.EXTRAS else registry.find(engine)
    if not upgrade and _is_installed(engine, spec):
        print(f"{engine} is already installed.")
        return
    which, stale_before = None, versions.stale_imports()
    with closing(ProgressBar(engine)) as bar:
        if spec is LLAMA_CPP:
            which = llama_cpp_build.install(bar.show)
        else:
            _install(engine, spec, upgrade, bar)
    print(f"Installed {engine}: {which}" if which else f"Installed {engine}.")
    if stale := [line for line in versions.stale_imports() if line not in stale_before]:
        print(f"{'; '.join(stale)}. A launch needs no restart, but this kernel's own use of them may.")


def _is_installed(name: str, spec: EngineSpec | None) -> bool:
    if spec is None:
        return environments.has_extra(name)
    return bool(environments.interpreter(spec)) and (spec is not LLAMA_CPP or llama_cpp_build.is_suitable())


def _install(name: str, spec: EngineSpec | None, upgrade: bool, bar: ProgressBar) -> None:
    if spec:
        _check_installable(spec)
    requirements, problem = (spec.requirements, None) if spec else environments.extra_requirements(name)

    def show(line: str) -> None:
        bar.show(Progress("Installing", detail=line))

    if spec and spec.server:
        environments.install_apart(spec, upgrade, show)
    else:
        environments.install_here(requirements, upgrade, show)
    if problem:
        raise problem


def _check_installable(spec: EngineSpec) -> None:
    """Refuse a download of gigabytes that could not run here."""
    if not spec.requirements:
        raise InputError(f"{spec.name} names nothing to install.", "See the package that adds it.")
    if not (cuda := spec.published_cuda):
        return
    own_build = f"a build for this machine, and launch with: --engine {spec.name} --python PATH"
    if not (cards := nvidia.cards()):
        raise LaunchError(
            f"The published build of {spec.name} needs an NVIDIA GPU, and nvidia-smi finds none.",
            f"Install {own_build}",
        )
    if cards[0].cuda < cuda:
        raise LaunchError(
            f"The published build of {spec.name} needs CUDA {cuda}, and driver {cards[0].driver} runs only "
            f"CUDA {cards[0].cuda}.",
            f"Update the driver to {nvidia.first_driver(cuda)} or later. Or install {own_build}",
        )
    if all((card.capability or spec.min_capability) < spec.min_capability for card in cards):
        raise LaunchError(
            f"{spec.name} needs a GPU of compute capability {spec.min_capability / 10}, and the "
            f"{cards[0].name} is older.",
            "Use transformers or llama.cpp.",
        )
