"""Recording the endpoint's calls, keeping them in a log, and sending them again."""

import errno
import json
import signal
import subprocess
import sys
import time

import httpx
import openai
import pytest

import workbench
from tests.support import ROOT, eventually, faults, scripted_engine
from workbench.server.traffic import log as traffic_log
from workbench.server.traffic import store
from workbench.server.traffic.reading import read_entries
from workbench.types.errors import EngineError
from workbench.widgets.serving import ServePanel

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI, "n": 2, "logprobs": False},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 50},
}


def chat(client, text="Hi", **fields):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(**{"model": "tiny", "max_tokens": 4} | fields, messages=messages)


def without_ids(value):
    if isinstance(value, dict):
        return {
            k: without_ids(v) for k, v in value.items() if k not in ("id", "created", "created_at", "usage")
        }
    return list(map(without_ids, value)) if isinstance(value, list) else value


@pytest.fixture
def log(endpoint, tmp_path):
    """This is the log of the endpoint, which has been restarted for it on the same port."""
    workbench.serve(log=(path := tmp_path / "traffic.jsonl"))
    return path


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_is_recorded_as_the_response_that_it_adds_up_to(model, endpoint, http, route):
    body = {"model": "tiny"} | BODIES[route]
    with faults.script("Hello there"):
        whole, streamed = http.post(route, json=body), http.post(route, json=body | {"stream": True})
    first, second = endpoint.requests().itertuples()
    assert (first.id, first.body, first.response) == (whole.json()["id"], body, whole.json())
    assert second.id == second.response["id"] == streamed.headers["x-request-id"]
    assert second.id in streamed.text
    assert without_ids(second.response) == without_ids(whole.json())
    assert (second.route, second.model, second.status, second.error) == (route, "tiny", 200, None)
    assert len(endpoint.requests().merge(model.requests(), on="request_id")) == 2


def test_refused_calls_are_found_by_the_id_that_the_client_saw(model, endpoint, client, http):
    seen = []
    for fields in ({"temperature": -1}, {"model": "tinny"}, {"n": "two"}):
        with pytest.raises(openai.APIStatusError) as refused:
            chat(client, **fields)
        seen.append(refused.value.request_id)
    http.post("/chat/completions", content=b"{not json", headers={"Content-Type": "application/json"})
    http.post("/v1/embeddings", json={"input": "a secret"}, headers={"Authorization": "Bearer wrong-key"})
    http.get("/v1/models")
    calls = endpoint.requests()
    assert (calls.id[:3].tolist(), calls.status.tolist()) == (seen, [400, 404, 400, 400, 401])
    assert calls.model.tolist() == ["tiny", "tinny", "tiny", None, None]
    assert "temperature" in calls.error[0] == calls.response[0]["error"]["message"]
    assert (calls.body[2]["n"], calls.body[3], calls.body[4]) == ("two", "{not json", None)


def test_a_stream_that_breaks_off_is_marked_and_keeps_its_text(model, endpoint, client):
    fault = faults.raising(
        EngineError("Boom."), when=lambda chunks: chunks[0].sequence.num_output_tokens == 3
    )
    with fault, pytest.raises(openai.APIError):
        list(chat(client, stream=True, max_tokens=9))
    with faults.script("x" * 5000, delay=0.005):
        with chat(client, stream=True, max_tokens=None) as stream:
            next(stream), next(stream)
        with pytest.raises(openai.APITimeoutError):
            chat(client, max_tokens=None, timeout=0.1)
        calls = eventually(lambda: (frame := endpoint.requests()).shape[0] == 3 and [frame])[0]
    assert (calls.status.tolist(), calls.error[0]) == ([500, 499, 499], "Boom.")
    assert calls.error[1:].str.contains("hung up").all()
    assert calls.response[1]["choices"][0]["message"]["content"].startswith("x")


def test_the_calls_outlive_a_relaunch_and_a_change_of_the_endpoint(launch, model, scripted_folder, client):
    first = chat(client).id
    launch(scripted_folder, context=64)
    assert workbench.serve(cors="http://localhost:3000").requests().id.tolist() == [first]


def test_no_text_is_kept_for_a_model_that_does_not_record_and_never_a_key(launch, scripted_folder, log, http):
    launch(scripted_folder, record=False)
    body = {"model": "tiny", "prompt": "my secret", "max_tokens": 2, "echo": True}
    for change in ({}, {"stream": True}, {"seed": "my secret"}, {"model": "typo"}, {"n": "x"}):
        http.post("/v1/completions", json=body | change)
    launch(scripted_folder)
    tool = {"type": "mcp", "server_label": "a", "authorization": "secret", "headers": {"A": "secret"}}
    http.post("/v1/responses", json={"model": "tiny", "input": "Hi", "tools": [tool], "max_output_tokens": 1})
    calls = (endpoint := workbench.serve()).requests()
    assert calls.status[:5].tolist() == [200, 200, 400, 404, 400]
    for kept in (calls.to_csv(), log.read_text()):
        assert "secret" not in kept
        assert endpoint.api_key not in kept
    with pytest.raises(ValueError, match="was not recorded"):
        endpoint.replay(calls.id[0])


def test_memory_is_bounded_and_the_log_still_has_what_was_dropped(model, log, client, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3000)
    ids = [chat(client, "x" * 500).id for _ in range(6)]
    calls = workbench.serve().requests()
    assert (calls.id.tolist(), calls.body.notna().tolist()) == (ids, [False] * 3 + [True] * 3)
    assert workbench.serve().replay(ids[0])["usage"]["prompt_tokens"] > 500


