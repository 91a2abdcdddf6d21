"""A table job's file."""

import errno
import hashlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pytest

import workbench
from tests.support import ROOT, eventually, scripted_engine, servers
from tests.support.byte_tokenizer import TEMPLATE
from tests.support.echo import answering
from workbench import WorkbenchError
from workbench.api.tasks.table import buffered_checkpoint, checkpoint_1, keys, server_check
from workbench.api.tasks.table.checkpoint import TableCheckpoint
from workbench.api.tasks.table.row_result import RowResult
from workbench.engines import identity
from workbench.types.options import LaunchOptions, Sampling
from workbench.types.requests import ChatRequest, CompletionRequest, Message

LABEL = """
import sys, workbench
model = workbench.launch(sys.argv[1], engine="scripted", in_kernel=True, device="cpu")
job = model.start_map(range(2_000), "{item}", max_tokens=2, checkpoint=sys.argv[2])
while job.num_done < 1_000:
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


@pytest.fixture
def large_files(monkeypatch, tmp_path):
    """Every file is stamped as weights are, and hashed only when that is needed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(identity, "SMALL_FILE_BYTES", 0)


def asked_by(model, data, file, template="<{item}>", answer=str.upper, **options):
    with answering(answer, asked := []):
        model.map(data, template, checkpoint=file, **options)
    return asked


def test_the_finished_rows_survive_kill_9(model, scripted_folder, file):
    with subprocess.Popen(
        [sys.executable, "-c", LABEL, scripted_folder, file], stdout=subprocess.PIPE
    ) as child:
        num_done = int(child.stdout.readline())
        child.kill()
    resumed = model.map(range(2_000), "{item}", max_tokens=2, checkpoint=file)
    assert num_done <= model.last_map._results.counts["reused"] < 2_000
    plain = model.map(range(0, 2_000, 7), "{item}", max_tokens=2)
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
        {"stop": "x"},
        {"chat_template_kwargs": {"a": 1}},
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
        assert model.last_map._results.counts["reused"] == 3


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
            lambda path: (TableCheckpoint(str(path)).close(), _database(path, "PRAGMA user_version=3")),
            "version 3",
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


def test_a_higher_limit_computes_only_the_rows_that_were_cut(model, file):
    rows = ["a", "long one"]
    assert asked_by(model, rows, file, max_tokens=4) == rows
    assert asked_by(model, rows, file, max_tokens=4) == []
    assert asked_by(model, rows, file, max_tokens=20) == ["long one"]
    assert asked_by(model, rows, file, max_tokens=6) == ["long one"]
    assert model.last_map.frame.answer.tolist() == ["A", "LONG O"]
    assert asked_by(model, rows, file, max_tokens=9) == []


def test_a_model_is_known_by_its_content(launch, folder, file, tmp_path, large_files):
    assert asked_by(launch(folder), ["a"], file) == ["a"]
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "trainer_state.json").write_text("{}")
    assert asked_by(launch(copy), ["a"], file) == []

    times = (weights := folder / "model.safetensors").stat()
    scripted_engine.save(folder, seed=1)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert asked_by(launch(folder), ["a"], file) == ["a"]


def test_a_running_models_rows_are_not_stored_for_the_files_that_replaced_it(
    launch, folder, file, large_files
):
    first = launch(folder, name="first")
    scripted_engine.save(folder, seed=1)
    assert asked_by(first, ["a"], file) + asked_by(first, ["a"], file) == ["a"]
    assert asked_by(launch(folder, name="second"), ["a"], file) == ["a"]


def test_two_jobs_may_create_one_file_at_once(model, file):
    with ThreadPoolExecutor(4) as pool:
        jobs = list(
            pool.map(lambda row: model.start_map([row], "{item}", max_tokens=1, checkpoint=file), "abcd")
        )
    assert all(job.wait().answer.notna().all() for job in jobs)


KEYED = {
    ChatRequest: "sampling constraint echo generate messages tools tool_choice tool_name parallel_tool_calls "
    "chat_template_kwargs reasoning_effort reasoning_budget prefill adapter capture steering "
    "has_tempered_logprobs",
    CompletionRequest: "sampling constraint echo generate prompt suffix add_special_tokens score_from "
    "plain_spans media_chat adapter capture steering has_tempered_logprobs",
    Sampling: "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty "
    "logit_bias seed stop logprobs ignore_eos min_tokens stop_token_ids",
    Message: "role content name tool_calls tool_call_id reasoning",
    LaunchOptions: "engine_arg trust_remote_code tool_format processor_kwargs max_frames",
}


