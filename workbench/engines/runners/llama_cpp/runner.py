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
from workbench.types.errors import LaunchError
from workbench.types.plan import BLOCK_TOKENS, Plan


class LlamaCppRunner(Runner):
    """This Runner computes logits with llama.cpp, in one slot per sequence, and samples with NumPy."""

    def __init__(self, plan: Plan, telemetry: Telemetry) -> None:
        telemetry.log(f"llama-cpp-python {lib.__version__}")
        self._native = native = Native(plan, telemetry)
        try:
            if lib.llama_model_has_encoder(native.model) or not native.has_memory:
                raise LaunchError("This file is not a causal language model.", "Choose a text generator.")
            tokenizer = GgufTokenizer(native.model)
            self.tokenizer: Tokenizer = tokenizer
            self.cache: KVCache = SlotCache(plan.kv_tokens // BLOCK_TOKENS, BLOCK_TOKENS, native.slots)
            self.info = describe(
                plan,
                self.tokenizer,
                slot_notes(native.slots),
                dtype=plan.quantization or plan.dtype,
                generation=plan.generation,
                adjustments=["start_token"] if tokenizer.adds_start_to_chats else [],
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
