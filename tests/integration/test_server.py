"""The endpoint, through the real openai client."""

import json
import logging
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock
from urllib.parse import urlparse

import httpx
import openai
import psutil
import pytest

import workbench
from tests.support import SMOL, eventually, faults, held_blocks, is_gone
from workbench import __main__ as terminal
from workbench.engines.batching.core import EngineCore
from workbench.engines.stream import EventStream
from workbench.server.http import keys, listener
from workbench.types.events import Accepted, Delta, Token

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RIVERS = [{"role": "user", "content": "Describe three rivers."}]


@pytest.fixture
def chat(client, model):
    defaults = {"model": model.name, "messages": RIVERS, "max_tokens": 10}
    return lambda **options: client.chat.completions.create(**defaults | options)


def test_a_stream_has_role_text_reason_and_usage_in_that_order(chat):
    first, *middle, ending, last = chat(stream=True, stream_options={"include_usage": True})
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == chat().choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in (*middle, ending)] == [None] * len(middle) + [
        "length"
    ]
    assert (last.choices, last.usage.completion_tokens, last.id) == ([], 10, first.id)
    assert all(chunk.usage is None for chunk in chat(stream=True))


def test_several_choices_whole_and_streamed(chat):
    options = {"temperature": 1, "seed": 4, "extra_body": {"ignore_eos": True, "top_k": 100, "min_p": 0.001}}
    reply, streamed = chat(n=3, **options), [""] * 3
    for chunk in chat(n=3, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in reply.choices] == streamed
    assert len(set(streamed)) == 3
    alone = chat(**options)
    assert alone.choices[0].message.content == streamed[0]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (alone.usage.prompt_tokens, 30)


