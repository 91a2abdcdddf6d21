"""A served object answers as it is now: with the user's code, and with its present settings."""

import functools
import hashlib
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import workbench
from tests.support import ROOT, library, tiny
from workbench import WorkbenchError
from workbench.engines.runners.transformers.forward import PagedForward
from workbench.engines.runners.transformers.live.user_code import find_user_code

PROMPT = library.prompt_of(70, 0)
PROMPTS = [PROMPT, PROMPT[:30], [5, 6, 7] * 9]
VECTOR = torch.linspace(-3, 3, 48)


@pytest.fixture
def yardstick(tiny_folder):
    return library.Library(tiny_folder)


@pytest.fixture
def tokenizer():
    return tiny.byte_tokenizer()


@pytest.fixture
def serve(launch, tokenizer):
    return lambda model, **options: launch(model, tokenizer=tokenizer, **options)


def check(served, yardstick):
    """Compare with `generate`. Return the replies' tokens, the largest batch and the tokens reused."""
    yardstick.generate.cache_clear()
    num_steps = len(served.steps())
    replies = library.run(served, yardstick, PROMPTS, 6)
    return (
        [reply.token_ids for reply in replies],
        served.steps().num_requests[num_steps:].max(),
        sum(reply.usage.cached_tokens for reply in replies),
    )


def card(served):
    return served._repr_mimebundle_()["text/plain"]


def steer(module, args, output):
    output[:, -1] += VECTOR


