"""Installing an engine, for real, from the package index."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import workbench
from tests.support import ROOT
from workbench.engines import environments, registry
from workbench.planning.machine import hardware
from workbench.render.progress import ProgressBar

SCRIPT = """
import sys, workbench
from dataclasses import replace
from workbench.engines import registry
registry.BUILT_IN["mlx"] = replace(registry.BUILT_IN["mlx"], module="tomli_w", requirements=("tomli-w",))
from workbench.engines import environments
real = environments.is_importable
environments.is_importable = lambda module: module not in sys.argv[2:] and real(module)
def outcome():
    try:
        workbench.launch(sys.argv[1], engine="mlx")
    except workbench.WorkbenchError as error:
        return error
print(outcome())
workbench.install("mlx")
print(outcome())
"""


def test_a_server_gets_an_environment_of_its_own(plugins, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    kind, stages = registry.find("installable"), set()
    monkeypatch.setattr(ProgressBar, "show", lambda _, progress: stages.add(progress.stage))
    assert environments.interpreter(kind) == sys.executable
    workbench.install("installable", upgrade=True)
    python = environments.interpreter(kind)
    found = subprocess.check_output([python, "-c", "import six; print(six.__file__)"], text=True)
    assert (Path(found).is_relative_to(tmp_path), stages) == (True, {"Installing"})
    workbench.install("installable")
    assert capsys.readouterr().out == "Installed installable.\ninstallable is already installed.\n"


def test_a_failed_install_shows_why_and_does_not_count(plugins, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr("tests.support.servers.Installable.module", "not_here")
    monkeypatch.setattr("tests.support.servers.Installable.requirements", ("six==0.0.0.1",))
    with pytest.raises(workbench.WorkbenchError, match=r"(?s)installer exited .*six"):
        workbench.install("installable")
    assert environments.interpreter(registry.find("installable")) is None


@pytest.mark.parametrize("has_pip", [True, False])
def test_a_library_installed_here_is_found_without_a_restart(tmp_path, has_pip):
    """In a throwaway environment that sees our packages, with a small package in MLX's place."""
    venv.create(tmp_path / "env")
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    command = [tmp_path / "env/bin/python", "-c", SCRIPT, packages, *([] if has_pip else ["pip"])]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines[:2] == ["mlx is not installed. Run: %llm install mlx", "Installed mlx."]
    assert "has no config.json" in lines[2]  # the next thing that is wrong
    assert (packages / "tomli_w").is_dir()


def test_vllm_is_not_downloaded_for_a_machine_that_cannot_run_it(monkeypatch):
    monkeypatch.setattr(hardware, "has_gpu_driver", lambda: False)
    with pytest.raises(workbench.WorkbenchError, match="--engine vllm --python PATH"):
        workbench.install("vllm", upgrade=True)


def test_quantizing_without_the_library_names_the_command(launch, tiny_folder, monkeypatch):
    monkeypatch.setattr(environments, "has_extra", lambda _: False)
    with pytest.raises(workbench.WorkbenchError, match=r"%llm install bitsandbytes.*llama\.cpp"):
        launch(tiny_folder, quantize="8bit")


def test_install_and_the_extras_ask_for_the_same_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [
        *project["dependencies"],
        *(item for extra in project["optional-dependencies"].values() for item in extra),
    ]
    wanted = {item for kind in registry.BUILT_IN.values() if kind.loader for item in kind.requirements}
    wanted |= {item for extra in environments.EXTRAS.values() for item in extra.values()}
    assert wanted <= {item.partition(";")[0] for item in declared}


def test_the_vision_extra_leaves_torch_alone_and_adds_no_torchvision_that_would_break_it(monkeypatch):
    installed = []
    monkeypatch.setattr(environments, "is_importable", lambda module: False)
    monkeypatch.setattr(environments, "install_here", lambda names, *_: installed.append(names))
    monkeypatch.setattr(environments, "version", lambda _: "2.14.1")
    workbench.install("vision")
    monkeypatch.setattr(environments, "version", lambda _: "2.13.0+cpu")
    with pytest.raises(workbench.WorkbenchError, match="from the index that your torch came from"):
        workbench.install("vision")
    assert installed == [("torchvision>=0.24,<1", "av>=18.1.1,<20", "torch==2.14.1"), ("av>=18.1.1,<20",)]


def test_windows_is_told_where_to_go():
    script = "import sys; sys.platform = 'win32'; import workbench"
    said = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stderr
    assert "run Jupyter in WSL 2" in said.splitlines()[-1]
