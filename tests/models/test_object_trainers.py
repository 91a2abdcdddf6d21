"""A served object under the trainers of transformers and TRL."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import datasets
import peft
import pytest
import torch
import transformers
import trl

import workbench
from tests.support import eventually, library, tiny

PROMPTS = [library.prompt_of(40, 0), library.prompt_of(9, 1)]
TEXTS = ["One two", "Three four", "Five six", "Seven eight"]
SETTINGS = {
    "use_cpu": True,
    "max_steps": 2,
    "learning_rate": 0.01,
    "per_device_train_batch_size": 2,
    "gradient_checkpointing": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def plain(model, tokenizer, lora, folder):
    rows = [dict.fromkeys(("input_ids", "labels"), library.prompt_of(8, seed)) for seed in range(4)]
    arguments = transformers.TrainingArguments(folder, bf16=True, neftune_noise_alpha=5, **SETTINGS)
    model = peft.get_peft_model(model, lora) if lora else model
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def sft(model, tokenizer, lora, folder):
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    arguments = trl.SFTConfig(folder, **SETTINGS)
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora)


def dpo(model, tokenizer, lora, folder):
    rows = datasets.Dataset.from_dict({"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS})
    arguments = trl.DPOConfig(folder, disable_dropout=False, **SETTINGS)
    return trl.DPOTrainer(
        model, args=arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora
    )


def grpo(model, tokenizer, lora, folder):
    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    rows = datasets.Dataset.from_dict({"prompt": TEXTS})
    arguments = trl.GRPOConfig(folder, num_generations=2, max_completion_length=4, beta=0.1, **SETTINGS)
    return trl.GRPOTrainer(
        model, reward, args=arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora
    )


def make_lora():
    return peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.3, task_type="CAUSAL_LM")


def load(folder):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attention_dropout=0.2
    )
    return model, tiny.byte_tokenizer()


def history(trainer):
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("build", [plain, sft, dpo, grpo])
def test_a_trainer_and_the_engine_do_not_disturb_each_other(launch, tiny_folder, tmp_path, build, has_lora):
    alone = build(*load(tiny_folder), make_lora() if has_lora else None, tmp_path)
    alone.train()

    model, tokenizer = load(tiny_folder)
    served = [launch(model, tokenizer=tokenizer, name="before")]
    trainer = build(model, tokenizer, make_lora() if has_lora else None, tmp_path)
    served.append(launch(trainer.model, tokenizer=tokenizer, name="after"))
    answers = []

    def check():
        """The yardstick is a model that no trainer has touched, with the same weights."""
        with torch.random.fork_rng():
            yardstick = library.Library(tiny_folder)
            if has_lora:
                peft.get_peft_model(yardstick.model, make_lora()).eval()
        assert not yardstick.model.load_state_dict(model.state_dict(), strict=False).missing_keys
        modes = [module.training for module in model.modules()]
        for handle in served:
            replies = library.run(handle, yardstick, PROMPTS, 3)
            assert handle.steps().num_requests.iloc[-1] == 2
            assert not handle._deployment.live_model.has_user_code
        assert modes == [module.training for module in model.modules()]
        answers.append(replies[0].tokens.logprob.tolist())

    class Ask(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                check()

    check()
    trainer.add_callback(Ask())
    trainer.train()
    check()
    assert answers[0] != answers[1] != answers[2]
    assert history(trainer) == history(alone)


def test_no_client_gets_the_reference_policy(launch, tiny_folder, tmp_path, monkeypatch):
    model, tokenizer = load(tiny_folder)
    lora = make_lora()
    lora.init_lora_weights = False
    trainer = dpo(model, tokenizer, lora, tmp_path)
    trainer.args.learning_rate, trainer.args.max_steps = 0, 1
    served, client, replies = launch(trainer.model, tokenizer=tokenizer), ThreadPoolExecutor(1), []

    def ask():
        return served.ask("Hi", max_tokens=4, logprobs=True).tokens.logprob.tolist()

    @contextmanager
    def asked_meanwhile(*arguments, **options):
        with trl.trainer.utils.use_adapter(*arguments, **options):
            replies.append(client.submit(ask))
            wait(replies, timeout=0.5)
            yield

    expected = pytest.approx(ask(), abs=1e-4)
    monkeypatch.setattr(trl.trainer.dpo_trainer, "use_adapter", asked_meanwhile)
    with client:
        trainer.train()
    assert replies[0].result() == expected
    with trainer.model.disable_adapter():
        assert ask() != expected


def test_a_request_under_user_code_leaves_no_cast_weights_for_the_trainer(launch, tiny_folder):
    model, tokenizer = load(tiny_folder)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    served, asker = launch(model, tokenizer=tokenizer), threading.get_ident()
    is_in_pass, has_trained = threading.Event(), threading.Event()

    def hold(module, args, output):
        if threading.get_ident() != asker:
            is_in_pass.set()
            has_trained.wait(30)

    model.model.norm.register_forward_hook(hold)
    stream = library.start(served, PROMPTS[0], 1)
    assert is_in_pass.wait(30)
    try:
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
        during = model(torch.tensor(PROMPTS[:1])).logits
    finally:
        has_trained.set()
    assert stream.wait()[-1].reason == "length"
    assert torch.equal(during, model(torch.tensor(PROMPTS[:1])).logits)


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_rollouts_have_the_trainers_logprobs_at_every_step(launch, tiny_folder, tmp_path, has_lora):
    model, tokenizer = library.Library(tiny_folder).model, tiny.byte_tokenizer()
    served, gaps = launch(model, tokenizer=tokenizer), []

    def checked(prompts, trainer):
        found = served.rollouts(prompts, trainer)
        assert len(set(map(tuple, found["completion_ids"]))) == len(prompts) == 4
        for head, reply, logprobs in zip(*found.values(), strict=True):
            with torch.no_grad():
                logits = trainer.model(torch.tensor([head + reply])).logits[0, len(head) - 1 : -1]
            expected = (logits / 0.7).log_softmax(-1)[range(len(reply)), reply]
            gaps.append((expected - torch.tensor(logprobs)).abs().max().item())
        return found

    settings = SETTINGS | {"per_device_train_batch_size": 4, "max_steps": 3, "bf16": False}
    trainer = trl.GRPOTrainer(
        model,
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args=trl.GRPOConfig(
            tmp_path, num_generations=4, max_completion_length=6, temperature=0.7, **settings
        ),
        train_dataset=datasets.Dataset.from_dict(
            {"prompt": [[{"role": "user", "content": text * 9}] for text in TEXTS]}
        ),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]) if has_lora else None,
        rollout_func=checked,
        callbacks=[served.callback()],
    )
    trainer.train()
    assert len(gaps) == 12
    assert max(gaps) < 1e-4
    assert (served.requests().query("origin == 'rollout'").cached_tokens >= 48).sum() == 9
    with pytest.raises(workbench.WorkbenchError, match="would be stale"):
        launch(tiny_folder, name="files").rollouts(TEXTS, trainer)


def test_clients_are_answered_between_steps_and_after_a_failed_training(
    launch, tiny_folder, tmp_path, client
):
    model, tokenizer = load(tiny_folder)
    served, trainer = launch(model, tokenizer=tokenizer), plain(model, tokenizer, None, tmp_path)
    trainer.args.max_steps, calls, num_answered = 5, [], []

    class Meanwhile(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            num_answered.append(len(served.requests().query("origin == 'http'").finish_reason.dropna()))
            if state.global_step == 2:
                raise MemoryError
            calls.append(pool.submit(client.completions.create, model=served.name, prompt="Hi", max_tokens=9))
            eventually(lambda: (served.requests().origin == "http").sum() == len(calls))
            assert not wait(calls[-1:], timeout=0.2).done

    trainer.add_callback(served.callback())
    trainer.add_callback(Meanwhile())
    with ThreadPoolExecutor(2) as pool, pytest.raises(MemoryError):
        trainer.train()
    assert num_answered == [0, 1, 2]
    assert all(call.result().usage.completion_tokens for call in calls)
    assert served.ask("Hi", max_tokens=2).usage.completion_tokens
