"""A table job's file."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pandas as pd
import pytest

import workbench
from tests.support import ROOT, scripted_engine
from tests.support.echo import answering
from workbench import WorkbenchError
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.checkpoint import TableCheckpoint

LABEL = """
import sys, workbench
model = workbench.launch(sys.argv[1], engine="scripted", in_kernel=True, device="cpu")
job = model.start_map(range(10_000), "{item}", max_tokens=2, checkpoint=sys.argv[2])
while job.num_done < 5_000:
    __import__("time").sleep(0.01)
print(job.num_done, flush=True)
job.wait()
"""


@pytest.fixture(scope="module")
def model(scripted_folder):
    model = workbench.launch(scripted_folder, name="stored", engine="scripted", in_kernel=True, device="cpu")
    yield model
    model.stop()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "étiquettes ?#.db"


def asked_by(model, data, file, template="<{item}>", answer=str.upper, **options):
    with answering(answer, asked := []):
        model.map(data, template, checkpoint=file, **options)
    return asked


def test_ten_thousand_rows_survive_kill_9(model, scripted_folder, file):
    with subprocess.Popen(
        [sys.executable, "-c", LABEL, scripted_folder, file], stdout=subprocess.PIPE
    ) as child:
        num_done = int(child.stdout.readline())
        child.kill()
    resumed = model.map(range(10_000), "{item}", max_tokens=2, checkpoint=file)
    assert num_done <= model.last_map._counts["reused"] < 10_000
    plain = model.map(range(0, 10_000, 7), "{item}", max_tokens=2)
    pd.testing.assert_frame_equal(resumed[::7].reset_index(drop=True), plain)
    assert resumed.answer.notna().all()
    assert resumed.answer.nunique() > 3


def test_only_what_is_missing_or_changed_is_computed(model, file):
    assert asked_by(model, ["a", "b"], file) == ["a", "b"]
    assert asked_by(model, ["c", "b", "a"], file) == ["c"]
    assert model.last_map.frame.answer.tolist() == ["C", "B", "A"]
    assert asked_by(model, ["a"], file, concurrency=1, temperature=0.0, max_tokens=512) == []
    assert asked_by(model, ["a"], file, "Now <{item}>") == ["a"]
    for option in (
        {"system": "S"},
        {"max_tokens": 9},
        {"choices": ["A"]},
        {"choices": ["A", "B"]},
        {"seed": 1},
    ):
        assert asked_by(model, ["a"], file, **option) == ["a"], option
    assert asked_by(model, ["a"], file) == []


def test_other_weights_are_asked_again(launch, folder, file):
    assert asked_by(launch(folder), ["a"], file) == ["a"]
    assert asked_by(launch(folder, name="other", max_batch=2), ["a"], file) == []
    assert asked_by(launch(folder, dtype="bfloat16"), ["a"], file) == ["a"]
    scripted_engine.save(folder, seed=1)
    assert asked_by(launch(folder), ["a"], file) == ["a"]


def test_failed_rows_and_those_that_the_context_cut_are_tried_again(launch, scripted_folder, file):
    small = launch(scripted_folder, context=64)
    asked_by(small, ["a", "boom", "long"], file, answer=lambda q: {"a": "A", "long": "x" * 99}[q])
    assert "end of the context" in small.last_map.frame.error[2]
    assert asked_by(small, ["a", "boom", "long"], file) == ["boom", "long"]


def test_probabilities_and_cut_answers_come_back_alike(model, file):
    for options in (
        {"choices": ["x", "y"], "probabilities": True},
        {"max_tokens": 2},
        {"temperature": 1, "max_tokens": 9},
    ):
        first = model.map(["a", "b", "a"], "{item}", checkpoint=file, **options)
        pd.testing.assert_frame_equal(first, model.map(["a", "b", "a"], "{item}", checkpoint=file, **options))
        assert model.last_map._counts["reused"] == 3


def _database(path, *statements):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(";".join(statements))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("id,label\n"), "is no checkpoint"),
        (
            lambda path: _database(path, "PRAGMA journal_mode=WAL", "CREATE TABLE answers (key)"),
            "is no checkpoint",
        ),
        (
            lambda path: (TableCheckpoint(str(path)).close(), _database(path, "PRAGMA user_version=2")),
            "version 2",
        ),
        (
            lambda path: (TableCheckpoint(str(path)).close(), path.write_bytes(path.read_bytes()[:200])),
            "damaged",
        ),
    ],
)
def test_a_file_that_is_not_ours_is_left_as_it_is(model, file, make, message):
    make(file)
    before = file.read_bytes(), sorted(file.parent.iterdir())
    with pytest.raises(WorkbenchError, match=message):
        model.map(["a"], "{item}", checkpoint=file)
    assert (file.read_bytes(), sorted(file.parent.iterdir())) == before


def test_a_folder_and_a_missing_one_are_refused_and_an_empty_file_is_new(model, tmp_path, file):
    for path, message in ((tmp_path, "is no checkpoint"), (tmp_path / "no" / "a.db", "Check its folder")):
        with pytest.raises(WorkbenchError, match=message):
            model.map(["a"], "{item}", checkpoint=path)
    file.touch()
    assert asked_by(model, ["a"], file) + asked_by(model, ["a"], file) == ["a"]


def test_a_full_disk_ends_the_job_and_the_next_run_stores_its_rows(model, file, monkeypatch):
    def put(_, answers):
        if answers:
            raise WorkbenchError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(TableCheckpoint, "put", put)
        with pytest.raises(WorkbenchError, match="disk is full"):
            asked_by(model, ["a"], file)
    assert asked_by(model, ["a"], file) + asked_by(model, ["a"], file) == []


def test_format_1_opens_with_its_keys(model, file, monkeypatch):
    """The model's part of a key names files of one machine, and is pinned below."""
    shutil.copy(ROOT / "tests/formats/checkpoint-1.db", file)
    monkeypatch.setattr(keys, "model_key", lambda _: "any")
    assert asked_by(model, ["a", "é"], file, system="Shout.") == []
    assert model.last_map.frame.answer.tolist() == ["A", "É"]
