"""Installing an engine, for real, from the package index."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import workbench
from tests.support import ROOT
from workbench.engines import environments, registry
from workbench.render.progress import ProgressBar

SCRIPT = """
import sys, workbench
from dataclasses import replace
from workbench.engines import registry
mlx = registry.BUILT_IN["mlx"]
registry.BUILT_IN["mlx"] = replace(mlx, module="inflection", requirements=("inflection",))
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
    spec, stages = registry.find("installable"), set()
    monkeypatch.setattr(ProgressBar, "show", lambda _, progress: stages.add(progress.stage))
    assert environments.interpreter(spec) == sys.executable
    workbench.install("installable", upgrade=True)
    python = environments.interpreter(spec)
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
    assert (packages / "inflection").is_dir()
