"""A model object of the notebook, served in place."""

import asyncio
import gc
import threading
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers

import workbench
from tests.support import eventually, library, servers, tiny
from tests.support.library import train
from workbench import WorkbenchError
from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.attention import KVPages
from workbench.engines.runners.kernels.cpu.pool import ThreadPool
from workbench.engines.runners.transformers.live.module_view import module_view_of
from workbench.types.requests import EngineCommand

PROMPT = library.prompt_of(70, 0)


@pytest.fixture
def yardstick(tiny_folder):
    return library.Library(tiny_folder)


@pytest.fixture
def serve(launch):
    return lambda model, **options: launch(model, tokenizer=tiny.byte_tokenizer(), **options)


def check(served, yardstick):
    yardstick.generate.cache_clear()
    return library.run(served, yardstick, [PROMPT], 8)[0]


def state_of(model):
    return [
        (name, id(module), module.training, sorted(vars(module)), len(module._forward_hooks))
        for name, module in model.named_modules()
    ] + [
        (model.config.to_json_string(), model.config._attn_implementation),
        [(id(p), p.data_ptr(), p._version, p.dtype, p.requires_grad, id(p.grad)) for p in model.parameters()],
        [(id(buffer), buffer._version) for buffer in model.buffers()],
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2-softcap", "phi3-longrope", "gpt2", "lfm2-hybrid"])
def test_an_object_answers_as_it_generates_and_is_left_as_it_was(serve, tmp_path, family):
    folder = tiny.save(family, tmp_path / family)
    yardstick, model = library.Library(folder, "eager"), library.Library(folder).model.train()
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    before = state_of(model)
    served = serve(model)
    library.run(served, yardstick, [PROMPT, PROMPT[:30], PROMPT[5:]], 8)
    with served.paused():
        assert state_of(model) == before
    check(served, yardstick)
    assert (served.name, served._deployment.info.cache) == (f"{family}-live", tiny.FAMILIES[family][2])
    served.stop()
    assert state_of(model) == before
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()


def test_no_weight_is_copied_and_none_is_held_after_a_stop(serve, tiny_folder):
    model = library.Library(tiny_folder).model
    served, weight = serve(model), weakref.ref(model.lm_head.weight)
    assert module_view_of(model).lm_head.weight is weight()
    assert workbench.plan(model, tokenizer=tiny.byte_tokenizer()).engines.weights_bytes["transformers"] == 0
    served.map(["a"], "{item}", max_tokens=1)
    served.stop()
    del model
    gc.collect()
    assert weight() is None


def _step(model):
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def _keys(model):
    return model.model.layers[0].self_attn.k_proj


@pytest.mark.parametrize(
    "change",
    [
        _step,
        lambda model: _keys(model).weight.data.neg_(),
        lambda model: _keys(model).weight.data[3, 5].add_(3),
        lambda model: setattr(_keys(model), "weight", torch.nn.Parameter(_keys(model).weight.flip(0))),
        lambda model: peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
        ),
        lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    ],
    ids=[
        *("optimizer", "data", "one value", "new parameter", "adapter", "attribute", "module", "buffer"),
        *("config", "vocabulary"),
    ],
)
def test_a_change_outside_a_pause_is_not_served_from_the_cache(serve, yardstick, change):
    served = serve(yardstick.model)
    check(served, yardstick)
    assert check(served, yardstick).usage.cached_tokens == 64
    change(yardstick.model)
    assert check(served, yardstick).usage.cached_tokens == 0
    assert check(served, yardstick).usage.cached_tokens == 64


def test_a_peft_model_follows_its_switches(serve, tiny_folder, tmp_path):
    yardstick = train(tiny_folder, tmp_path / "lora")
    served = serve(torch.compile(yardstick.model, backend="eager"))
    tuned = check(served, yardstick).token_ids
    with yardstick.model.disable_adapter():
        assert check(served, yardstick).token_ids != tuned
    yardstick.model = yardstick.model.merge_and_unload()
    assert check(served, yardstick).token_ids == tuned


def all_pages():
    return sum(found.num_bytes for found in gc.get_objects() if type(found) is KVPages)


def test_a_pause_frees_the_cache_and_requests_wait_and_resume(serve, yardstick):
    served = serve(yardstick.model)
    telemetry, running = served._deployment.telemetry, library.start(served, PROMPT, 400)
    running.read(2)
    pages_before = all_pages()
    with served.paused():
        num_steps = len(served.steps())
        assert not telemetry.snapshot().blocks
        assert all_pages() < pages_before
        waiting = served.stream("Hello", max_tokens=3)
        with served.paused():
            yardstick.model.generate(torch.tensor([PROMPT]), max_new_tokens=2)
        waits = (lambda: served.ask("Hi"), lambda: waiting.reply, lambda: served.map(["a"], "{item}"))
        for wait in (*waits, lambda: asyncio.run(anext(aiter(waiting)))):
            with pytest.raises(WorkbenchError, match="would never end"):
                wait()
        with pytest.raises(WorkbenchError, match="paused for the notebook"):
            served._deployment.send_command(EngineCommand.RESUME)
        (other := threading.Thread(target=served.complete, args=("a",), kwargs={"max_tokens": 1})).start()
        eventually(lambda: len(telemetry.snapshot(last=0).requests) == 3)
        assert len(served.steps()) == num_steps
    other.join()
    assert waiting.reply.usage.completion_tokens
    yardstick.check(PROMPT, workbench.Stream(running).reply)


