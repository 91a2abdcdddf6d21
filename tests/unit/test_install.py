"""What `install` asks for, and what it refuses."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import workbench
from tests.support import ROOT
from workbench.engines import environments, registry
from workbench.planning.machine import nvidia


def test_vllm_is_not_downloaded_for_a_machine_that_cannot_run_it(monkeypatch):
    monkeypatch.setattr(nvidia, "cards", list)
    with pytest.raises(workbench.WorkbenchError, match="--engine vllm --python PATH"):
        workbench.install("vllm", upgrade=True)


def test_install_and_the_extras_ask_for_the_same_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [
        *project["dependencies"],
        *(item for extra in project["optional-dependencies"].values() for item in extra),
    ]
    wanted = {item for spec in registry.BUILT_IN.values() if spec.loader for item in spec.requirements}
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


def test_installing_on_colab_upgrades_nothing():
    lines = (ROOT / "tests" / "colab-pins.txt").read_text().splitlines()
    pins = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {
        canonicalize_name(each.name): each.specifier for each in map(Requirement, project["dependencies"])
    }
    assert [name for name in needed.keys() & pins.keys() if pins[name] not in needed[name]] == []
    absent, of_any_version = (
        {"httpx-sse", "llguidance", "mlx-lm", "msgspec", "tomli-w", "uv"},
        {"anyio", "filelock", "packaging"},
    )
    assert needed.keys() - pins.keys() == absent | of_any_version | {"torch"}
    assert "2.11.0" in needed["torch"]
