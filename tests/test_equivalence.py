"""Whatever the scheduler does, greedy float32 output equals the library's `generate`."""

import random
from functools import cache

import pytest
import torch
import transformers

from tests.support import SMOL, eventually, held_blocks, tiny
from workbench.api.stream import Stream

TOLERANCE = 1e-3  # on log-probabilities


def prompt_of(length, seed):
    return random.Random(seed).choices(range(2, 258), k=length)


class Library:
    """`model.generate`, with the log-probability of each token and its lead over the runner-up."""

    def __init__(self, source, attention=None):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, attn_implementation=attention
        )
        self.generate = cache(self._generate)

    def _generate(self, prompt, num_tokens):
        output = self.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=num_tokens,
            do_sample=False,
            eos_token_id=-1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(-1).topk(2).values
        return (
            output.sequences[0, len(prompt) :].tolist(),
            best[:, 0].tolist(),
            (best[:, 0] - best[:, 1]).tolist(),
        )

    def check(self, prompt, reply):
        token_ids, logprobs, leads = self.generate(tuple(prompt), len(reply.token_ids))
        for position, (ours, logprob) in enumerate(zip(reply.token_ids, reply.tokens.logprob, strict=True)):
            assert logprob == pytest.approx(logprobs[position], abs=TOLERANCE), position
            if ours != token_ids[position]:
                assert leads[position] < TOLERANCE / 10, position
                return  # a near tie went the other way, and the texts part here


def start(model, prompt, num_tokens):
    options = {"max_tokens": num_tokens, "temperature": 0, "ignore_eos": True, "logprobs": True}
    return model._deployment.complete(prompt, options, origin="python")


def run(model, library, prompts, num_tokens):
    streams = [start(model, prompt, num_tokens) for prompt in prompts]
    replies = [Stream(stream).reply for stream in streams]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.token_ids) == num_tokens
        library.check(prompt, reply)
    return replies


def check_every_schedule(model, library, num_tokens):
    """`model` has 17 blocks and steps of 64 tokens."""
    is_paged = model._deployment.info.cache == "paged"
    short, middle, long = prompt_of(5, 1), prompt_of(40, 2), prompt_of(200, 3)

    run(model, library, [short], num_tokens)
    assert model.steps().num_requests.max() == 1

    [first] = run(model, library, [long], num_tokens)
    assert first.usage.cached_tokens == 0
    assert model.steps().prefill_tokens.tolist().count(64) == 3  # it was chunked

    [turn] = run(model, library, [long + first.token_ids + short], 4)
    assert turn.usage.cached_tokens >= 200
    [branch] = run(model, library, [long[:100] + short], 4)
    assert branch.usage.cached_tokens == (96 if is_paged else 0)

    # A warm and two cold prefixes fill the cache, so growing preempts one of them.
    run(model, library, [short, middle, long], num_tokens)
    assert model.steps().num_requests.max() == 3
    assert model.requests().num_preemptions.sum() > 0
    assert held_blocks(model) == []


@pytest.fixture(params=["plain", "packed-float16"])
def linear(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setenv("WORKBENCH_TUNING", "off")
    elif "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("this build of torch has no packed float16 kernel")
    return request.param


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def family(request, tmp_path_factory):
    folder = tiny.save(request.param, tmp_path_factory.mktemp(request.param))
    return folder, Library(folder, "eager"), tiny.FAMILIES[request.param][2]


def test_tiny_models_equal_generate(family, linear, launch):
    folder, library, cache_kind = family
    model = launch(folder, kv_tokens=272, max_step_tokens=64)
    info = model._deployment.info
    assert (info.cache, info.linear, info.dtype) == (cache_kind, linear, "float32"), info.notes
    is_known = library.model.config.model_type in ("llama", "mistral", "qwen2", "qwen3")
    assert info.layers == ("lean" if is_known and linear != "plain" else "library")
    assert any("native cache" in note for note in info.notes) == (cache_kind == "native")
    check_every_schedule(model, library, num_tokens=24)


@pytest.fixture(scope="module")
def smol_library():
    return Library(SMOL)


def test_smollm2_equals_generate(smol_library, linear, launch):
    model = launch(SMOL, name="checked", kv_tokens=272, max_step_tokens=64)
    info = model._deployment.info
    assert (info.cache, info.linear, info.layers == "lean") == ("paged", linear, linear != "plain")
    check_every_schedule(model, smol_library, num_tokens=16)


def test_a_chat_equals_generate(smol, smol_library):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    messages = [{"role": "user", "content": "Name three rivers."}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = smol_library.model.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :]
    reply = smol.ask(messages, max_tokens=24)
    assert reply.token_ids == expected.tolist()
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_float32_weights_are_not_rounded_for_speed(name, launch, tmp_path):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    folder = tiny.save(name, tmp_path, dtype=torch.float32)
    model = launch(folder, kv_tokens=272, max_step_tokens=64)
    assert model._deployment.info.linear == "packed-float32"
    check_every_schedule(model, Library(folder), num_tokens=24)


@pytest.mark.parametrize("name", ["llama", "mistral-window", "phi3-longrope", "qwen3-next-hybrid"])
def test_requests_join_and_leave_in_mid_decode(name, launch, tmp_path):
    folder = tiny.save(name, tmp_path)
    model, library = launch(folder, kv_tokens=320, max_step_tokens=48), Library(folder)
    shared = prompt_of(200, 0)
    jobs = [
        (shared[:5], 60),
        (prompt_of(40, 1), 50),
        (shared, 40),
        (shared[:40], 9),
        (prompt_of(200, 2), 20),
    ] * 2
    streams = []
    for prompt, num_tokens in jobs:
        streams.append(start(model, prompt, num_tokens))
        if len(streams) < 3:
            eventually(lambda: len(streams[-1].read(0)) > 2)
    for (prompt, _), stream in zip(jobs, streams, strict=True):
        library.check(prompt, Stream(stream).reply)
    assert model.steps().num_requests.max() > 1


def test_requests_that_arrive_together_compute_their_prefix_once(launch, tiny_folder):
    model = launch(tiny_folder)
    prompts = [prompt_of(160, 0) + prompt_of(8, seed) for seed in range(1, 7)]
    replies = run(model, Library(tiny_folder), prompts, 4)
    assert [reply.usage.cached_tokens for reply in replies] == [0] + [160] * 5


def test_the_prefix_cache_can_be_turned_off(launch, tiny_folder):
    replies = run(launch(tiny_folder, prefix_cache=False), Library(tiny_folder), [prompt_of(64, 0)] * 2, 4)
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_arithmetic_is_paged_and_close(dtype, launch, tiny_folder):
    model, prompt = launch(tiny_folder, dtype=dtype, max_step_tokens=16), prompt_of(40, 0)
    assert (model._deployment.info.cache, model._deployment.info.linear) == ("paged", "plain")
    _, expected, _ = Library(tiny_folder).generate(tuple(prompt), 1)
    assert Stream(start(model, prompt, 1)).reply.tokens.logprob[0] == pytest.approx(expected[0], abs=0.2)


def test_a_packed_kernel_that_goes_wrong_is_dropped(launch, tiny_folder, monkeypatch):
    from workbench.engines.runners.transformers.packed_linear import PackedLinear

    monkeypatch.setattr(PackedLinear, "forward", lambda self, rows: rows @ self.weight.T * 1.1)
    model = launch(tiny_folder)
    assert model._deployment.info.linear == "plain"
    assert "without packed weights" in model._repr_mimebundle_()["text/plain"]
    run(model, Library(tiny_folder), [prompt_of(20, 0)], 8)
