"""Install the build of llama-cpp-python that suits this machine: its author's wheel, or one from source."""

import ctypes.util
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

from workbench.engines import environments, wheels
from workbench.engines.specs.built_in import LLAMA_CPP
from workbench.planning.machine import hardware, nvidia
from workbench.types.errors import LaunchError
from workbench.types.records import Progress

_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_HOME = "/usr/local/cuda"
_CUDA_WHEELS = {13: ("cu130", "cu132"), 12: ("cu124", "cu125", "cu123", "cu122", "cu121"), 11: ("cu118",)}
_CAPABILITIES = {13: range(75, 1000), 12: range(60, 1000), 11: range(60, 90)}  # that those wheels cover
_BUILD_STEP = re.compile(r"\[ *(\d+)(?:/(\d+)|%)\]")  # as ninja and make count
OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Build:
    """A Build is llama.cpp for one kind of device."""

    device: str
    wheels: tuple[str, ...]  # the folders of the author's index that may have it, best first
    cmake_args: str = ""
    compilers: tuple[str, ...] = ()  # building it takes one of these, beside a C++ compiler


_FOR_CPU = Build("the CPU", ("cpu",))


def suitable_build() -> Build:
    if hardware.is_apple_silicon():
        return Build("Metal", ("metal",), "-DGGML_METAL=on")
    if cards := nvidia.cards():
        capabilities = sorted({card.capability for card in cards if card.capability})
        majors = [
            major
            for major, covered in _CAPABILITIES.items()
            if major <= cards[0].cuda and all(capability in covered for capability in capabilities)
        ]
        runtime = ctypes.util.find_library("cudart") or ""  # a wheel may need its own version's
        majors.sort(key=lambda major: f".so.{major}" not in runtime)
        architectures = ";".join(map(str, capabilities)) or "native"
        return Build(
            "CUDA",
            tuple(name for major in majors for name in _CUDA_WHEELS[major]),
            f"-DGGML_CUDA=on -DCMAKE_CUDA_ARCHITECTURES={architectures}",
            (os.environ.get("CUDACXX", "nvcc"), f"{_CUDA_HOME}/bin/nvcc"),
        )
    if hardware.has_amd_driver():
        return Build("ROCm", ("rocm72",), "-DGGML_HIP=on", ("hipcc", "/opt/rocm/bin/hipcc"))
    return _FOR_CPU


def is_suitable() -> bool:
    """Return whether the installed build uses this machine's GPU, if that has one."""
    return (build := suitable_build()) is _FOR_CPU or _problem(build) is None


def install(on_progress: OnProgress) -> str:
    """Install llama.cpp, and return the words that say which build it is."""
    if "GGML_" in (flags := os.environ.get("CMAKE_ARGS", "")):  # conda's compilers set others there
        return _compile(Build(f"CMAKE_ARGS={flags}", ()), on_progress)
    build, problems = suitable_build(), list[str]()
    if words := _install_wheel(build, problems, on_progress):
        return words
    why = f"{problems[0] if problems else f'Its author has no wheel for {build.device} that fits here'}."
    if not build.compilers or any(map(shutil.which, build.compilers)):
        return f"{_compile(build, on_progress)} {why}"
    lack = f"Building for {build.device} needs {build.compilers[0]}"
    remedy = f"Install the {build.device} toolkit, then run: %llm install llama.cpp"
    if environments.interpreter(LLAMA_CPP):
        raise LaunchError(f"{why} {lack}, so llama.cpp stays as it is.", remedy)
    words = _install_wheel(_FOR_CPU, [], on_progress) or _compile(_FOR_CPU, on_progress)
    return f"{words} It does not use the GPU. {why} {lack}. {remedy}"


def _install_wheel(build: Build, problems: list[str], on_progress: OnProgress) -> str | None:
    """Install the first wheel that works here. Each is tried in a folder, so none replaces a good build."""
    index = os.environ.get("WORKBENCH_LLAMA_CPP_INDEX", _INDEX).rstrip("/")
    tried = set()
    for name in build.wheels:
        if name[:4] in tried:  # another minor version of CUDA would fail alike
            continue
        on_progress(Progress("Looking for a wheel", detail=name))
        with tempfile.TemporaryDirectory() as folder:
            try:
                if not (url := wheels.find(f"{index}/{name}", Requirement(LLAMA_CPP.requirements[0]))):
                    continue
                wheel = wheels.download(url, Path(folder), on_progress)
            except LaunchError as error:
                problems.append(error.cause.removesuffix("."))
                return None
            tried.add(name[:4])
            unpacked = Path(folder, "unpacked")
            if problem := _unpack(wheel, unpacked, on_progress) or _problem(build, unpacked):
                problems.append(f"Its author's {name} wheel {problem}")
                continue
            environments.install_here((str(wheel),), False, _installing(on_progress), replacing=True)
            return f"its author's wheel for {build.device} ({name})."
    return None


def _unpack(wheel: Path, folder: Path, on_progress: OnProgress) -> str | None:
    """Unpack a wheel, and install what it needs to be imported from there. Return what is wrong with it."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return "is damaged"
    [found] = distributions(path=[str(folder)])
    if needed := tuple(line for line in found.requires or () if "extra ==" not in line):
        environments.install_here(needed, False, _installing(on_progress))
    return None


def _problem(build: Build, folder: Path | None = None) -> str | None:
    """Say what is wrong with the build in `folder`, or else with the installed one."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    if folder:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    try:
        found = hardware.probe(LLAMA_CPP, sys.executable, nvidia.cards(), environment)
    except LaunchError as error:
        return f"does not load ({error.detail or error.cause})"
    return None if found.devices or build is _FOR_CPU else "finds no GPU"


def _compile(build: Build, on_progress: OnProgress) -> str:
    if not any(map(shutil.which, (*os.environ.get("CXX", "").split()[:1], "c++", "g++", "clang++"))):
        raise LaunchError(
            "llama.cpp must be built from source here, which needs a C++ compiler.",
            "Install one: xcode-select --install on a Mac, or the package build-essential on Linux.",
        )
    progress = Progress(f"Building for {build.device}")

    def show(line: str) -> None:
        nonlocal progress
        if step := _BUILD_STEP.match(line):
            progress = Progress(progress.stage, int(step[1]), int(step[2] or 100))
        on_progress(Progress(progress.stage, progress.done, progress.total, detail=line))

    variables = {"CMAKE_ARGS": f"{os.environ.get('CMAKE_ARGS', '')} {build.cmake_args}".strip()}
    if build.device == "CUDA":
        variables["CUDACXX"] = next(filter(None, map(shutil.which, build.compilers)))
    environments.install_here(LLAMA_CPP.requirements, False, show, replacing=True, build_variables=variables)
    environments.install_here(LLAMA_CPP.requirements, False, _installing(on_progress))  # what it needs
    return f"built from source for {build.device}."


def _installing(on_progress: OnProgress) -> Callable[[str], None]:
    return lambda line: on_progress(Progress("Installing", detail=line))
