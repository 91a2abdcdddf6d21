"""A real model's answers through the real openai client."""

import math

import openai
import pytest

from tests.support import SMOL

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RIVERS = [{"role": "user", "content": "Describe three rivers."}]


@pytest.fixture
def chat(client, smol):
    defaults = {"model": smol.name, "messages": RIVERS, "max_tokens": 10}
    return lambda **options: client.chat.completions.create(**defaults | options)


def test_models_are_listed_and_found_by_name_or_source(client, smol, launch, tiny_folder):
    launch(tiny_folder)
    assert {model.id for model in client.models.list()} == {smol.name, "tiny"}
    assert client.models.retrieve(SMOL).id == smol.name
    with pytest.raises(openai.NotFoundError, match="No running model is called 'smol'"):
        client.models.retrieve("smol")


def test_a_chat_equals_the_python_api(chat, smol):
    expected, reply = smol.ask(RIVERS, max_tokens=10), chat(model=SMOL, user="someone", store=False)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.usage.prompt_tokens, 10)
    assert reply.usage.prompt_tokens_details.cached_tokens == 32
    assert smol.requests().origin.iloc[-1] == "http"
    assert (
        chat(
            messages=[*RIVERS, reply.choices[0].message, *RIVERS], max_completion_tokens=2
        ).usage.completion_tokens
        == 2
    )


def test_logprobs_whole_and_streamed(chat):
    options = {"messages": [{"role": "user", "content": "What is the capital of Italy?"}], "max_tokens": 40}
    choice = chat(logprobs=True, top_logprobs=2, **options).choices[0]
    tokens = choice.logprobs.content
    assert choice.finish_reason == "stop"
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert all(len(t.top_logprobs) == 2 and t.logprob == t.top_logprobs[0].logprob < 0 for t in tokens)
    chunks = [c.choices[0].logprobs for c in chat(logprobs=True, stream=True, **options)]
    assert [t.token for c in chunks if c for t in c.content] == [t.token for t in tokens]


def test_completions_take_texts_ids_and_lists(client, smol):
    def complete(prompt, **options):
        return client.completions.create(model=smol.name, prompt=prompt, max_tokens=3, **options)

    expected = [smol.complete(prompt, max_tokens=3).text for prompt in ("One, two,", "A, B,")]
    assert [choice.text for choice in complete(["One, two,", "A, B,"]).choices] == expected
    assert "".join(chunk.choices[0].text for chunk in complete("A, B,", stream=True)) == expected[1]
    assert complete([504, 505]).choices[0].text == smol.complete([504, 505], max_tokens=3).text
    scores = complete("One, two,", logprobs=2).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == ([" three", ",", " four"], [0, 6, 7])
    assert all(len(top) == 2 and sum(map(math.exp, top.values())) <= 1 for top in scores.top_logprobs)
    assert complete("One", logit_bias={"28": 100}).choices[0].text == ",,,"
