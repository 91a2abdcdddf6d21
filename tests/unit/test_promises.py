"""What users' programs and files rely on."""

import codecs
import re

import pytest

import workbench
from tests.support import ROOT
from tests.support.surface import surface
from workbench.engines import environments, registry
from workbench.kernel_ext.commands import COMMANDS
from workbench.server.http import keys

FORMATS = ROOT / "tests" / "formats"
# They name a variable of the notebook, or choose among the functions behind one command.
ONLY_IN_A_MAGIC = {
    "into",
    "object",
    "api_key_from",
    "over",
    "background",
    "model",
    "compare",
    "chat",
    "cells",
    "requests",
}


def as_saved_by_an_editor(name):
    return codecs.BOM_UTF8 + (FORMATS / name).read_bytes().replace(b"{", b"{\r\n")


def test_the_public_surface_is_the_pinned_one():
    pinned, present = set((ROOT / "tests" / "surface.txt").read_text().splitlines()), set(surface())
    assert not pinned - present, "Users' programs may rely on these."
    assert not present - pinned, "If these are meant to be public, add them to tests/surface.txt."


@pytest.mark.parametrize("command", [name for name in COMMANDS if name in workbench.__all__ or name == "ask"])
def test_flags_and_python_arguments_have_the_same_names(command):
    functions = ["Model.ask", "Model.map", "compare"] if command == "ask" else [command]
    lines = [line for line in surface() if re.split("[ (]", line)[0] in functions]
    keywords = {line.split()[1][:-1] for line in lines if line.endswith("=")}
    positional = {name for line in lines if "(" in line for name in re.findall(r"\w+", line)}
    flags = {flag.name for flag in COMMANDS[command].flags}
    assert flags - keywords - positional <= ONLY_IN_A_MAGIC | ({"models"} if command == "bench" else set())
    # A cell would keep the key, and a table job refuses logprobs.
    assert keywords - flags == {"attach": {"api_key"}, "evaluate": {"logprobs"}}.get(command, set())


@pytest.mark.parametrize("read", [lambda name: (FORMATS / name).read_bytes(), as_saved_by_an_editor])
def test_a_stored_key_and_a_servers_environment_open(read, tmp_path, monkeypatch):
    (python := tmp_path / "Zoë 模型" / "bin" / "python").parent.mkdir(parents=True)
    python.touch()
    folder = python.parents[1]
    (folder / "api-key.json").write_bytes(read("api-key-1.json"))
    (folder / "workbench.json").write_bytes(read("environment-1.json"))
    monkeypatch.delenv(keys.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(keys, "key_file", lambda: folder / "api-key.json")
    monkeypatch.setattr(environments, "folder_of", lambda _: folder)
    assert keys.resolve_key(None)[0] == "wb-a-sample-that-opens-nothing"
    assert environments.interpreter(registry.find("vllm")) == str(python)


@pytest.mark.parametrize(
    ("call", "nearest"),
    [
        (lambda: workbench.install("mlx", upgade=True), "upgrade"),
        (lambda: workbench.dashboard(reqest=1), "request"),
        (lambda: workbench.Model.score(None, "Hi", promt=""), "prompt"),
        (lambda: workbench.Model.requests(None, text=True), "texts"),
    ],
)
def test_a_misspelt_argument_gets_the_nearest(call, nearest):
    with pytest.raises(workbench.WorkbenchError, match=f"Did you mean {nearest}"):
        call()
