"""Which build of llama.cpp `install` takes, from a stand-in for its author's index on loopback."""

import io
import os
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

import workbench
from tests.support import servers
from tests.support.described_machines import write_nvidia_smi, write_program
from workbench.api.commands import llama_cpp_build
from workbench.engines import environments
from workbench.planning.machine import hardware
from workbench.render.progress import ProgressBar

PROBE = "import json, llama_cpp; print(json.dumps({'devices': llama_cpp.DEVICES}))"
GPU, CPU, BROKEN = (
    "DEVICES = [['cuda:0', 1]]",
    "DEVICES = []",
    "raise OSError('libcudart.so.13: cannot open')",
)


class Index(BaseHTTPRequestHandler):
    """`server.builds` has the code of each folder's wheel. Beside it lie wheels that must not be taken."""

    def do_GET(self):
        _, folder, _, name = self.path.split("/")
        self.send_response(self.server.status if folder in self.server.builds else 404)
        self.end_headers()
        if name:
            self.wfile.write(wheel_of(code, folder) if (code := self.server.builds[folder]) else b"damaged")
            return
        for end in (
            "0.3.2-py3-none-any",
            "0.3.40-py3-none-any",
            "0.3.41-cp27-none-win32",
            "0.4.0-py3-none-any",
        ):
            self.wfile.write(f'<a href="llama_cpp_python-{end}.whl#sha256=0">wheel</a>'.encode())

    def log_message(self, *_):
        pass


