"""A folder's files must describe one model, and the model must not change with them once it runs."""

import json
import os
import re
import shutil
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import workbench
from tests.support import library, servers, tiny
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.plans import command_of, planned
from workbench.engines.external.gpu_servers import Vllm
from workbench.engines.text import generation_config
from workbench.planning import launch_planner
from workbench.planning.sources import engine_folder
from workbench.types.generation import TokenRules

PROMPT = library.prompt_of(12, 0)
WEIGHTS, GENERATION, TOKENIZER = "model.safetensors", "generation_config.json", "tokenizer_config.json"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_folder.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return library.Library(tiny.save("llama", tmp_path_factory.mktemp("newer"), seed=1))


def add_tokens(folder, *, special, template=tiny.TEMPLATE):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens([f"<{n}>" for n in range(7)], special_tokens=special)
    tokenizer.save_pretrained(folder)


def save_a_pickle(folder, tensors):
    torch.save(tensors, folder / "pytorch_model.bin")
    os.utime(folder / WEIGHTS, (0, 0))


def save_twice_by_name(folder, model):
    (folder / WEIGHTS).rename(folder / "model_best.safetensors")
    save_file(model.state_dict(), folder / "model_last.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda f, m: m.save_pretrained(f, max_shard_size="90KB"),
            "two sets of weights, model.safetensors and",
        ),
        (
            lambda f, m: save_a_pickle(f, {k: t.bfloat16() for k, t in m.state_dict().items()}),
            "newer pytorch_model",
        ),
        (lambda f, m: save_a_pickle(f, m.state_dict()), "newer pytorch_model"),  # in another dtype
        (save_twice_by_name, "two sets of weights, model_best.safetensors and model_last"),
        (lambda f, _: edit_config(f, num_hidden_layers=1), r"gives 1 layers.* model\.layers\.1\..* --force"),
        (lambda f, _: edit_config(f, num_hidden_layers=3), "gives 3 layers, and the weights have only 2"),
        (lambda f, _: edit_config(f, transformers_weights="best.safetensors"), "names best.safetensors"),
        (
            lambda f, _: edit_config(f, quantization_config={"load_in_4bit": True}),
            "Remove quantization_config",
        ),
        (
            lambda f, _: edit_weights(f, lambda t: t.update({"a.absmax": torch.ones(1)})),
            "no quantization_config",
        ),
        (lambda f, _: add_tokens(f, special=False), "added token <6>.* resize_token_embeddings"),
        (lambda f, _: add_tokens(f, special=True, template="<6>"), "added token <6>"),
        (
            lambda f, _: tiny.sentencepiece_tokenizer().save_pretrained(f),
            "has 270 tokens.* embeddings for 264",
        ),
        (lambda f, _: edit_config(f, file=GENERATION, eos_token_id=260), "token 260.* only 258"),
        (lambda f, _: (f / "tokenizer.json").write_text("{"), r"tokenizer\.json cannot be read"),
        (lambda f, _: (f / GENERATION).write_text('{"top_k": 5,}'), "generation_config.json cannot be read"),
        (
            lambda f, _: edit_config(f, tie_word_embeddings="false"),
            "tie_word_embeddings must be true or false",
        ),
        (lambda f, _: edit_config(f, rope_parameters={"rope_theta": "1e4"}), "rope_theta must be a number"),
        (
            lambda f, _: edit_config(f, embedding_multiplier="12"),
            "embedding_multiplier must be written without",
        ),
        (lambda f, _: edit_config(f, file=TOKENIZER, eos_token=1), "tokenizer_config.json .* eos_token must"),
        (
            lambda f, _: edit_config(f, file=GENERATION, do_sample="no"),
            "generation_config.json .* do_sample must",
        ),
        (
            lambda f, _: edit_config(f, file=GENERATION, max_new_tokens="5"),
            "config.json .* max_new_tokens must",
        ),
        (lambda f, _: edit_config(f, file=GENERATION, num_beams=4), "sets num_beams.* --force"),
    ],
)
def test_files_that_disagree_are_refused_on_every_engine(folder, newer, change, message):
    change(folder, newer.model)
    for engine in ("transformers", "mlx", "vllm", "sglang"):
        with pytest.raises(workbench.WorkbenchError, match=message):
            planned(folder, engine)