def test_odd_line_breaks_survive_a_stream(http, launch, scripted_folder):
    launch(scripted_folder)
    text = "a\u2028b\x85c\r\n\ndata: [DONE]"
    with faults.script(text):
        reply = http.post("/v1/completions", json={"model": "tiny", "prompt": "x", "stream": True})
    *events, done = filter(None, reply.text.splitlines())
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == text
    assert done == "data: [DONE]"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "param", "message"),
    [
        ({"model": "gpt-4"}, 404, "model", "No running model is called 'gpt-4'"),
        ({"model": "\ud800"}, 404, "model", "No running model"),
        ({"messages": []}, 400, "messages", "at least one message"),
        ({"messages": "Hi"}, 400, "messages", "valid list"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages[0].content", "surrogate"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, 400, None, "context of 8192"),
        ({"temperature": "hot"}, 400, "temperature", "from 0 to 100"),
        ({"n": 0}, 400, "n", "greater than or equal to 1"),
        ({"logit_bias": {"x": 1}}, 400, "logit_bias.x.[key]", "integer"),
        ({"top_logprobs": 2}, 400, "top_logprobs", "needs logprobs"),
        ({"tools": [{"type": "function"}]}, 400, "tools", "needs a name"),
        ({"response_format": {"type": "xml"}}, 400, "response_format", "json_object"),
        ({"tool_choice": "required"}, 400, "tool_choice", "needs tools"),
        ({"echo": True}, 400, "echo", "does not support"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs", "cannot set"),
    ],
)
def test_a_bad_request_is_refused_before_any_stream(http, model, stream, fields, status, param, message):
    body = json.dumps({"model": model.name, "messages": RIVERS, "stream": stream} | fields)
    reply = http.post("/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert message in error["message"]


@pytest.mark.colab
def test_other_errors_have_the_same_shape(http):
    as_json = {"Content-Type": "application/json"}
    replies = [
        http.post("/v1/completions", content=b"{", headers=as_json),
        http.post("/v1/completions", content=b"\xff\xfe\xff", headers=as_json),
        http.post("/v1/completions", data={"model": "x"}),
        http.get("/v1/nothing"),
        http.get("/v1/completions"),
        http.post("/v1/completions", content=b" " * (33 * 2**20), headers=as_json),
        http.post("/v1/completions", content=iter([b" " * 2**20] * 33), headers=as_json),
    ]
    assert [reply.status_code for reply in replies] == [400, 400, 400, 404, 405, 413, 413]
    assert all(set(reply.json()["error"]) == {"message", "type", "param", "code"} for reply in replies)


def test_a_full_queue_gives_429_and_leaves_no_choice_running(client, launch, scripted_folder):
    model = launch(scripted_folder, max_batch=1)
    model._deployment._service._queue._streams._limit = 3
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        client.completions.create(model="tiny", prompt="x", n=4, extra_body={"ignore_eos": True})
    eventually(lambda: model.requests().finish_reason.tolist()[-3:] == ["cancelled"] * 3)


def test_a_stream_whose_model_stops_ends_in_an_error(client, launch, scripted_folder):
    model = launch(scripted_folder)
    stream = client.completions.create(model="tiny", prompt="x", stream=True, extra_body={"ignore_eos": True})
    next(stream)
    model.stop()
    with pytest.raises(openai.APIError, match="stopped"):
        list(stream)


@contextmanager
def raw_request(endpoint, **fields):
    body = json.dumps({"model": "tiny", "prompt": "x", "ignore_eos": True} | fields)
    head = f"Host: x\r\nAuthorization: Bearer {endpoint.api_key}\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", urlparse(endpoint.url).port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        yield


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["decode", "queued"])
def test_a_hang_up_cancels(endpoint, launch, scripted_folder, stream, phase):
    model = launch(scripted_folder, max_batch=1)
    ahead = [model.stream("Hi", ignore_eos=True)] if phase == "queued" else []
    with raw_request(endpoint, stream=stream):
        eventually(lambda: model.requests().query("origin == 'http'").phase.tolist() == [phase])
    eventually(lambda: model.requests().finish_reason.iloc[-1] == "cancelled")
    for other in ahead:
        other.cancel()
        assert other.reply.finish_reason == "cancelled"  # so it was still running
    assert held_blocks(model) == []


def test_a_hang_up_during_a_backlog_logs_nothing(
    endpoint, http, launch, scripted_folder, caplog, monkeypatch
):
    backlog = EventStream(lambda: None)
    for event in (Accepted(1), *[Delta("word", [Token(1, b"word")], 0)] * 5000):
        backlog.put(event)
    monkeypatch.setattr(launch(scripted_folder)._deployment._service, "submit", lambda _: backlog)
    with http.stream(
        "POST", "/v1/completions", json={"model": "tiny", "prompt": "x", "stream": True}
    ) as reply:
        next(reply.iter_bytes())
    eventually(lambda: backlog.cancelled)
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_stopping_the_endpoint_ends_its_requests_and_spares_the_model(
    endpoint, client, launch, scripted_folder
):
    model = launch(scripted_folder)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(
            client.completions.create, model="tiny", prompt="x", extra_body={"ignore_eos": True}
        )
        eventually(lambda: "http" in model.requests().origin.tolist())
        endpoint.stop()
        assert call.exception().status_code == 503
    assert "stopped" in repr(endpoint)
    assert model.ask("Hi", max_tokens=1).token_ids


def test_the_key_guards_all_but_health(endpoint, http):
    for header in ("", "Bearer wrong", f"Basic {endpoint.api_key}", "Bearer é".encode()):
        for path in ("/v1/models", "/openapi.json", "/nothing"):
            assert (
                http.get(path, headers={"Authorization": header}).json()["error"]["code"] == "invalid_api_key"
            )
    assert http.get("/health", headers={"Authorization": ""}).json()["status"] == "ok"
    assert endpoint.api_key not in repr(endpoint) + str(endpoint._card()) + repr(endpoint.client())


def test_health_tells_of_a_failed_model(http, launch, scripted_folder):
    launch(scripted_folder, name="healthy")
    launch(scripted_folder)
    request = {"model": "tiny", "prompt": "x"}
    with mock.patch.object(EngineCore, "step", side_effect=KeyError):
        assert http.post("/v1/completions", json=request).status_code == 500
    assert http.get("/health").json()["status"] == "degraded"
    assert http.post("/v1/completions", json=request).status_code == 503


def test_the_key_is_private_and_survives_a_restart(endpoint, monkeypatch):
    path = keys.key_file()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert json.loads(path.read_text()) == {"version": 1, "key": endpoint.api_key}
    endpoint.stop()
    assert workbench.serve(port=0).api_key == endpoint.api_key
    workbench.serve().stop()
    monkeypatch.setenv("WORKBENCH_API_KEY", "from-outside")
    assert workbench.serve(port=0).api_key == "from-outside"


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"version": 2, "key": "secret"}', '{"version": 1, "key": "sec ret"}']
)
def test_a_key_file_that_is_not_ours_is_left_alone(endpoint, content):
    keys.key_file().write_text(content)
    with pytest.raises(workbench.WorkbenchError, match=r"api-key\.json") as caught:
        keys.resolve_key(None)
    assert "secret" not in str(caught.value).replace(str(keys.key_file()), "")
    assert keys.key_file().read_text() == content


