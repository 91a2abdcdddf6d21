"""Speculation changes how many steps a reply takes, and nothing else."""

import pytest

import workbench
from tests.support import arriving_together, held_blocks, library, servers, tiny
from workbench.api.stream import Stream

# Few tokens, so that a random model's text repeats in part: some draft tokens hold and some do not.
FEW = {"logit_bias": dict.fromkeys(range(70, 73), 30), "ignore_eos": True, "max_tokens": 90, "logprobs": 1}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 1},
    {"temperature": 0.7, "seed": 2, "top_k": 2, "frequency_penalty": 0.05, "repetition_penalty": 1.01},
]


@pytest.mark.parametrize("engine", ["transformers", "window", "llama.cpp", "mlx"])
def test_it_gives_the_plain_tokens_greedy_sampled_and_preempted(
    engine, launch, tiny_folder, tiny_gguf, tmp_path
):
    servers.need(engine)
    source = {"llama.cpp": tiny_gguf}.get(engine) or (
        tiny.save("mistral-window", tmp_path) if engine == "window" else tiny_folder
    )
    options = {"engine": engine.replace("window", "transformers"), "kv_tokens": 256, "max_step_tokens": 32}
    plain, model = launch(source, name="plain", **options), launch(source, speculate=True, **options)
    prompts = [library.prompt_of(20, n) for n in range(3)]
    with arriving_together(model, 3):
        streams = [
            model._deployment.complete(p, FEW | s, origin="python")
            for p, s in zip(prompts, SETTINGS, strict=True)
        ]
    for prompt, settings, stream in zip(prompts, SETTINGS, streams, strict=True):
        reply, expected = Stream(stream).reply, plain.complete(prompt, **FEW | settings)
        assert reply.token_ids == expected.token_ids
        tolerance = 0.05 if engine == "llama.cpp" else library.TOLERANCE  # its cache is in float16
        assert reply.tokens.logprob.tolist() == pytest.approx(expected.tokens.logprob.tolist(), abs=tolerance)
    steps = model.steps()
    assert 0 < steps.accepted_tokens.sum() < steps.drafted_tokens.sum()
    assert (model.requests().num_preemptions.sum() > 0, held_blocks(model)) == (True, [])

    # What it leaves in the cache holds no rejected draft token.
    again = [prompts[-1] + reply.token_ids[:70] for _ in range(2)]
    later, expected = (
        m.complete(prompt, **FEW | {"max_tokens": 4}) for m, prompt in zip((model, plain), again, strict=True)
    )
    assert later.tokens.logprob.tolist() == pytest.approx(expected.tokens.logprob.tolist(), abs=tolerance)


def test_a_cache_that_cannot_be_cut_back_refuses_it(launch, tmp_path):
    with pytest.raises(workbench.WorkbenchError, match="Leave out --speculate"):
        launch(tiny.save("mamba", tmp_path), speculate=True)
