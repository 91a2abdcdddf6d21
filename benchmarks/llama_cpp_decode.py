"""Decoding on the llama.cpp engine against a bare `llama_decode` loop, in alternating runs.

python -m benchmarks.llama_cpp_decode MODEL.gguf
"""

import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llama_cpp as lib

import workbench
from benchmarks.results import Result, ratio_of, show

PROMPT_TOKENS, NEW_TOKENS = 32, 96


def bare_speed(context: Any, prompts: list[list[int]]) -> float:
    """Tokens a second, with no sampling, no text and no messages."""
    batch = lib.llama_batch_init(len(prompts) * PROMPT_TOKENS, 0, 1)

    def decode(entries: list[tuple[int, int, int]], *, logits: bool) -> None:
        batch.n_tokens = len(entries)
        for row, (slot, position, token_id) in enumerate(entries):
            batch.token[row], batch.pos[row], batch.logits[row] = token_id, position, logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot
        if lib.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")

    lib.llama_memory_clear(lib.llama_get_memory(context), False)
    decode([(slot, *pair) for slot, ids in enumerate(prompts) for pair in enumerate(ids)], logits=False)
    started = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS):
        decode([(slot, position, ids[0]) for slot, ids in enumerate(prompts)], logits=True)
    seconds = time.perf_counter() - started
    lib.llama_batch_free(batch)
    return len(prompts) * NEW_TOKENS / seconds


def our_speed(model: workbench.Model, prompts: list[list[int]]) -> float:
    """Tokens a second by the wall clock, from the first to the last step in which all sequences decode."""
    last_step = model.steps().step.max()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda ids: model.complete(ids, max_tokens=NEW_TOKENS + 1, ignore_eos=True), prompts))
    steps = model.steps()
    full = steps[(steps.step > last_step) & (steps.decode_tokens == len(prompts))]
    seconds = (full.started.iloc[-1] - full.started.iloc[0]).total_seconds() + full.duration_s.iloc[-1]
    return float(full.generated_tokens.sum() / seconds)


def measure(gguf: str, runs: int = 5) -> Iterator[Result]:
    model = workbench.launch(gguf, device="cpu")
    lib.llama.set_verbose(False)
    weights_settings, settings = lib.llama_model_default_params(), lib.llama_context_default_params()
    weights_settings.n_gpu_layers = 0
    settings.n_ctx, settings.n_seq_max, settings.kv_unified = 4096, 16, True
    settings.n_threads = settings.n_threads_batch = model._deployment.plan.num_threads
    weights = lib.llama_model_load_from_file(gguf.encode(), weights_settings)
    context, rng = lib.llama_init_from_model(weights, settings), random.Random(0)
    for count in (1, 16):
        pairs = []
        for _ in range(runs):
            prompts = [rng.sample(range(100, 200), PROMPT_TOKENS) for _ in range(count)]
            pairs.append((our_speed(model, prompts), bare_speed(context, prompts)))
        detail = "{:.0f} tokens/s against {:.0f}"
        yield ratio_of(f"llama.cpp against a bare loop, {count} at once", pairs, detail, at_least=0.9)
    model.stop()
    lib.llama_free(context)
    lib.llama_model_free(weights)


if __name__ == "__main__":
    show(measure(sys.argv[1]))