def test_the_log_is_private_and_a_batch_file(model, log, client):
    answer = chat(client, "Grüße \u2028")
    [line] = map(json.loads, eventually(lambda: log.read_text().splitlines(), 1))
    assert log.stat().st_mode & 0o777 == 0o600
    assert (line["version"], line["custom_id"], line["url"]) == (1, answer.id, "/v1/chat/completions")
    assert (line["body"]["messages"][0]["content"], line["response"]["id"]) == ("Grüße \u2028", answer.id)
    assert (
        line.keys() == json.loads((ROOT / "tests/formats/traffic-1.jsonl").read_text().splitlines()[0]).keys()
    )


def test_a_log_of_version_1_is_read():
    entries = list(read_entries(ROOT / "tests/formats/traffic-1.jsonl"))
    assert [(entry.route, entry.status) for entry in entries] == [
        ("/v1/chat/completions", 200),
        ("/v1/embeddings", 401),
    ]


def test_odd_bodies_leave_the_log_valid(model, log, http):
    for content in (
        b'{"model": "tiny", "prompt": "\\ud800"}',
        b'{"model": "tiny", "seed": NaN}',
        b"\xff\n\xfe",
        b"",
    ):
        http.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
    assert workbench.serve().requests().status.tolist() == [400] * 4
    assert len([json.loads(line, parse_constant=pytest.fail) for line in log.read_text().splitlines()]) == 4


@pytest.mark.parametrize("length", [3, 200])
def test_a_cut_last_line_spoils_neither_reading_nor_appending(model, log, client, length):
    chat(client)
    workbench.serve().requests()
    log.write_bytes(log.read_bytes() + log.read_bytes()[:length])
    assert len(list(read_entries(log))) == 1
    chat(client)
    workbench.serve().requests()
    assert len(list(map(json.loads, log.read_text().splitlines()))) == 2


def test_a_full_disk_is_reported_and_no_call_is_lost(model, log, client, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(traffic_log, "_append", refuse)
        ids = [chat(client).id, chat(client).id]
        (endpoint := workbench.serve()).requests()
        assert "No space left" in endpoint.logs()
        assert "No space left" in endpoint._card()["text/plain"]
    endpoint.requests()
    assert ([entry.id for entry in read_entries(log)], endpoint._describe()["notes"]) == (ids, [])


@pytest.mark.parametrize("content", ["my notes\n", '{\n "cells": []\n}', '{"version": 2, "body": {}}\n'])
def test_another_file_is_not_taken_for_a_log(endpoint, tmp_path, content):
    (path := tmp_path / "other").write_text(content)
    with pytest.raises(ValueError, match="Choose another file"):
        workbench.serve(log=path)
    assert (path.read_text(), workbench.serve()) == (content, endpoint)


def test_a_killed_server_has_logged_and_printed_its_calls(scripted_folder, tmp_path):
    flags = ["--port", "0", "--no-api-key", "--engine", "scripted", "--in-kernel", "--log", tmp_path / "log"]
    command = [sys.executable, "-m", "workbench", "serve", scripted_folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "Serving at" in line).split()[2]
            sent = httpx.post(
                f"{url}/completions", json={"model": "a\nb\x1b", "prompt": "Hi"}, trust_env=False
            )
            line = server.stdout.readline()
            time.sleep(1)
        finally:
            server.send_signal(signal.SIGKILL)
    assert " 404 /v1/completions a b\\x1b " in line
    assert [entry.id for entry in read_entries(tmp_path / "log")] == [sent.headers["x-request-id"]]


def test_a_call_is_replayed_with_changes_or_on_another_model(launch, model, endpoint, client, tmp_path):
    other = launch(scripted_engine.save(tmp_path / "other", seed=1))
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, top_p=7, temperature=0, stream=True, max_completion_tokens=9)
    call_id = refused.value.request_id
    with pytest.raises(ValueError, match="top_p must be"):
        endpoint.replay(call_id)
    fixed = endpoint.replay(call_id, top_p=None, max_tokens=3)
    assert fixed["choices"][0]["message"]["content"] == model.ask("Hi", temperature=0, max_tokens=3).text
    assert endpoint.replay(fixed["id"], other)["model"] == "other"
    with pytest.raises(ValueError, match="Did you mean temperature"):
        endpoint.replay(call_id, temprature=1)
    with pytest.raises(ValueError, match="No recorded call"):
        endpoint.replay("chatcmpl-0")


def test_the_panel_shows_a_call_and_keeps_it_out_of_the_notebook(model, endpoint, client, panels):
    with faults.script("Hello"):
        call_id = chat(client, "my question", max_tokens=9).id
    panels.append(
        panel := ServePanel(endpoint._describe, endpoint._card, endpoint._details, endpoint._replayed)
    )
    endpoint.requests()
    panel._handle({"do": "select", "id": call_id})
    selected = panel._build()["selected"]
    assert (selected["answer"], selected["prompt"]) == ("Hello", model.requests(texts=True).prompt.iloc[-1])
    panel._ipython_display_()
    assert "my question" not in str(panel._first_state) + str(panel._static())


def test_only_requests_with_one_salt_share_a_prefix(model, client):
    usages = [chat(client, "x" * 64, extra_body={"cache_salt": salt}).usage for salt in "aba"]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, False, True]
