"""Rollouts against TRL's own in-process generation. With --train, 30 steps of GRPO that must learn a format.

python -m benchmarks.rollouts [--train]
"""

import random
import sys
import time
from collections.abc import Iterator
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import workbench
from benchmarks.results import SMOL, Result, ratio_of, show
from benchmarks.workloads import words

_GROUP, _PROMPTS = 8, 2
_THINGS = ["rain", "bread", "the moon", "a bicycle", "music", "winter", "the sea", "a library"]
_CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    # By default it takes half of the machine's memory.
    "transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 1024},
}
_rng = random.Random(0)


def _is_one_sentence(completion_ids: list[list[int]], completions: list[Any], **_: object) -> list[float]:
    """Reward a reply that is one sentence and then ends."""
    texts = [reply[0]["content"].strip() for reply in completions]
    return [
        float(len(ids) < 32 and text.endswith(".") and text.count(".") == 1)
        for ids, text in zip(completion_ids, texts, strict=True)
    ]


def _trainer(folder: str, *, is_served: bool, **settings: Any) -> trl.GRPOTrainer:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    served = workbench.launch(model, tokenizer=tokenizer, name="policy") if is_served else None
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    arguments = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_generations=_GROUP,
        per_device_train_batch_size=_GROUP * _PROMPTS,
        **quiet | settings,
    )
    prompts = [[{"role": "user", "content": f"Describe {thing} in one sentence."}] for thing in _THINGS]
    trainer = trl.GRPOTrainer(
        model,
        _is_one_sentence,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        rollout_func=served and served.rollouts,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _seconds(trainer: trl.GRPOTrainer) -> float:
    """Time the trainer's own call. The weights change first, as they do in each step."""
    with torch.no_grad():
        for parameter in filter(lambda own: own.requires_grad, trainer.model.parameters()):
            parameter += 1e-4 * torch.randn_like(parameter)
    chats = [
        [{"role": "user", "content": f"{words(_rng, 100)}\nMake a long tale of that."}]
        for _ in range(_PROMPTS)
    ]
    started = time.perf_counter()
    completions = trainer._generate([chat for chat in chats for _ in range(_GROUP)])[1]
    return (time.perf_counter() - started) * 1024 / sum(map(len, completions))


def measure() -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        ours = _trainer(folder, is_served=True, max_completion_length=64)
        _seconds(ours)
        for mode, settings in {
            "`generate`": {},
            "continuous batching": _CONTINUOUS,
        }.items():
            try:
                _seconds(theirs := _trainer(folder, is_served=False, max_completion_length=64, **settings))
            except Exception as error:
                print(f"| TRL's {mode} does not run here: {error!r:.200} | | | |")
                continue
            pairs = [(_seconds(theirs), _seconds(ours)) for _ in range(5)]
            yield ratio_of(
                f"Rollouts, against TRL's {mode}",
                pairs,
                "{1:.1f} s for 1,024 tokens against {0:.1f}",
                at_least=2,
            )
        workbench.get("policy").stop()


def train() -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        trainer = _trainer(folder, is_served=True, max_completion_length=32, max_steps=30, learning_rate=1e-3)
        trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    pair = mean(rewards[-5:]), mean(rewards[:5])
    yield ratio_of(
        "A format reward in GRPO's steps 26 to 30, against 1 to 5",
        [pair],
        "{:.2f} against {:.2f}",
        at_least=1,
    )


if __name__ == "__main__":
    show(train() if "--train" in sys.argv else measure())