@pytest.mark.parametrize("kind", KEYED)
def test_every_field_is_in_a_rows_key_or_is_exempt_by_name(kind):
    """For a new field, decide: add it above if it can change an answer, and else to `keys.EXEMPT`."""
    assert sorted([*KEYED[kind].split(), *keys.EXEMPT[kind]]) == sorted(kind.__struct_fields__)
    record = kind(**dict.fromkeys(kind.__struct_fields__, "set"))
    assert sorted(keys._keyed(record)) == sorted(KEYED[kind].split())


def test_format_2_opens_with_its_keys(launch, folder, file):
    shutil.copy(ROOT / "tests/formats/checkpoint-2.db", file)
    assert asked_by(model := launch(folder), ["a", "é", "cut off"], file, system="Shout.", max_tokens=4) == []
    assert model.last_map.frame.answer.tolist() == ["A", "É", "CUT "]


@pytest.mark.parametrize("is_writable", [True, False])
def test_format_1_opens_with_its_keys(model, file, monkeypatch, is_writable):
    """The model's part of such a key names files of one machine, and is pinned below."""
    before = shutil.copy(ROOT / "tests/formats/checkpoint-1.db", file).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_1, "model_key", lambda _: "any")
        patch.setattr(os, "access", lambda *_: is_writable)
        assert asked_by(model, ["a", "é"], file, system="Shout.", max_tokens=600) == []
    assert model.last_map.frame.answer.tolist() == ["A", "É"]
    assert (file.read_bytes() != before) == is_writable
    if is_writable:  # they are now known by the model's content too
        assert asked_by(model, ["a", "é"], file, system="Shout.") == []


def write_format_1(file, folder, prompt, system=None, probabilities=None, repeat="", **options):
    """Store the answer "old" as the release of format 1 did."""
    stamps = [
        (f.name, str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(folder.iterdir())
    ]
    model = keys.digest(
        [hashlib.sha256(repr(stamps).encode()).hexdigest()], "scripted", "float32", None, None
    )
    chat = {"messages": [*filter(None, [system]), ""], "template": [{}, None]}
    options = {"max_tokens": 512, "temperature": 0.0, **options, **chat}
    key = keys.digest(
        keys.digest(model, keys.digest(options, bool(probabilities))), "", keys.digest(prompt) + repeat
    )
    shutil.copy(ROOT / "tests/formats/checkpoint-1.db", file)
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("INSERT INTO answers VALUES (?, 'old', 'stop', ?)", (key, probabilities and "[1, 0]"))


NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
THINKING = TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
SCORED = {"choices": ["old", "new"], "probabilities": True}


@pytest.mark.parametrize(
    ("template", "options", "is_reused"),
    [
        (TEMPLATE, {"system": "只用中文回答。"}, True),
        (NO_SYSTEM, {"system": "Answer in French."}, True),
        (NO_SYSTEM, {"system": "只用中文回答。"}, False),
        (TEMPLATE, {"temperature": 1.0, "repeat": "#1"}, True),
        (TEMPLATE, {"temperature": 1.0, "seed": 1}, False),
        (TEMPLATE, {"stop": "</answer>"}, True),
        (TEMPLATE, {"stop": "<|im_start|>"}, False),
        (TEMPLATE, SCORED, True),
        (THINKING, SCORED, False),
    ],
)
def test_a_row_of_format_1_is_reused_unless_it_was_wrong(
    launch, tmp_path, file, template, options, is_reused
):
    folder = scripted_engine.save(tmp_path / "m", template=template, step_s=0)
    write_format_1(file, folder, "a", **options)
    options = {name: value for name, value in options.items() if name != "repeat"}
    (model := launch(folder)).map(["a"], "{item}", checkpoint=file, **options)
    assert model.last_map._results.counts["reused"] == is_reused


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, SCORED])
def test_rows_are_checked_against_an_attached_server(launch, tmp_path, endpoint, file, options):
    def num_reused(seed):
        served = launch(scripted_engine.save(tmp_path / str(seed), seed=seed, step_s=0), name="m")
        box = workbench.attach(endpoint.url, model="m", name="box", api_key=endpoint.api_key)
        asked = {"regex": "[a-z]{4}"} | options if options != SCORED else options
        result = box.map(range(12), "{item}", checkpoint=file, **asked)
        if "temperature" not in options:
            assert result.answer.tolist() == served.map(range(12), "{item}", **asked).answer.tolist()
        box.stop()
        return box.last_map._results.counts["reused"]

    assert [num_reused(seed) for seed in (0, 0, 1, 1, 0)] == [0, 12, 0, 12, 12]