def wheel_of(code, folder):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
        wheel.writestr("llama_cpp/__init__.py", code)
        wheel.writestr(
            "llama_cpp_python-0.3.40.dist-info/METADATA", "Name: llama_cpp_python\nVersion: 0.3.40"
        )
        wheel.comment = folder.encode()
    return content.getvalue()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """This machine has a C++ compiler and no llama.cpp. Its installer only notes what it is asked for."""
    state = SimpleNamespace(installed=[], stages=[], python=None, programs=tmp_path)

    def run(command, on_line, variables=None):
        if command[-1].endswith(".whl"):
            with zipfile.ZipFile(command[-1]) as wheel:
                state.installed.append((Path(command[-1]).name.split("-")[1], wheel.comment.decode()))
        elif variables:
            assert {"--no-cache-dir", "--force-reinstall", "--no-binary=llama-cpp-python"} <= set(command)
            state.installed.append(variables["CMAKE_ARGS"])
            on_line("[12/48] Building CUDA object")

    write_program(tmp_path, "c++", "")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(environments, "_run", run)
    monkeypatch.setattr(environments, "interpreter", lambda _: state.python)
    monkeypatch.setitem(vars(llama_cpp_build.LLAMA_CPP), "gpu_probe", PROBE)
    monkeypatch.setattr(llama_cpp_build, "_CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(llama_cpp_build.ctypes.util, "find_library", lambda _: None)
    monkeypatch.setattr(ProgressBar, "show", lambda _, progress: state.stages.append(progress))
    with servers.on_loopback(Index, builds={}, status=200) as state.index:
        monkeypatch.setenv("WORKBENCH_LLAMA_CPP_INDEX", state.index.url.removesuffix("/v1"))
        yield state


def with_gpu(machine, capability=7.5, driver="580.82"):
    write_nvidia_smi(machine.programs, f"GPU-aa, {capability}, 15000, 15360, {driver}, A card")


@pytest.mark.parametrize(
    ("gpu", "runtime", "folder"),
    [
        (None, None, "cpu"),
        ("Mac", None, "metal"),
        ((7.5, "580.82"), None, "cu130"),
        ((7.5, "580.82"), "libcudart.so.12", "cu124"),  # as on Colab
        ((8.6, "535.183"), None, "cu124"),
        ((6.0, "580.82"), None, "cu124"),
        ((7.5, "470.10"), None, "cu118"),
    ],
)
def test_the_authors_wheel_for_this_machine_is_taken(machine, gpu, runtime, folder, monkeypatch, capsys):
    machine.index.builds |= dict.fromkeys(["metal", "cu118", "cu121", "cu124", "cu130"], GPU) | {"cpu": CPU}
    monkeypatch.setattr(hardware, "is_apple_silicon", lambda: gpu == "Mac")
    monkeypatch.setattr(llama_cpp_build.ctypes.util, "find_library", lambda _: runtime)
    if isinstance(gpu, tuple):
        with_gpu(machine, *gpu)
    workbench.install("llama.cpp")
    assert machine.installed == [("0.3.40", folder)]
    assert capsys.readouterr().out.endswith(f"({folder}).\n")


def test_a_wheel_that_does_not_load_is_never_installed(machine):
    with_gpu(machine)
    machine.index.builds |= {"cu130": BROKEN, "cu132": GPU, "cu125": GPU}
    workbench.install("llama.cpp")
    assert machine.installed == [("0.3.40", "cu125")]


@pytest.mark.parametrize(
    ("builds", "status", "why"),
    [
        ({}, 200, "no wheel for CUDA"),
        ({"cu130": None}, 200, "cu130 wheel is damaged"),
        ({"cu130": CPU}, 200, "cu130 wheel finds no GPU"),
        ({"cu130": GPU}, 503, "503"),
    ],
)
def test_without_a_wheel_it_is_built_for_the_card_with_progress(machine, builds, status, why, capsys):
    with_gpu(machine)
    write_program(machine.programs, "nvcc", "")
    machine.index.builds, machine.index.status = builds, status
    workbench.install("llama.cpp")
    assert machine.installed == ["-DGGML_CUDA=on -DCMAKE_CUDA_ARCHITECTURES=75"]
    assert ("Building for CUDA", 12, 48) in [(each.stage, each.done, each.total) for each in machine.stages]
    said = capsys.readouterr().out
    assert ("built from source for CUDA" in said, why in said) == (True, True)


@pytest.mark.parametrize(
    ("code", "upgrade", "is_replaced"), [(CPU, False, True), (GPU, False, False), (GPU, True, True)]
)
def test_an_installed_build_stays_only_if_it_uses_the_gpu(machine, monkeypatch, code, upgrade, is_replaced):
    with_gpu(machine)
    (machine.programs / "llama_cpp.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(machine.programs), prepend=os.pathsep)
    machine.python, machine.index.builds = "python", {"cu130": GPU}
    workbench.install("llama.cpp", upgrade=upgrade)
    assert bool(machine.installed) == is_replaced


def test_with_no_wheel_and_no_toolkit_it_says_that_the_gpu_stays_unused(machine, capsys):
    with_gpu(machine)
    machine.index.builds = {"cpu": CPU}
    workbench.install("llama.cpp")
    assert machine.installed == [("0.3.40", "cpu")]
    assert "It does not use the GPU" in capsys.readouterr().out
    machine.python = "python"
    with pytest.raises(workbench.WorkbenchError, match=r"needs nvcc, so llama\.cpp stays as it is"):
        workbench.install("llama.cpp", upgrade=True)


def test_the_users_own_flags_are_built_and_a_missing_compiler_is_named(machine, monkeypatch):
    machine.index.builds = {"cpu": CPU}
    for flags in ("-DCMAKE_AR=ar", "-DGGML_VULKAN=on"):
        monkeypatch.setenv("CMAKE_ARGS", flags)
        workbench.install("llama.cpp")
    assert machine.installed == [("0.3.40", "cpu"), "-DGGML_VULKAN=on"]
    (machine.programs / "c++").unlink()
    with pytest.raises(workbench.WorkbenchError, match=r"needs a C\+\+ compiler"):
        workbench.install("llama.cpp")


@pytest.mark.parametrize(
    ("gpu", "message"),
    [((8.6, "550.54"), "needs CUDA 13, and driver 550.54"), ((6.0, "580.82"), "capability 7.5")],
)
def test_a_server_is_not_downloaded_for_a_gpu_that_cannot_run_it(machine, gpu, message):
    with_gpu(machine, *gpu)
    for server in ("vllm", "sglang"):
        with pytest.raises(workbench.WorkbenchError, match=message):
            workbench.install(server)
