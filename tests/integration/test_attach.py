"""A running server as a model: a real llama-server, our own endpoint, and scripted oddities."""

import gc

import pytest

import workbench
from tests.support import eventually, faults, servers
from tests.support.samples import weather
from tests.support.servers import chunk


@pytest.fixture(autouse=True)
def detach(launch):
    """`launch` stops the models that a test leaves."""


@pytest.fixture
def scripted():
    with servers.scripted() as server:
        yield server


def test_an_attached_model_is_served_again_and_cancelling_reaches_the_source(launch, scripted_folder):
    source, endpoint = launch(scripted_folder), workbench.serve(port=0)
    try:
        with pytest.raises(workbench.WorkbenchError, match="already called tiny"):
            workbench.attach(endpoint.url, model="tiny", api_key=endpoint.api_key)
        model = workbench.attach(endpoint.url, model="tiny", name="echo", api_key=endpoint.api_key)
        messages = [{"role": "user", "content": "Hi"}]
        answer = endpoint.client().chat.completions.create(model="echo", messages=messages, max_tokens=9)
        assert answer.choices[0].message.content == source.ask(messages, max_tokens=9).text
        assert answer.usage.completion_tokens == 9
        stream = model.stream("Hi", ignore_eos=True)
        next(iter(stream))
        assert stream.reply.finish_reason == "cancelled"
        assert eventually(lambda: source.requests().finish_reason.iloc[-1] == "cancelled")
    finally:
        endpoint.stop()
    with pytest.raises(workbench.WorkbenchError, match="does not answer"):
        model.ask("Hi")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": "length", "length": 5}, "length"),
        ({"type": "stop"}, "stop"),
        ("eos", "stop"),
        (None, "stop"),
    ],
)
def test_a_finish_reason_of_any_shape_becomes_openais(scripted, given, expected):
    model = workbench.attach(scripted.url)
    scripted.events = [chunk("a\u2028b"), chunk("\x85c", given), "[DONE]"]
    reply = model.ask("Hi")
    assert (reply.text, reply.finish_reason) == ("a\u2028b\x85c", expected)


def test_what_a_server_does_not_count_is_blank(scripted):
    model, endpoint = workbench.attach(scripted.url), workbench.serve(port=0)
    try:
        relayed = endpoint.client().chat.completions.create(
            model="scripted", messages=[{"role": "user", "content": "Hi"}]
        )
    finally:
        endpoint.stop()
    reply = model.ask("Hi")
    assert (relayed.choices[0].message.content, relayed.usage) == ("Hi", None)
    assert (reply.token_ids, reply.usage.total_tokens, reply.usage.cached_tokens) == (None, None, None)
    assert "tokens" not in reply._repr_mimebundle_()["text/html"].rpartition("</style>")[2]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_not_lost(scripted, field):
    model = workbench.attach(scripted.url)
    scripted.events = [chunk(**{field: "Hm"}), chunk(**{field: "m."}), chunk("Yes", "stop")]
    assert ((reply := model.ask("Hi")).reasoning, reply.text) == ("Hmm.", "Yes")


@pytest.mark.parametrize(
    ("status", "events", "message"),
    [
        (200, [chunk("Half")], "ended in mid-reply"),
        (200, [chunk("Half", "abort")], "broke the reply off"),
        (200, [chunk("Half"), {"error": {"message": "out of memory"}}], "500: out of memory"),
        (200, ["{not json"], "cannot be read"),
        (400, [{"object": "error", "message": "top_p is wrong"}], "400: top_p is wrong"),
        (502, ["<html>Bad\n gateway</html>"], "502: <html>Bad gateway"),
    ],
)
def test_a_broken_reply_is_an_error_of_that_request_alone(scripted, status, events, message):
    model, fine = workbench.attach(scripted.url), scripted.events
    scripted.status, scripted.events = status, events
    with pytest.raises(workbench.WorkbenchError, match=message):
        model.ask("Hi")
    scripted.status, scripted.events = 200, fine
    assert model.ask("Hi").text == "Hi"


@pytest.mark.parametrize(
    ("owner", "option"),
    [("someone", {"top_k": 5}), ("library", {"logit_bias": {1: 1}}), ("sglang", {"seed": 0})],
)
def test_an_option_that_a_server_would_ignore_is_refused(owner, option):
    with servers.scripted(owned_by=owner) as server, pytest.raises(workbench.WorkbenchError) as refusal:
        workbench.attach(server.url).ask("Hi", **option)
    assert refusal.value.option in option


def test_sglang_gets_its_own_spellings():
    with servers.scripted(owned_by="sglang", max_model_len=100) as server:
        workbench.attach(server.url).complete([1, 2, 3], top_k=0, stop="x", temperature=0)
    expected = {"top_k": -1, "stop": ["x"], "max_tokens": 97, "temperature": 0}
    assert server.bodies[-1].items() >= expected.items()
    assert not any("return_token_ids" in body for body in server.bodies)  # its chat stream refuses that