def test_serving_again_reuses_or_changes_the_endpoint(endpoint):
    assert workbench.serve() is workbench.serve(port=urlparse(endpoint.url).port) is endpoint
    keyless = workbench.serve(api_key=False)
    assert (keyless.url, keyless.api_key) == (endpoint.url, None)
    assert httpx.get(f"{keyless.url}/models", trust_env=False).status_code == 200
    with pytest.raises(workbench.WorkbenchError, match="needs a key"):
        workbench.serve(host="0.0.0.0")
    with pytest.raises(workbench.WorkbenchError, match="Did you mean port"):
        workbench.serve(prot=1)
    assert workbench.serve() is keyless


def test_a_busy_port(endpoint, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(workbench.WorkbenchError, match=f"Port {port} belongs to another program"):
            workbench.serve(port=port)
        assert workbench.serve() is endpoint
        endpoint.stop()
        monkeypatch.setattr(listener, "DEFAULT_PORT", port)
        assert urlparse(workbench.serve().url).port != port


def test_the_servers_warnings_stay_out_of_cells(endpoint, caplog):
    with socket.create_connection(("127.0.0.1", urlparse(endpoint.url).port)) as connection:
        connection.sendall(b"nonsense\r\n\r\n")
        eventually(lambda: "Invalid HTTP request" in endpoint.logs())
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_serving_from_a_terminal(scripted_folder):
    flags = ["--port", "0", "--api-key", "opensesame", "--name", "it's mine", "--context=64"]
    flags += ["--engine", "scripted"]
    command = [sys.executable, "-m", "workbench", "serve", scripted_folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = [server.stdout.readline()]
            while lines[-1] and "Serving at" not in lines[-1]:
                lines.append(server.stdout.readline())
            client = openai.OpenAI(base_url=lines[-1].split()[2], api_key="opensesame")
            reply = client.completions.create(model="it's mine", prompt="x", extra_body={"ignore_eos": True})
            [worker] = psutil.Process(server.pid).children()
        finally:
            server.send_signal(signal.SIGTERM)
    assert (reply.usage.total_tokens, server.returncode, is_gone(worker.pid)) == (64, 0, True)
    assert "opensesame" not in "".join(lines)


def test_the_version_in_a_terminal(capsys):
    assert (terminal.main(["--version"]), capsys.readouterr().out) == (0, f"{workbench.__version__}\n")


def test_a_mistake_in_a_terminal_is_one_line():
    command = [sys.executable, "-m", "workbench", "serve", SMOL, "--port", "x"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (
        1,
        "Workbench: --port must be a whole number from 0 to 65535, not 'x'.\n",
    )