@pytest.mark.parametrize(
    "change",
    [
        lambda f: save_a_pickle(f, {k: t.half() for k, t in load_file(f / WEIGHTS).items()}),
        lambda f: save_a_pickle(f, {k: t.t().contiguous().t() for k, t in load_file(f / WEIGHTS).items()}),
        lambda f: edit_config(f, file=GENERATION, penalty_alpha=0.6, top_k=1, max_length=float("inf")),
        lambda f: (
            edit_config(f, file=TOKENIZER, added_tokens_decoder={258: {"content": "<|done|>"}}),
            edit_config(f, file=GENERATION, eos_token_id=258),
        ),
        lambda f: (
            edit_config(f, auto_map={"AutoConfig": "own.Config"}),
            edit_weights(f, lambda t: t.update({"model.layers.0.mlp.lora_A.speech.weight": torch.ones(1)})),
        ),
    ],
)
def test_files_that_only_seem_to_disagree_are_planned(folder, change):
    change(folder)
    assert not any("forced" in note for note in planned(folder, "vllm").notes)


def test_what_is_wrong_with_a_pickle_is_named(launch, folder):
    tensors = load_file(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    torch.save({f"policy.{name}": tensor for name, tensor in tensors.items()}, folder / "pytorch_model.bin")
    with pytest.raises(workbench.WorkbenchError, match=r"names such as policy\.lm_head.* wrapper"):
        launch(folder)
    torch.save({"a.lora_A.weight": torch.ones(1)}, folder / "pytorch_model.bin")
    with pytest.raises(workbench.WorkbenchError, match="merge_and_unload"):
        launch(folder)
    torch.save(tensors, folder / "pytorch_model.bin")
    edit_config(folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(workbench.WorkbenchError, match="Remove quantization_config"):
        launch(folder)


def test_an_embedders_folder_is_checked_too(folder):
    edit_config(folder, architectures=["BertModel"])
    tiny.sentencepiece_tokenizer().save_pretrained(folder)
    with pytest.raises(workbench.WorkbenchError, match=r"has 270 tokens.* embeddings for 264"):
        planned(folder, "transformers")
    (folder / "config.json").rename(folder / "adapter_config.json")
    (folder / "modules.json").write_text("[]")
    with pytest.raises(workbench.WorkbenchError, match=r"is an adapter.* Merge it"):
        planned(folder, "transformers")


def test_tensors_that_the_config_has_no_place_for_are_refused_unless_forced(launch, folder):
    name = "model.layers.0.self_attn.q_proj.bias"
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(48)}))
    with pytest.raises(workbench.WorkbenchError, match=f"no place for 1 .* {name}"):
        launch(folder)
    edit_config(folder, num_hidden_layers=1)
    assert "It is forced" in launch(folder, force=True)._repr_mimebundle_()["text/plain"]