def test_an_error_in_a_pause_gives_the_model_back_to_the_engine(serve, yardstick):
    served = serve(yardstick.model)
    with pytest.raises(ZeroDivisionError), served.paused():
        _step(yardstick.model) or 1 / 0
    check(served, yardstick)
    served._deployment.send_command(EngineCommand.PAUSE)
    with served.paused():
        pass
    assert served._deployment.shown_state == "paused"
    served._deployment.send_command(EngineCommand.RESTART)
    with served.paused():
        _step(yardstick.model)
    eventually(lambda: served.status == "ready")
    check(served, yardstick)
    served.stop()
    with pytest.raises(WorkbenchError, match="is stopped"), served.paused():
        pass


def test_a_checkpoint_knows_the_weights_by_their_values(serve, tiny_folder, tmp_path):
    def num_reused(served):
        served.map(["a"], "{item}", max_tokens=2, checkpoint=tmp_path / "rows.db")
        return served.last_map._results.counts["reused"]

    assert num_reused(serve(library.Library(tiny_folder).model)) == 0
    served = serve(model := library.Library(tiny_folder).model)
    assert num_reused(served) == 1
    _keys(model).weight.data.neg_()
    assert [num_reused(served), num_reused(served)] == [0, 1]
    with served.paused():
        job = served.start_map(["a"], "{item}", max_tokens=2, checkpoint=tmp_path / "rows.db")
        _step(model)
    job.wait()
    assert (job._results.counts["reused"], job._results.counts["computed"], num_reused(served)) == (0, 1, 1)


def test_diverged_or_converted_weights_are_explained_until_they_are_put_right(serve, yardstick):
    served, weight = serve(yardstick.model), _keys(yardstick.model).weight
    saved = weight.data.clone()
    weight.data.fill_(torch.nan)
    with pytest.raises(WorkbenchError, match="before the training diverged"):
        served.ask("Hi")
    weight.data.copy_(saved)
    yardstick.model.double()
    with pytest.raises(WorkbenchError, match=r"now in float64 on cpu.*Move it back"):
        served.ask("Hi")
    yardstick.model.bfloat16()
    served.ask("Hi", max_tokens=2)
    assert (served._deployment.info.dtype, served._deployment.info.cache) == ("bfloat16", "paged")
    yardstick.model.float()
    check(served, yardstick)


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [
        (lambda m: m, {"tokenizer": None}, "needs its transformers tokenizer"),
        (lambda m: m, {"dtype": "bfloat16"}, "does not apply to a model object"),
        (lambda m: m, {"keep": True}, "does not apply"),
        (lambda m: m, {"in_kernel": False}, "does not apply"),
        (lambda m: m, {"engine": "mlx"}, "does not apply"),
        (lambda m: m.model, {}, "not a causal language model"),
        (lambda m: torch.nn.Linear(2, 2), {}, "not a causal language model"),
        (lambda m: m.to("meta"), {}, "meta device.*embed_tokens"),
        (lambda m: m.double(), {}, "float64 cannot be served"),
        (lambda m: m.name_or_path, {}, "only with a model object"),
        (
            lambda m: peft.get_peft_model(
                m, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            {},
            "PROMPT_TUNING adapter",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(yardstick, wrap, options, message):
    with pytest.raises(WorkbenchError, match=message):
        workbench.launch(wrap(yardstick.model), **{"tokenizer": tiny.byte_tokenizer()} | options)


def test_only_an_object_can_be_paused_for_its_owner(launch, tiny_folder):
    with (
        pytest.raises(WorkbenchError, match="not launched from a model object"),
        launch(tiny_folder).paused(),
    ):
        pass


def test_a_quantized_model_with_an_adapter_trains_and_is_served(serve, tmp_path):
    servers.need("bitsandbytes")
    folder = tiny.save("llama", tmp_path / "wide", sizes={"hidden_size": 192, "intermediate_size": 128})
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    model = peft.get_peft_model(
        peft.prepare_model_for_kbit_training(model), peft.LoraConfig(target_modules=["v_proj"])
    )
    served = serve(model)
    before = served.score("some text").logprob[0]
    with served.paused():
        _step(model.train())
    assert served.score("some text").logprob[0] != before


def test_layers_are_multiplied_in_place_and_follow_their_weights(serve, tmp_path):
    sizes = {"intermediate_size": 1408, "mlp_bias": True, "initializer_range": 0.05}
    yardstick = library.Library(tiny.save("llama", tmp_path / "wide", sizes=sizes))
    served, before = serve(yardstick.model), state_of(yardstick.model)
    with mock.patch.object(ThreadPool, "run", autospec=True, side_effect=ThreadPool.run) as run:
        check(served, yardstick)
    assert any(jobs.UNPACKED in call.args[1].records["kind"] for call in run.mock_calls)
    assert state_of(yardstick.model) == before
    for parameter in yardstick.model.model.layers[0].mlp.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    check(served, yardstick)
