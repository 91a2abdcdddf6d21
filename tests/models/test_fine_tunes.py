"""Models as the real tools save them. Each answers as it did for the person who trained it."""

import copy
import os
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import save_file

import workbench
from tests.support import library, servers, tiny
from tests.support.checkpoints import edit_config
from tests.support.drawing import noise
from tests.support.plans import planned

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT has much to say about tied weights

PROMPT = library.prompt_of(12, 0)
ADDED = [f"<word{n}>" for n in range(8)]  # two more than the table has room for
NEW_IDS = list(range(258, 266))
BOTH = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        name: tiny.save(
            "llama",
            tmp_path_factory.mktemp(name),
            dtype=torch.float32,
            sizes={"tie_word_embeddings": name == "tied"},
        )
        for name in ("tied", "untied")
    }


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def check(model, trained, prompt=PROMPT, tolerance=library.TOLERANCE):
    """Compare a launched model's log-probabilities with those of the object that was trained."""
    reply = model.complete(prompt, max_tokens=4, temperature=0, ignore_eos=True, logprobs=True)
    with torch.no_grad():
        logits = trained.eval()(torch.tensor([prompt + list(reply.token_ids)])).logits[
            0, len(prompt) - 1 : -1
        ]
    best = logits.float().log_softmax(-1).max(-1).values
    assert reply.tokens.logprob.tolist() == pytest.approx(best.tolist(), abs=tolerance)


def adjustments(model):
    return set(model._deployment.info.adjustments)


def tune(base, folder, *, added=None, saving=None, **settings):
    """Save a LoRA in which all that can be trained has changed, and return the PEFT model."""
    torch.manual_seed(0)
    model, tokenizer = load(base), tiny.byte_tokenizer()
    if added is not None:
        tokenizer.add_tokens(added)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(folder)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    )
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, **saving or {})
    return tuned


@pytest.mark.parametrize(
    ("base", "settings", "is_adjusted"),
    [
        ("tied", {"target_modules": ["lm_head"]}, True),
        ("tied", {"target_modules": ["embed_tokens"], "use_dora": True}, True),
        ("tied", {"target_modules": BOTH, "added": ADDED}, True),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("untied", {"target_modules": BOTH, "use_rslora": True, "rank_pattern": {"lm_head": 2}}, False),
        ("tied", {"modules_to_save": ["embed_tokens"], "added": ADDED}, False),
        ("tied", {"modules_to_save": ["lm_head"]}, False),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "added": ADDED}, False),
        ("untied", {"modules_to_save": [*BOTH, "norm"], "added": ADDED}, False),
        ("tied", {"trainable_token_indices": NEW_IDS, "added": ADDED}, False),
        (
            "tied",
            {"trainable_token_indices": NEW_IDS, "added": ADDED, "saving": {"save_embedding_layers": False}},
            False,
        ),
        ("untied", {"trainable_token_indices": dict.fromkeys(BOTH, NEW_IDS), "added": ADDED}, False),
        ("tied", {"trainable_token_indices": NEW_IDS, "added": ADDED, "target_modules": ["lm_head"]}, False),
        ("untied", {"lora_bias": True}, False),
        ("untied", {"added": []}, False),  # the table shrinks to the tokenizer's size
        ("untied", {"init_lora_weights": "pissa", "saving": {"safe_serialization": False}}, False),
    ],
    ids=str,
)
def test_an_adapter_answers_as_it_was_trained(launch, bases, tmp_path, base, settings, is_adjusted):
    tuned = tune(bases[base], tmp_path, **settings)
    model = launch(bases[base], adapter=tmp_path)
    check(model, tuned, PROMPT + NEW_IDS * bool(settings.get("added")))
    assert adjustments(model) == ({"untied_adapter"} if is_adjusted else set())


@pytest.mark.parametrize(
    "settings", [{"target_modules": BOTH}, {"trainable_token_indices": NEW_IDS}], ids=str
)
def test_added_tokens_stay_when_the_adapter_is_not_merged(launch, bases, tmp_path, settings):
    tuned = tune(bases["tied"], tmp_path, added=ADDED, **settings)
    model = launch(bases["tied"], adapter=tmp_path, dtype="float16")
    check(model, tuned, PROMPT + NEW_IDS, tolerance=0.05)
    assert model.complete(ADDED[-1], max_tokens=1).usage.prompt_tokens == 1


