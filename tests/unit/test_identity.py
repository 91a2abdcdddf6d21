"""A model is known by the content of its files."""

import hashlib
import os
import shutil
import time

import pytest

from workbench.engines import identity
from workbench.types.plan import Checkpoint


@pytest.fixture(autouse=True)
def hashed(monkeypatch, tmp_path):
    """Weights count as large here. This lists the names of those that were read."""
    names, plain = [], identity._hash
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(identity, "SMALL_FILE_BYTES", 4)
    monkeypatch.setattr(identity, "_hash", lambda path: (names.append(path.name), plain(path))[1])
    return lambda: [name for name in names if name != "config.json"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_text("weights")
    return folder


def stamped(folder):
    files = {file.name: file for file in folder.iterdir()}
    return Checkpoint("m", str(folder), folder=str(folder), stamps=identity.stamps_of(files))


def test_a_large_file_is_hashed_only_when_needed_and_only_once(folder, hashed):
    launched = stamped(folder)
    assert identity.is_same(launched, stamped(folder))
    assert (identity.changed_file(launched), hashed()) == (None, [])
    assert identity.identity(launched) == identity.identity(stamped(folder))
    assert hashed() == ["model.safetensors"]


def test_a_known_model_may_be_touched_or_copied(folder, tmp_path):
    launched = stamped(folder)
    before = identity.identity(launched)
    os.utime(folder / "model.safetensors", (1, 1))
    assert identity.changed_file(launched) is None
    assert identity.is_same(launched, copy := stamped(shutil.copytree(folder, tmp_path / "copy")))
    assert identity.identity(copy) == before


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_file_that_has_changed_or_come_is_named(folder, name):
    launched = stamped(folder)
    for other in ("eval_results.json", "best_hyperparams.json", "eval_config.json", "prompt.jinja"):
        (folder / other).write_text("{}")
    assert identity.changed_file(launched) is None
    (folder / name).write_text("other")
    assert identity.changed_file(launched) == folder / name
    assert identity.identity(launched) != identity.identity(stamped(folder))


def test_the_hubs_cache_needs_no_hashing_unless_somebody_wrote_into_it(folder, tmp_path, hashed):
    (blobs := tmp_path / "blobs").mkdir()
    (blob := blobs / hashlib.sha256(b"weights").hexdigest()).write_text("weights")
    snapshot = shutil.copytree(folder, tmp_path / "snapshot", ignore=shutil.ignore_patterns("model.*"))
    (link := snapshot / "model.safetensors").symlink_to(blob)
    downloaded = identity.identity(stamped(snapshot))
    assert hashed() == []
    assert downloaded == identity.identity(stamped(folder))
    time.sleep(0.02)  # a file's times are coarser than the clock
    link.write_text("tuned")
    os.utime(blob, (1, 1))
    assert identity.identity(stamped(snapshot)) != downloaded
