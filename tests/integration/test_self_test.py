"""The self-test judges an attached server."""

import math

import pytest

import workbench
from tests.support import servers
from workbench.types.errors import NumericsError


def tokens(*pairs):
    chunks = [servers.chunk(text) for text, _ in pairs]
    for chunk, (text, logprob) in zip(chunks, pairs, strict=True):
        chunk["choices"][0]["logprobs"] = {"content": [{"token": text, "logprob": logprob}]}
    return [*chunks, servers.chunk(finish="length"), "[DONE]"]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (tokens(("a", -0.1), ("b", None)), "NaN or infinite"),
        (tokens(("a", math.nan)), "NaN or infinite"),
        (tokens(("a", -9999.0)), "NaN or infinite"),
        (tokens(*[("!", -1.0)] * 8), "one token over and over"),
        ([servers.chunk("Hello!!!!!!!", "length"), "[DONE]"], "one token over and over"),
        ([servers.chunk("", "length"), "[DONE]"], "with nothing"),
    ],
)
def test_a_server_that_answers_nonsense_is_not_attached(launch, events, message):
    with servers.scripted(owned_by="vllm") as server:
        server.events, server.pages = events, {"/version": '{"version": "0.9.1"}'}
        remedies = "vLLM 0.9.1.* dtype.* kernel.* version.* --disable-custom-all-reduce"
        with pytest.raises(NumericsError, match=f"{message}.*{remedies}"):
            workbench.attach(server.url)
        assert server.bodies[-1]["logprobs"] is True
        if "NaN" not in message:
            assert workbench.attach(server.url, force=True).status == "ready"


def test_a_server_that_refuses_logprobs_is_judged_by_its_text(launch):
    with servers.scripted() as server:
        server.refused = "logprobs"
        assert workbench.attach(server.url).ask("Hi").text == "Hi"