def test_one_of_several_models_must_be_named(scripted):
    scripted.models = [{"id": "llama3:8b"}, {"id": "qwen3:4b"}]
    with pytest.raises(workbench.WorkbenchError, match="--model: llama3:8b, qwen3:4b"):
        workbench.attach(scripted.url)
    with pytest.raises(workbench.WorkbenchError, match="Did you mean qwen3:4b"):
        workbench.attach(scripted.url, model="qwen3")
    assert workbench.attach(scripted.url, model="qwen3:4b").name == scripted.bodies[-1]["model"] == "qwen3:4b"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{url}/api", "usually ends in /v1"),
        ("{url}/v1?key=secret", "no password and no query"),
        ("http://me:secret@127.0.0.1", "no password and no query"),
        ("file:///secret", "no server's address"),
        ("", "no server's address"),
    ],
)
def test_a_wrong_address_is_named_and_a_secret_in_it_is_not(scripted, url, message):
    with pytest.raises(workbench.WorkbenchError, match=message) as refusal:
        workbench.attach(url.format(url=scripted.url))
    assert "secret" not in str(refusal.value)


def fragment(index, **function):
    return chunk(
        tool_calls=[
            {"index": index, "id": f"id{index}" if "name" in function else None, "function": function}
        ]
    )


def test_a_servers_calls_are_joined_and_one_that_is_cut_off_is_text(scripted):
    model, tools = workbench.attach(scripted.url), [{"name": "f"}]
    whole = [fragment(0, name="f", arguments='{"a"'), fragment(0, arguments=": 1}"), fragment(1, name="f")]
    scripted.events = [chunk("<think>Hm</think>"), *whole, chunk(finish="stop")]
    reply = model.ask("Hi", tools=tools, tool_choice="f")
    assert [(call.id, call.arguments) for call in reply.tool_calls] == [("id0", {"a": 1}), ("id1", {})]
    assert (reply.reasoning, reply.finish_reason, scripted.bodies[-1]["tool_choice"]) == (
        "Hm",
        "tool_calls",
        "required",
    )
    scripted.events = [whole[0], chunk(finish="length")]
    assert ((reply := model.ask("Hi", tools=tools)).text, reply.tool_calls) == ('f({"a"', [])


@pytest.mark.parametrize(
    ("owner", "options", "name"),
    [
        ("library", {"tools": [{"name": "f"}], "tool_choice": "required"}, "tool_choice"),
        ("library", {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        ("llamacpp", {"regex": "a"}, "regex"),
        ("someone", {"choices": ["a"]}, "choices"),
    ],
)
def test_what_a_server_would_ignore_is_refused_by_name(owner, options, name):
    with servers.scripted(owned_by=owner) as server:
        model = workbench.attach(server.url)
        with pytest.raises(workbench.WorkbenchError, match=f"{name} cannot be passed to"):
            model.ask("Hi", **options)


def test_our_own_endpoint_passes_everything_through(endpoint, launch, scripted_folder):
    source = launch(scripted_folder)
    model = workbench.attach(endpoint.url, model="tiny", name="far", api_key=endpoint.api_key, force=True)
    assert model.ask("Hi", regex="[ab]{3}").text == source.ask("Hi", regex="[ab]{3}").text
    assert model.score("there", "Hi ").logprob[0] == pytest.approx(
        source.score("there", "Hi ").logprob[0], abs=1e-4
    )
    with faults.replies("<think>Hm</think>" + faults.call("weather", city="Oslo"), "Cold."):
        reply = model.ask("Hi", tools=[weather], run_tools=True)
    assert (reply.text, reply.messages[0]["reasoning_content"], "-4" in reply.messages[1]["content"]) == (
        "Cold.",
        "Hm",
        True,
    )


def test_a_server_that_is_down_is_not_called_ready(http):
    with servers.scripted() as server:
        model = workbench.attach(server.url)
    with pytest.raises(workbench.WorkbenchError, match="does not answer"):
        model.ask("Hi")
    card = model._repr_mimebundle_()["text/plain"]
    assert (model.status, "unreachable" in card, "Check that it is running" in card) == ("failed", True, True)
    assert http.get("/health").json()["models"]["failed"] == 1
    assert 'workbench_model_up{model="scripted"} 0' in http.get("/metrics").text

    with servers.scripted(server.server_port):
        eventually(lambda: model.status == "ready")
        assert model.ask("Hi").text == "Hi"
        assert "does not answer" not in model._repr_mimebundle_()["text/plain"]
        assert [model.logs().count(words) for words in ("does not answer", "answers again")] == [1, 1]


def test_a_server_with_metrics_is_missed_without_a_request():
    with servers.scripted(owned_by="vllm") as server:
        server.pages["/metrics"] = ""
        model = workbench.attach(server.url)
    eventually(lambda: model.status == "failed")
    with servers.scripted(server.server_port, owned_by="vllm"):
        assert (workbench.attach(server.url), model.status) == (model, "ready")


@pytest.mark.colab
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_stream_that_ends_at_done_gives_its_connection_back_and_leaves_no_garbage(launch, folder, endpoint):
    launch(folder)
    model = workbench.attach(endpoint.url, api_key=endpoint.api_key, name="attached")
    pool = model._deployment._service._engine._http.streams._transport._pool
    model.map([str(row) for row in range(60)], "{item}", max_tokens=2)
    assert eventually(lambda: not (pool.connections or pool._requests), seconds=3)
    model.stop()
    gc.collect()
