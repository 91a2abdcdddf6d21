"""Echoing, tokenizing and filling in the middle, over HTTP and from Python."""

import pytest

import workbench
from tests.support.byte_tokenizer import END

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_echo_has_an_entry_for_the_end_token_too(client, launch, scripted_folder):
    launch(scripted_folder, context=16)
    options = {"model": "tiny", "echo": True, "logprobs": 1}
    [ended] = client.completions.create(prompt="abc", max_tokens=1, logit_bias={END: 100}, **options).choices
    [full] = client.completions.create(prompt="x" * 16, max_tokens=0, **options).choices
    assert (ended.text, len(ended.logprobs.tokens), len(full.logprobs.tokens)) == ("abc", 4, 16)


def test_tokenize_and_detokenize(http, model):
    def post(route, **fields):
        return http.post(route, json={"model": model.name, **fields}).json()

    text = "雪 " + "word " * 9000  # beyond the context, which is when people ask
    counted = post("/tokenize", prompt=text)
    assert (counted["count"] > counted["max_model_len"], post("/detokenize", tokens=counted["tokens"])) == (
        True,
        {"prompt": text},
    )
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert (
        post("/tokenize", messages=messages)["count"] == model.ask(messages, max_tokens=1).usage.prompt_tokens
    )
    assert "token id 99999" in post("/detokenize", tokens=[99_999])["error"]["message"]


def test_a_model_without_such_tokens_refuses_a_suffix(model):
    with pytest.raises(workbench.WorkbenchError, match="no fill-in-the-middle tokens"):
        model.complete("def f(", suffix="):")