def test_harmless_leftovers_are_passed_over(launch, folder, tiny_folder):
    leftovers = ("v_head.summary.weight", "model.layers.2.eh_proj.weight", "model.layers.0.self_attn.k_scale")
    edit_weights(folder, lambda tensors: tensors.update(dict.fromkeys(leftovers, torch.ones(1))))
    save_a_pickle(folder, load_file(folder / WEIGHTS))
    (folder / f"{WEIGHTS}.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    edit_config(folder, file=GENERATION, typical_p=0.5, length_penalty=2, max_length=20, chat_format="chatml")
    add_tokens(folder, special=True)
    library.run(model := launch(folder), library.Library(tiny_folder), [PROMPT], 4)
    assert (model._deployment.info.notes, model._deployment.info.adjustments) == ((), set())
    with pytest.raises(workbench.WorkbenchError, match="no embedding for the prompt's token <6>"):
        model.complete("a<6>")


@pytest.mark.parametrize("engine", ["transformers", "mlx"])
def test_an_engine_reads_only_the_shards_of_the_index(launch, folder, newer, engine):
    servers.need(engine)
    folder = folder.rename(folder.with_name("run[1]*"))
    stale = (folder / WEIGHTS).rename(folder / "stale")
    newer.model.save_pretrained(folder, max_shard_size="90KB")
    index = folder / f"{WEIGHTS}.index.json"
    index.write_text(index.read_text().replace('"model-', '"part-'))
    for shard in folder.glob("model-*"):
        shard.rename(folder / shard.name.replace("model-", "part-"))
    stale.rename(folder / "model-00001-of-00001.safetensors")
    library.run(launch(folder, engine=engine), newer, [PROMPT], 4)


@pytest.mark.parametrize(
    ("engine", "dtype"),
    [("transformers", None), ("transformers", "bfloat16"), ("mlx", "bfloat16"), ("llama.cpp", None)],
)
def test_a_running_model_does_not_change_with_its_file(launch, folder, tiny_gguf, engine, dtype):
    servers.need(engine)
    is_gguf = engine == "llama.cpp"
    file = shutil.copy(tiny_gguf, folder / "m.gguf") if is_gguf else folder / WEIGHTS
    model = launch(file if is_gguf else folder, engine=engine, dtype=dtype, prefix_cache=False)
    before = model.complete(PROMPT, max_tokens=4, ignore_eos=True).token_ids
    assert str(file) not in [region.path for region in psutil.Process().memory_maps()]
    file.write_bytes(bytes(file.stat().st_size))
    assert model.complete(PROMPT, max_tokens=4, ignore_eos=True).token_ids == before


@pytest.mark.parametrize("engine", ["transformers", "mlx"])
def test_the_generation_configs_bans_apply_as_in_generate(launch, folder, engine):
    servers.need(engine)
    reference, settings, answers = library.Library(folder).model, {}, []

    def generate(**more):
        settings.update(more)
        answers.append(reference.generate(torch.tensor([PROMPT]), **settings)[0, len(PROMPT) :].tolist())
        return answers[-1]

    answer = generate(max_new_tokens=24)
    answer = generate(begin_suppress_tokens=answer[:1])
    answer = generate(suppress_tokens=[answer[1], 999])
    answer = generate(bad_words_ids=[answer[2:4]])
    answer = generate(no_repeat_ngram_size=1)
    answer = generate(eos_token_id=[1, answer[5]], min_new_tokens=8)
    assert len(set(map(tuple, answers))) == len(answers)
    edit_config(folder, file=GENERATION, **settings)
    model = launch(folder, engine=engine, speculate=True)
    assert list(model.complete(PROMPT).token_ids) == answer
    assert model._deployment.info.adjustments == {"generation_config"}
    assert model.ask("Hi", choices=["HiHi"]).text == "HiHi"  # a grammar wins over a ban
    with pytest.raises(workbench.WorkbenchError, match=r"no_repeat_ngram_size.* --engine transformers"):
        planned(folder, "vllm")


def test_each_setting_of_a_generation_config_has_been_decided():

    applied = {
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop_strings"),
        *("max_new_tokens", "eos_token_id", *TokenRules.__struct_fields__),
    }
    refused = {
        *generation_config._UNSUPPORTED,
        *generation_config._UNSUPPORTED_IF_SAMPLING,
        *generation_config._UNSUPPORTED_IF_GREEDY,
    }
    limits = {"max_length", "max_time", "forced_eos_token_id"}  # they only cut one call of `generate` short
    of_beams = {"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"}
    others = {
        "renormalize_logits",
        "remove_invalid_values",
        "bos_token_id",
        "pad_token_id",
        "decoder_start_token_id",
    }
    of_speed_and_output = (
        "cache|compile|assistant|output_|return_|lookup|matching|lookbehind|mtp|speculation|batching|prefill"
    )
    undecided = set(vars(transformers.GenerationConfig())) - applied - refused - limits - of_beams - others
    assert {name for name in undecided if not re.search(f"^_|version|{of_speed_and_output}", name)} == set()


def test_a_server_is_told_what_it_would_miss(launch, folder, monkeypatch):
    template = "{% for m in messages %}{% generation %}{{ m.content }}<|done|>{% endgeneration %}{% endfor %}"
    tiny.with_tokens(folder, ["<|done|>", "<|sep|>"], template)
    edit_config(folder, file=GENERATION, suppress_tokens=[7], stop_strings=["END"])
    with ExitStack() as stack:

        def command(_, launched):
            started.append(stack.enter_context(servers.scripted(launched.port, owned_by="vllm")))
            return ["sleep", "600"]

        started = []
        monkeypatch.setattr(Vllm, "command", command)
        monkeypatch.setattr(Vllm, "_socket_name", None)
        monkeypatch.setattr(launch_planner.environments, "require", lambda *_: sys.executable)
        model = launch(folder, engine="vllm", in_kernel=None)
        model.ask("Hi", logit_bias={8: 1})
        model.complete("Hi", max_tokens=1, stop="<|sep|>")
        chat, completion = started[0].bodies[-2:]
        assert (chat["stop"], chat["logit_bias"], chat["temperature"]) == (["END"], {"7": -100, "8": 1}, 0)
        assert (chat["stop_token_ids"], completion["stop_token_ids"]) == ([258], [259])
        assert model._deployment.info.adjustments == {"end_of_turn", "generation_config"}


def test_vllm_gets_an_adapters_settings_and_only_a_plain_lora(tiny_folder, tmp_path):
    library.train(tiny_folder, lora := tmp_path / "lora")
    (lora / GENERATION).write_text(json.dumps({"repetition_penalty": 1.2}))
    flags, _ = command_of(planned(tiny_folder, "vllm", adapter=str(lora)))
    assert flags["--generation-config"] == str(lora)
    edit_config(lora, file="adapter_config.json", trainable_token_indices=[5])
    with pytest.raises(
        workbench.WorkbenchError, match="trainable_token_indices, which is not applied on vllm"
    ):
        planned(tiny_folder, "vllm", adapter=str(lora))