def test_a_server_that_differs_only_on_the_rows_or_changes_in_mid_job_is_noticed(launch, file, monkeypatch):
    with servers.scripted() as server:
        model = workbench.attach(server.url)
        probes = iter([[("a", 0.0)]] * 4 + [[("a", 0.0)], *[[("b", 0.0)]] * 4])
        monkeypatch.setattr(
            server_check, "probe", lambda _: {"replies": [next(probes)], "noise": 0, "digest": None}
        )
        assert model.map(["x"], "{item}", checkpoint=file).answer[0] == "Hi"
        server.events = [servers.chunk("Bye", "stop")]
        assert model.map(["x"], "{item}", checkpoint=file).answer[0] == "Bye"
        assert "answers differently" in model.last_map._repr_mimebundle_()["text/plain"]
        model.map(["y"], "{item}", checkpoint=file)
    assert [body["messages"][0]["content"] for body in server.bodies].count("y") == 2


def test_a_probe_tells_other_weights_from_noise(monkeypatch):
    noise = random.Random(0)

    def probe(shift):
        def reply(*_):
            return [(str(at), -1 + shift * (-1) ** at + noise.gauss(0, 0.02)) for at in range(16)]

        monkeypatch.setattr(server_check, "_reply", reply)
        plan = SimpleNamespace(remote=SimpleNamespace(dialect="other"))
        return server_check.probe(SimpleNamespace(deployment=SimpleNamespace(plan=plan)))

    assert all(server_check.is_same_server(probe(0), probe(0)) for _ in range(100))
    assert not any(server_check.is_same_server(probe(0), probe(0.2)) for _ in range(100))
    same = probe(0)
    assert not server_check.is_same_server(same, same | {"digest": "another"})


def test_a_job_goes_on_while_somebody_reads_its_checkpoint(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(buffered_checkpoint, "RETRY_INTERVAL_S", 0.1)
    options = {"max_tokens": 1, "checkpoint": tmp_path / "rows.db"}
    model.map(range(5), "{item}", **options)
    with closing(sqlite3.connect(options["checkpoint"])) as reader:
        (cursor := reader.execute("SELECT * FROM answers")).fetchone()
        assert model.map(range(50), "{item}", **options).answer.notna().all()
        assert "Another program is reading" in model.last_map._repr_mimebundle_()["text/plain"]
        model.map(range(60), "{item}", **options)
        assert model.last_map._results.counts["reused"] == 50
        cursor.close()
        eventually(lambda: reader.execute("SELECT count(*) FROM answers").fetchall() == [(60,)])
    eventually(lambda: not list(tmp_path.rglob("unsent-rows/*")))


def test_more_rows_than_sqlites_cache_holds_wait_for_a_reader_only_once(tmp_path):
    with (
        closing(TableCheckpoint(path := str(tmp_path / "rows.db"))) as file,
        closing(sqlite3.connect(path)) as reader,
    ):
        reader.executescript("BEGIN; SELECT * FROM answers")
        with pytest.raises(WorkbenchError, match="locked"), file.waiting_at_most(0.2):
            file.put({str(key): RowResult("a" * 4000, "stop") for key in range(4000)})  # else it times out


def test_opening_a_checkpoint_keeps_the_locks_of_other_jobs(tmp_path):
    TableCheckpoint(path := str(tmp_path / "a #1?.db")).close()
    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        buffered_checkpoint.BufferedCheckpoint(path).close()
        assert b"locked" in subprocess.run([sys.executable, "-c", write, path], capture_output=True).stderr


def test_a_lock_that_stays_and_a_file_system_without_locks_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.api.tasks.table.checkpoint.LOCK_WAIT_S", 0.05)
    TableCheckpoint(path := str(tmp_path / "rows.db")).close()
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(WorkbenchError, match="Another program keeps the checkpoint"):
            buffered_checkpoint.BufferedCheckpoint(path)
    monkeypatch.setattr("fcntl.lockf", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with pytest.raises(WorkbenchError, match=r"file system without locks.*local disk"):
        buffered_checkpoint.BufferedCheckpoint(path)