def steered(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        output = function(*args, **kwargs)
        steer(None, (), output)
        return output

    return wrapper


def global_hook(model):
    def hook(module, args, output):
        if module is model.model.layers[0]:
            steer(module, args, output)

    return torch.nn.modules.module.register_module_forward_hook(hook)


def under_a_decorator(model):
    mlp = model.model.layers[0].mlp
    return mock.patch.object(mlp, "forward", torch.no_grad()(steered(mlp.forward)))


def subclass(model):
    class Steered(modeling_llama.LlamaMLP):
        forward = steered(modeling_llama.LlamaMLP.forward)

    mlp = Steered(model.config).eval()
    return mock.patch.dict(model.model.layers[0]._modules, mlp=mlp)


def attend(module, query, *args, **kwargs):
    return sdpa_attention.sdpa_attention_forward(module, 3 * query, *args, **kwargs)


@contextmanager
def overridden_attention(model):
    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def own_attention(model):
    transformers.AttentionInterface.register("sharpened", attend)
    return mock.patch.dict(vars(model.config), _attn_implementation_internal="sharpened")


def wrapped_forward(model):
    def forward(*args, original=model.forward, **kwargs):
        return transformers.modeling_outputs.CausalLMOutput(logits=-original(*args, **kwargs).logits)

    return mock.patch.object(model, "forward", forward)


USER_CODE = {
    "a hook on model.layers.0": lambda model: model.model.layers[0].register_forward_hook(steer),
    "a global module hook": global_hook,
    "a patched forward on model.layers.0.mlp": under_a_decorator,
    "a patched forward on the model": wrapped_forward,
    "a patched LlamaMLP.forward": lambda model: mock.patch.object(
        modeling_llama.LlamaMLP, "forward", steered(modeling_llama.LlamaMLP.forward)
    ),
    "a patched modeling_llama.rotate_half": lambda model: mock.patch.object(
        modeling_llama, "rotate_half", lambda rows: rows.flip(-1)
    ),
    "the class Steered": subclass,
    "the attention function 'sharpened'": own_attention,
    "the attention function 'sdpa'": overridden_attention,
    "a patched sdpa_attention.": lambda model: mock.patch.multiple(
        sdpa_attention,
        use_gqa_in_sdpa=lambda *args, **kwargs: False,
        repeat_kv=lambda heads, count: heads.flip(1).repeat_interleave(count, 1),
    ),
}


def test_user_code_runs_as_under_generate_for_as_long_as_it_is_there(serve, yardstick):
    served = serve(yardstick.model, max_step_tokens=48, speculate=True)
    plain, live_model = check(served, yardstick)[0], served._deployment.live_model
    for what, install in USER_CODE.items():
        with install(yardstick.model):
            assert "one request at a time" in card(served)
            assert what in card(served)
            tokens, batch, reused = check(served, yardstick)
            assert (tokens != plain, batch, reused, live_model.has_user_code) == (True, 1, 0, True), what
        tokens, batch, _ = check(served, yardstick)
        assert (tokens, batch > 1, live_model.has_user_code) == (plain, True, False), what
        assert "one request at a time" not in card(served)


@pytest.mark.parametrize("family", ["llama", "phi3-longrope", "lfm2-hybrid"])
def test_a_hook_from_before_the_launch_follows_its_strength_and_survives_a_pause(serve, tmp_path, family):
    yardstick, strength, shapes = library.Library(tiny.save(family, tmp_path / family)), 1, []

    def hook(module, args, output):
        shapes.append(output.shape[:2])
        output[:, -1] += strength * VECTOR

    handle = yardstick.model.model.layers[0].register_forward_hook(hook)
    served = serve(yardstick.model, speculate=family == "llama")
    first = check(served, yardstick)[0]
    strength = -2
    assert check(served, yardstick)[0] != first

    running = library.start(served, PROMPT[:50], 60)
    running.read(12)
    with served.paused():
        shapes.clear()
    reply = workbench.Stream(running).reply
    assert served.requests().num_preemptions.iloc[-1] == 1
    assert set(shapes[1:]) == {(1, 1)}
    yardstick.check(PROMPT[:50], reply)
    handle.remove()
    assert check(served, yardstick)[1] == 3


@pytest.mark.colab
def test_under_a_hook_a_reply_crosses_long_ropes_threshold(serve, tmp_path):
    yardstick = library.Library(tiny.save("phi3-longrope", tmp_path))
    yardstick.model.lm_head.register_forward_hook(lambda *_: None)
    library.run(serve(yardstick.model), yardstick, [PROMPT[:50]], 12)


def test_a_continuation_is_scored_as_a_steered_model_would_write_it(serve, yardstick, tokenizer):
    yardstick.model.model.layers[0].register_forward_hook(steer)
    prompt, continuation = tokenizer.encode("The sky is"), tokenizer.encode(" blue")
    output = yardstick.model.generate(
        torch.tensor([prompt]),
        max_new_tokens=len(continuation),
        prefix_allowed_tokens_fn=lambda _, ids: [continuation[len(ids) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.cat(output.logits).log_softmax(-1)[range(len(continuation)), continuation].sum()
    scored = serve(yardstick.model).score(" blue", prompt="The sky is")
    assert scored.logprob[0] == pytest.approx(expected.item(), abs=1e-3)


def test_user_code_sees_no_dropout_and_leaves_mode_and_random_state_alone(serve, yardstick):
    settings = peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.5, init_lora_weights=False)
    base = yardstick.model
    model = yardstick.model = peft.get_peft_model(base, settings).eval()
    base.gradient_checkpointing_enable()
    original = base.forward
    base.forward = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    yardstick.generate(tuple(PROMPT), 6)
    model.train()
    random_state = torch.get_rng_state()
    served = serve(model)
    library.run(served, yardstick, [PROMPT], 6)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model.eval().training
    served.stop()
    assert "training" not in vars(torch.nn.Module)


def test_a_hook_on_a_wrapper_applies(serve, yardstick):
    model = peft.get_peft_model(yardstick.model, peft.LoraConfig(target_modules=["v_proj"]))
    served = serve(model)

    def favour(module, args, output):
        output.logits[..., 77] += 100

    model.register_forward_hook(favour)
    assert served.complete(PROMPT, max_tokens=2, temperature=0).token_ids == [77, 77]


def test_a_change_that_no_batch_can_follow_runs_one_request_at_a_time(serve, yardstick):
    served = serve(yardstick.model)
    yardstick.model.config.is_causal = False
    assert check(served, yardstick)[1:] == (1, 0)
    assert "one request at a time" in card(served)
    del yardstick.model.config.is_causal
    assert check(served, yardstick)[1] == 3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_librarys_own_models_have_no_user_code(family):
    kind, settings, _ = tiny.FAMILIES[family]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **settings)
        assert find_user_code([transformers.AutoModelForCausalLM.from_config(config)]) is None


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_an_optimizer_runs_into_is_computed_again(serve, yardstick, fused):
    model, real = yardstick.model, PagedForward.__call__
    served, optimizer = serve(model), torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    pending = [optimizer.step]

    def forward(self, chunks):
        logits = real(self, chunks)
        while pending:
            pending.pop()()
        return logits

    with mock.patch.object(PagedForward, "__call__", forward):
        library.run(served, yardstick, [PROMPT], 6)
    assert served.requests().num_preemptions.iloc[-1] == 1


def test_the_tokenizer_the_template_and_the_generation_config_are_followed(serve, yardstick, tokenizer):
    model, template, tokenizer.chat_template = yardstick.model, tokenizer.chat_template, None
    served = serve(model)
    with pytest.raises(WorkbenchError, match="no chat template"):
        served.ask("Hi")

    def compare():
        messages = [{"role": "user", "content": "Hi there"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
        reply = served.ask("Hi there", max_tokens=12)
        assert (reply.usage.prompt_tokens, reply.token_ids) == (len(prompt), expected)
        return expected

    tokenizer.chat_template = template
    compare()
    assert served._deployment.can_chat
    tokenizer.chat_template = "<tool_call>{{ messages[0].content }}</tool_call>"
    compare()
    assert served._deployment.info.tool_format == "hermes"
    tokenizer.add_tokens(["there"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    compare()
    model.generation_config.repetition_penalty = 0.2
    model.generation_config.eos_token_id = compare()[0]
    assert len(compare()) == 1
    assert served._deployment.info.defaults.repetition_penalty == 0.2


def test_a_generation_config_is_followed_however_it_is_written(serve, yardstick):
    model, config = yardstick.model, yardstick.model.generation_config
    served, answers = serve(model), []

    def compare():
        answers.append(model.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0, len(PROMPT) :].tolist())
        assert served.complete(PROMPT, max_tokens=6).token_ids == answers[-1]
        assert answers[-1] not in answers[:-1]
        return answers[-1]

    config.suppress_tokens = [0] * 2000
    config.suppress_tokens[0] = compare()[0]
    config.suppress_tokens = range(compare()[0] + 1)
    config.repetition_penalty = np.float64(0.2)
    config.eos_token_id = np.int64(compare()[0])
    config.num_beams = 2
    with pytest.raises(WorkbenchError, match="num_beams"):
        served.complete(PROMPT)
    config.num_beams = 1
    assert len(compare()) == 1


def test_the_fingerprint_covers_all_that_answers_depend_on(serve, yardstick, tokenizer):
    model = yardstick.model
    live_model = serve(model)._deployment.live_model

    def fingerprint():
        live_model.refresh_fingerprint()
        return live_model.fingerprint

    seen = [fingerprint()]
    model.train().gradient_checkpointing_enable()
    model(torch.tensor([PROMPT]), output_hidden_states=True)
    tokenizer(["a"], truncation=True, max_length=8)
    assert fingerprint() == seen[0]
    for holder, name, value in [
        (model.model.norm, "variance_epsilon", 0.5),
        (model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 2),
        (model.model.norm, "variance_epsilon", np.float32(0.1)),
        (model.model.norm, "variance_epsilon", np.float32(0.2)),
        (model.model, "activation", functools.partial(torch.nn.functional.elu, alpha=1)),
        (model.model, "activation", functools.partial(torch.nn.functional.elu, alpha=2)),
        (model.config, "num_hidden_layers", 1),
        (model.generation_config, "top_k", 3),
        (tokenizer, "chat_template", "{{ messages[0].content }}"),
        (tokenizer, "eos_token", "a"),
        (tokenizer.backend_tokenizer, "normalizer", tokenizers.normalizers.Lowercase()),
    ]:
        setattr(holder, name, value)
        assert fingerprint() not in seen, name
        seen.append(fingerprint())
    assert not live_model.has_user_code
    tokenizer.apply_chat_template = lambda *args, **kwargs: "Hi"
    fingerprint()
    assert live_model.has_user_code


def test_the_fingerprint_is_the_same_in_another_process_and_folder(launch, tiny_folder, folder):
    script = (
        "import sys, transformers\n"
        "from workbench.engines.runners.transformers.live.monitor import LiveModel, Monitor\n"
        "kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer\n"
        "Monitor(live := LiveModel(*(kind.from_pretrained(sys.argv[1]) for kind in kinds))).refresh()\n"
        "print(live.fingerprint)"
    )
    other = subprocess.check_output([sys.executable, "-c", script, folder], cwd=ROOT, text=True)
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    model, tokenizer = (kind.from_pretrained(tiny_folder) for kind in kinds)
    assert launch(model, tokenizer=tokenizer)._deployment.live_model.fingerprint == other.strip()


def test_the_hashes_in_the_keys_of_stored_checkpoints_stay_as_they_were(serve, yardstick, tokenizer):
    model = yardstick.model
    live_model = serve(model)._deployment.live_model
    config = {name: value for name, value in model.config.to_dict().items() if name != "use_cache"}
    ends = (tokenizer.eos_token, model.generation_config.eos_token_id)
    parts = (sorted(config.items()), ends, tokenizer.chat_template, sorted(tokenizer.get_vocab().items()))
    assert live_model.settings_fingerprint == hashlib.sha256(repr(parts).encode()).hexdigest()

    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) % 7 / 8).view_as(parameter)
    live_model.refresh_fingerprint()
    assert (
        live_model.weights_fingerprint == "2dffa00a53fe597889a6d945bb4b067644e50fadd87846aff0d5163e3683a47e"
    )
