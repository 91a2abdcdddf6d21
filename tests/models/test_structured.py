"""Grammars on real runners and real tokenizers."""

import re

import pydantic
import pytest

from tests.support import servers, tiny
from tests.support.samples import Order


@pytest.mark.parametrize("engine", ["transformers", "llama.cpp", "mlx"])
def test_each_request_of_a_batch_has_its_own_shape(engine, launch, tiny_folder, tiny_gguf):
    servers.need(engine)
    model = launch(tiny_gguf if engine == "llama.cpp" else tiny_folder, engine=engine)
    free = {"max_tokens": 30, "ignore_eos": True}
    alone = model.ask("Hi", **free).token_ids
    shapes = [{"schema": Order}, {"choices": ["yes", "no", "not 雪"]}, {"regex": r"\d{3}/[a-c]+\n"}]
    streams = [model.stream("Hi", temperature=2, seed=seed, **shape) for seed in range(3) for shape in shapes]
    assert model.ask("Hi", **free).token_ids == alone
    replies = [stream.reply for stream in streams]
    assert all(isinstance(reply.parsed, Order) for reply in replies[0::3])
    assert {reply.parsed for reply in replies[1::3]} <= {"yes", "no", "not 雪"}
    assert all(re.fullmatch(r"[0-9]{3}/[a-c]+\n", reply.text) for reply in replies[2::3])
    assert ({reply.finish_reason for reply in replies}, model.steps().num_requests.max() > 1) == (
        {"stop"},
        True,
    )
    assert model.complete("Hi", choices=[" a", " b"]).text in (" a", " b")


def test_a_real_model_fills_a_class_and_picks_a_choice(smol):
    class City(pydantic.BaseModel):
        name: str
        country: str

    assert smol.ask("Describe Paris as JSON, with its name and country.", schema=City).parsed.name == "Paris"
    assert smol.ask("Which is a fruit: car or apple? One word.", choices=["Car", "Apple"]).parsed == "Apple"
    assert isinstance(
        smol.ask("Give a JSON object with one key, age.", schema=dict, max_tokens=60).parsed, dict
    )


def test_sentencepiece_gives_no_stray_space(launch, tmp_path):
    folder = tiny.save("llama", tmp_path, vocab_size=272)
    tiny.sentencepiece_tokenizer().save_pretrained(folder)
    model = launch(folder)
    assert {model.ask("red", choices=["red", "blue"], temperature=9, seed=n).text for n in range(8)} == {
        "red",
        "blue",
    }
    assert model.ask("red", regex=" red").text == " red"
