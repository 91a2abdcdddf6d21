"""The llama.cpp runner serves a GGUF file under our scheduler."""

import llama_cpp as lib

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.runner import Chunk, Outcome, Runner
from workbench.engines.batching.slot_cache import SlotCache
from workbench.engines.runners.info import describe, slot_notes
from workbench.engines.runners.llama_cpp.native import Native
from workbench.engines.runners.llama_cpp.tokenizer import GgufTokenizer
from workbench.engines.runners.numpy_sampler import sample_outcomes
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.checking import check_options
from workbench.types.errors import LaunchError
from workbench.types.options import Sampling
from workbench.types.plan import BLOCK_TOKENS, Plan

# Our options, by their names under general.sampling.
_DEFAULTS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_NOT_APPLIED = ("mirostat", "xtc_probability", "penalty_last_n")


class LlamaCppRunner(Runner):
    """This Runner computes logits with llama.cpp, in one slot per sequence, and samples with NumPy."""

    def __init__(self, plan: Plan, telemetry: Telemetry) -> None:
        telemetry.log(f"llama-cpp-python {lib.__version__}")
        self._native = native = Native(plan, telemetry)
        try:
            if lib.llama_model_has_encoder(native.model) or not native.has_memory:
                raise LaunchError("This file is not a causal language model.", "Choose a text generator.")
            self.tokenizer: Tokenizer = GgufTokenizer(native.model)
            self.cache: KVCache = SlotCache(plan.kv_tokens // BLOCK_TOKENS, BLOCK_TOKENS, native.slots)
            defaults, notes = _read_defaults(native)
            self.info = describe(
                plan,
                self.tokenizer,
                [*notes, *slot_notes(native.slots)],
                dtype=plan.quantization or plan.dtype,
                defaults=defaults,
                weights_bytes=lib.llama_model_size(native.model),
                kv_bytes=plan.kv_bytes,
                cache="slots",
            )
        except BaseException:
            native.close()
            raise

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        return sample_outcomes(self._native.forward(chunks), chunks)

    def close(self) -> None:
        self._native.close()


def _read_defaults(native: Native) -> tuple[Sampling, list[str]]:
    """Return the file's sampling defaults, and a note on any that we do not apply.

    A file that names no way to sample is greedy, as its source model is in transformers.
    """

    def number(key: str) -> float | None:
        return None if (text := native.setting(f"general.sampling.{key}")) is None else float(text)

    values: dict[str, float | None] = {name: number(key) for key, name in _DEFAULTS.items()}
    values["top_k"] = int(number("top_k") or 0) or None
    if values["temperature"] is None:
        values["temperature"] = float(any(values[name] for name in ("top_p", "top_k", "min_p")))
    skipped = ", ".join(key for key in _NOT_APPLIED if number(key))
    notes = [f"These sampling settings of the file are not applied: {skipped}."] if skipped else []
    return check_options(Sampling, values), notes
