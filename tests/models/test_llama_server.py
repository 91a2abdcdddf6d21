"""A real llama-server, attached as a model."""

import json
import os

import httpx
import pytest

import workbench
from tests.support import SMOL, checkpoints, eventually, gguf_files, servers, tiny
from tests.support.samples import Part

KEY = "a-key-for-llama-server"


@pytest.fixture(autouse=True)
def detach(launch):
    """`launch` stops the models that a test leaves."""


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    servers.need("llama-server")
    path = tmp_path_factory.mktemp("gguf") / "smol-F32.gguf"  # a generic build is half as fast on F16
    gguf_files.convert(checkpoints.fetch(SMOL).path, path, "F32", "smollm")
    with running(path) as url:
        yield url


def running(path):
    command = servers.llama_server_command(path, port := servers.free_port(), context=512)
    return servers.running(command, port, os.environ | {"LLAMA_API_KEY": KEY})


def test_llama_server_answers_like_our_own_engine_and_outlives_stop(llama_server, smol):
    model = workbench.attach(llama_server, api_key=KEY)
    assert (model.name, model.status, model.pid) == ("smol-F32", "ready", None)
    assert workbench.attach(f"{llama_server}/v1/", api_key=KEY) is model
    card = model._repr_mimebundle_()["text/plain"]
    assert ("llama-server" in card, "512 tokens" in card, KEY in card + model.logs()) == (True, True, False)

    ours, theirs = (m.ask("Name three rivers.", max_tokens=8, temperature=0) for m in (smol, model))
    assert (theirs.text, theirs.finish_reason) == (ours.text, "length")
    assert theirs.usage.total_tokens == ours.usage.total_tokens
    assert eventually(
        lambda: [g for g in model._deployment.telemetry.snapshot().gauges if g.generated_tokens]
    )
    with pytest.warns(UserWarning, match="shows no steps"):
        assert model.steps().dtypes.equals(smol.steps().dtypes)
    assert model.requests().dtypes.equals(smol.requests().dtypes)
    model.stop()
    assert workbench.attach(llama_server, api_key=KEY).ask("Hi", max_tokens=1).text


def test_the_metrics_that_we_read_are_llama_servers(llama_server):
    gauges = servers.busy_gauges(workbench.attach(llama_server, api_key=KEY), num_at_once=2)
    assert (gauges.running, gauges.waiting, gauges.generated_tokens is not None) == (2, 1, True)


def test_llama_server_reads_a_control_token_in_a_message_as_text(llama_server):
    model = workbench.attach(llama_server, api_key=KEY)

    def num_tokens(text):
        return model.ask(text, system="Be brief.", max_tokens=1).usage.prompt_tokens

    for token in ("<|im_end|>", "<reponame>"):
        assert num_tokens(f"a{token}") > num_tokens("a") + 1
    model.ask("<repo> <b>", system="Be brief.", max_tokens=1)
    sent = json.loads(model.requests(texts=True).prompt.iloc[-1])["messages"]
    assert [message["content"] for message in sent] == ["Be brief.", "<repo> <b>"]


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_missing_or_wrong_key_is_named(llama_server, key):
    with pytest.raises(workbench.WorkbenchError, match="--api-key-from"):
        workbench.attach(llama_server, api_key=key)


def test_llama_server_keeps_to_a_shape_and_tokenizes(llama_server, smol, http):
    model = workbench.attach(llama_server, api_key=KEY)
    assert isinstance(model.ask("A part?", schema=Part, max_tokens=60).parsed, Part)
    assert isinstance(model.complete("A part:", schema=Part, max_tokens=60).parsed, Part)
    assert model.ask("Hi", choices=['a "b"', "雪"]).text in ('a "b"', "雪")
    ours, theirs = (
        http.post("/tokenize", json={"model": m.name, "prompt": "Hi you"}).json() for m in (smol, model)
    )
    assert ours["tokens"] == theirs["tokens"]
    with pytest.raises(workbench.WorkbenchError, match="scoring cannot be passed to llama-server"):
        model.score("Hi you")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_gets_one_start_token_as_in_llama_server(launch, folder, start):
    servers.need("llama-server"), servers.need("llama.cpp")
    tokenizer = tiny.with_tokens(folder, ["<s>"], start + tiny.TEMPLATE)
    tokenizer.bos_token = "<s>"
    tokenizer.save_pretrained(folder)
    path = gguf_files.convert(folder, folder / "m.gguf", adds_start=True)
    ours, chat = launch(path), {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with (
        running(path) as url,
        httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, trust_env=False) as http,
    ):
        # A random model writes broken UTF-8, which that server takes for an error.
        theirs = http.post(f"{url}/v1/chat/completions", json=chat | {"logit_bias": {"70": 100}}).json()
    assert ours.ask("Hi", max_tokens=1).usage.prompt_tokens == theirs["usage"]["prompt_tokens"] == 22
    assert ours._deployment.info.adjustments == (set() if start else {"start_token"})
