"""Steered, capturing and adapted streams against plain ones, and a sweep of strengths against a hook.

python -m benchmarks.internals
"""

import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers

import workbench
from benchmarks.results import SMOL, Result, ratio_of, show
from benchmarks.workloads import words
from workbench.api.inputs.requests import prepare_completion
from workbench.api.tasks.branches import Branch
from workbench.api.tasks.lens import Lens

_STREAMS, _TOKENS, _LAYER = 16, 64, 15
_POINT = f"resid_post.{_LAYER}"
_GREEDY = {"temperature": 0, "ignore_eos": True}
_rng = random.Random(0)


def _tokens_per_s(jobs: Sequence[tuple[workbench.Model, dict[str, Any]]]) -> float:
    started = time.perf_counter()
    streams = [
        model.stream(words(_rng, 20), max_tokens=_TOKENS, **_GREEDY, **options) for model, options in jobs
    ]
    return sum(len(stream.reply.token_ids) for stream in streams) / (time.perf_counter() - started)


def _against_plain(
    title: str, jobs: Sequence[tuple[workbench.Model, dict[str, Any]]], base: workbench.Model, target: float
) -> Result:
    pairs = [(_tokens_per_s(jobs), _tokens_per_s([(base, {})] * _STREAMS)) for _ in range(7)]
    return ratio_of(f"{title}, against plain ones", pairs, "{:.0f} tokens/s against {:.0f}", at_least=target)


def _adapters(base: workbench.Model, folder: Path, launch_s: float) -> Iterator[Result]:
    config = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    tuned, seconds = [], []
    for index in range(8):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
        peft.get_peft_model(model, config).save_pretrained(folder / f"lora-{index}")
        started = time.perf_counter()
        tuned.append(base.with_adapter(folder / f"lora-{index}"))
        seconds.append(time.perf_counter() - started)
    jobs = [(model, {}) for model in 2 * tuned]
    yield _against_plain("16 streams over 8 adapters of rank 16 on all linear layers", jobs, base, 0.8)
    pair = median(seconds), launch_s
    yield ratio_of("Adding one, against a second launch", [pair], "{:.2f} s against {:.2f}", at_most=0.1)


def _sweep(model: workbench.Model, vector: torch.Tensor) -> Result:
    library = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    strengths, steering = (
        torch.linspace(-2, 2, _STREAMS),
        workbench.Steering(vector, at=_POINT, tokens="reply"),
    )
    added = strengths[:, None, None] * vector
    library.model.layers[_LAYER].register_forward_hook(
        lambda _module, _args, states: states + added if states.shape[1] == 1 else states
    )
    pairs, num_equal = [], 0
    for _ in range(2):
        chat = [{"role": "user", "content": words(_rng, 600)}]
        prompts, started = torch.tensor([model.tokenize(chat)] * _STREAMS), time.perf_counter()
        streams = [
            model.stream(chat, steer=at * steering, max_tokens=32, **_GREEDY) for at in strengths.tolist()
        ]
        ours, middle = [stream.reply.token_ids for stream in streams], time.perf_counter()
        theirs = library.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=32,
            do_sample=False,
            eos_token_id=-1,
        )
        pairs.append((time.perf_counter() - middle, middle - started))
        num_equal += sum(own == other for own, other in zip(ours, theirs[:, -32:].tolist(), strict=True))
    detail = f"{{1:.1f}} s against {{0:.1f}}; {num_equal} of 32 replies equal"
    return ratio_of(
        "16 strengths on the reply to 600 words, against batched `generate` with a hook",
        pairs,
        detail,
        at_least=4,
    )


def _lens(model: workbench.Model) -> Result:
    """A lens reads the text twice: for each layer's predictions, and for one layer's attention."""

    pairs = []
    for _ in range(3):
        request = prepare_completion(words(_rng, 1000), {"max_tokens": 1}, origin="python").request
        started = time.perf_counter()
        branch = Branch.generating(model._deployment, request)
        while not branch.ending:
            time.sleep(0.005)
        middle, lens = time.perf_counter(), Lens(branch)
        lens.predictions(range(990, 1000))
        lens.attention(_LAYER, 0, 995)
        pairs.append((time.perf_counter() - middle, middle - started))
    return ratio_of(
        "Opening the lens on 1,000 tokens, against reading them", pairs, "{:.2f} s against {:.2f}"
    )


def measure() -> Iterator[Result]:
    workbench.launch(SMOL, device="cpu").stop()
    started = time.perf_counter()
    model = workbench.launch(SMOL, device="cpu")
    launch_s = time.perf_counter() - started
    vectors = torch.randn(_STREAMS, 576, generator=torch.Generator().manual_seed(0))
    jobs = [(model, {"steer": workbench.Steering(vector, at=_POINT)}) for vector in vectors]
    yield _against_plain("16 differently steered streams", jobs, model, 0.9)
    yield _against_plain(
        "16 streams that capture one layer", [(model, {"capture": _POINT})] * _STREAMS, model, 0.9
    )
    with TemporaryDirectory() as folder:
        yield from _adapters(model, Path(folder), launch_s)
    yield _lens(model)
    yield _sweep(model, vectors[0])
    model.stop()


if __name__ == "__main__":
    show(measure())