@pytest.mark.parametrize(
    ("settings", "edits", "message"),
    [
        ({"added": ADDED, "saving": {"save_embedding_layers": False}}, {}, "<word6>.* no embedding"),
        (
            {"trainable_token_indices": NEW_IDS, "added": ADDED, "saving": {"save_embedding_layers": False}},
            {},
            "lacks some of their embeddings.* save_embedding_layers=True",
        ),
        ({"alora_invocation_tokens": [5, 6]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, {}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_2"}, {}, "init_lora_weights to pissa_niter_2"),
        ({}, {"task_type": "SEQ_CLS"}, "not trained to write text"),
        ({}, {"use_rslora": "false"}, "adapter_config.json has a value of the wrong type: use_rslora"),
        ({}, {"use_newer_lora": True}, "use_newer_lora, which PEFT .* does not know"),
    ],
    ids=str,
)
def test_an_adapter_that_would_answer_otherwise_is_refused(launch, bases, tmp_path, settings, edits, message):
    tune(bases["untied"], tmp_path, **settings)
    edit_config(tmp_path, file="adapter_config.json", **edits)
    with pytest.raises(workbench.WorkbenchError, match=message):
        launch(bases["untied"], adapter=tmp_path)


def test_the_settings_beside_an_adapter_apply(launch, bases, tmp_path):
    tuned = tune(bases["tied"], tmp_path)
    tuned.config.save_pretrained(tmp_path)
    with pytest.raises(workbench.WorkbenchError, match=f"%llm launch {bases['tied']} --adapter {tmp_path}"):
        launch(tmp_path)
    transformers.GenerationConfig(do_sample=True, temperature=0.3).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    model = launch(bases["tied"], adapter=tmp_path)
    assert (
        model.ask("Hi", max_tokens=1).usage.prompt_tokens,
        model._deployment.info.defaults.temperature,
    ) == (3, 0.3)
    assert adjustments(model) == {"adapter_settings"}
    edit_config(tmp_path, without=["rope_parameters"], rope_theta=5e5)
    with pytest.raises(workbench.WorkbenchError, match="beside it has rope_theta 500000"):
        launch(bases["tied"], adapter=tmp_path)


def test_an_adapter_that_was_saved_twice_is_refused(launch, bases, tmp_path):
    tune(bases["tied"], tmp_path)
    os.utime(tmp_path / "adapter_model.safetensors", (0, 0))
    tune(bases["tied"], tmp_path, init_lora_weights=False, saving={"safe_serialization": False})
    with pytest.raises(workbench.WorkbenchError, match=r"two sets of weights.* adapter_model\.bin"):
        launch(bases["tied"], adapter=tmp_path)


def test_a_chat_with_an_image_gets_the_adapters_processor_and_tokens(launch, vision_folder, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder)
    processor = transformers.AutoProcessor.from_pretrained(vision_folder)
    processor.image_processor.do_image_splitting = False
    processor.tokenizer.add_tokens(ADDED)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    content = [{"type": "image", "image": noise(0)}, {"type": "text", "text": ADDED[-1]}]
    [prompt] = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True
    )
    reply = launch(vision_folder, adapter=tmp_path).ask(ADDED[-1], images=noise(0), max_tokens=1)
    assert reply.usage.prompt_tokens == len(prompt)


def test_whole_weights_beside_an_adapter_are_read_as_the_user_says(launch, bases, tmp_path):
    tuned = tune(bases["tied"], folder := shutil.copytree(bases["tied"], tmp_path / "both"))
    with pytest.raises(workbench.WorkbenchError, match=f"whole weights and an adapter.* --adapter {folder}"):
        launch(folder)
    check(launch(folder, adapter=folder), tuned)
    (folder / "adapter_model.safetensors").unlink()
    check(launch(folder), load(bases["tied"]))


def test_a_merge_that_breaks_the_tie_is_run_only_where_it_is_noticed(launch, bases, tmp_path):
    tuned = tune(bases["tied"], tmp_path / "lora", modules_to_save=["lm_head"])
    copy.deepcopy(tuned).merge_and_unload().save_pretrained(folder := tmp_path / "merged")
    tiny.byte_tokenizer().save_pretrained(folder)
    edit_config(folder, tie_word_embeddings=True)  # as older versions of PEFT left it
    check(launch(folder), tuned)
    for engine in ("mlx", "vllm", "sglang"):
        with pytest.raises(workbench.WorkbenchError, match="Set tie_word_embeddings to false"):
            planned(folder, engine)


def test_the_state_of_an_unmerged_model_is_named(launch, bases, tmp_path):
    tuned = tune(bases["untied"], tmp_path / "lora")
    save_file(tuned.state_dict(), shutil.copytree(bases["untied"], tmp_path / "m") / "model.safetensors")
    with pytest.raises(workbench.WorkbenchError, match=r"base_layer.* merge_and_unload"):
        launch(tmp_path / "m")


def compiled_by_layer(model):
    model.model.layers = torch.nn.ModuleList(map(torch.compile, model.model.layers))
    return model


@pytest.mark.parametrize(
    ("wrap", "engine", "file"),
    [
        (lambda model: torch.nn.DataParallel(torch.compile(model)), "transformers", "pytorch_model.bin"),
        (compiled_by_layer, "transformers", "model.safetensors"),
        (torch.compile, "mlx", "model.safetensors"),
    ],
)
def test_the_state_of_a_wrapped_model_loads(launch, bases, tmp_path, wrap, engine, file):
    servers.need(engine)
    folder = shutil.copytree(bases["untied"], tmp_path / "m", ignore=shutil.ignore_patterns("model.*"))
    (torch.save if file.endswith(".bin") else save_file)(
        wrap(load(bases["untied"])).state_dict(), folder / file
    )
    check(launch(folder, engine=engine), load(bases["untied"]))
    if engine == "mlx":
        with pytest.raises(workbench.WorkbenchError, match=r"'_orig_mod\.'.* --engine transformers"):
            planned(folder, "vllm")


def test_an_adapter_on_a_compiled_model_loads(launch, bases, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(torch.compile(load(bases["tied"])), config)
    tuned.save_pretrained(tmp_path)
    with torch.compiler.set_stance("force_eager"):
        check(launch(bases["tied"], adapter=tmp_path), tuned)


def test_an_adapter_of_a_parallel_model_loads_or_the_cause_is_named(launch, bases, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(torch.nn.DataParallel(load(bases["tied"])), config)
    tuned.save_pretrained(tmp_path)
    check(model := launch(bases["tied"], adapter=tmp_path), tuned)
    model.stop()
    state = peft.get_peft_model_state_dict(tuned)
    for message, tensors in {
        "names that PEFT does not write": {f"module.{name}": tensor for name, tensor in state.items()},
        "without its weights' values": {name: torch.empty(0) for name in state},
    }.items():
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        with pytest.raises(workbench.WorkbenchError, match=message):
            launch(bases["tied"], adapter=tmp_path)


STEPS = {"max_steps": 2, "learning_rate": 0.02, "use_cpu": True, "report_to": "none", "disable_tqdm": True}


def test_a_trainers_checkpoint_needs_its_tokenizer(launch, bases, tmp_path):
    rows = [{"input_ids": PROMPT, "labels": PROMPT}] * 2
    trainer = transformers.Trainer(
        load(bases["tied"]), transformers.TrainingArguments(tmp_path, **STEPS), train_dataset=rows
    )
    trainer.train()
    with pytest.raises(workbench.WorkbenchError, match=r"has no tokenizer.* tokenizer.save_pretrained"):
        launch(folder := tmp_path / "checkpoint-2")
    with pytest.raises(workbench.WorkbenchError, match="folders within it, such as checkpoint-2"):
        launch(tmp_path)
    tiny.byte_tokenizer().save_pretrained(folder)
    check(launch(folder), trainer.model)


def test_trl_teaches_a_base_model_a_new_template(launch, bases, tmp_path):
    donor = tiny.byte_tokenizer(tiny.TEMPLATE.replace("<|im_end|>", "<|done|>"))
    donor.add_tokens([*ADDED, "<|done|>"], special_tokens=True)
    donor.save_pretrained(tmp_path / "donor")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    trainer = trl.SFTTrainer(
        str(bases["untied"]),
        trl.SFTConfig(
            str(tmp_path / "run"),
            chat_template_path=str(tmp_path / "donor"),
            bf16=False,
            **STEPS,
        ),
        train_dataset=datasets.Dataset.from_list([{"messages": chat}] * 2),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()
    model = launch(bases["untied"], adapter=tmp_path / "run/checkpoint-2")
    prompt = trainer.processing_class.apply_chat_template(
        chat[:1], add_generation_prompt=True, return_dict=False
    )
    check(model, trainer.model, prompt)
    done = trainer.processing_class.convert_tokens_to_ids("<|done|>")
    reply = model.ask("Hi", logit_bias={done: 100}, max_tokens=3)
    assert (reply.usage.prompt_tokens, reply.finish_reason) == (len(prompt), "stop")
