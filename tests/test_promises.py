"""What users' programs and files rely on."""

import codecs

import pytest

from tests.support import ROOT
from tests.support.surface import surface
from workbench.engines import registry
from workbench.planning import environments
from workbench.server import keys

FORMATS = ROOT / "tests" / "formats"


def as_saved_by_an_editor(name):
    return codecs.BOM_UTF8 + (FORMATS / name).read_bytes().replace(b"{", b"{\r\n")


def test_the_public_surface_is_the_pinned_one():
    pinned, present = set((ROOT / "tests" / "surface.txt").read_text().splitlines()), set(surface())
    assert not pinned - present, "Users' programs may rely on these."
    assert not present - pinned, "If these are meant to be public, add them to tests/surface.txt."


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
