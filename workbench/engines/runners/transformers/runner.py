"""The transformers runner: forward, then sample."""

import gc
from dataclasses import dataclass
from itertools import accumulate

import torch

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.runner import Chunk, Outcome
from workbench.engines.runners.transformers.forward import Forward
from workbench.engines.runners.transformers.sampler import sample
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import EngineError, Failure
from workbench.types.records import EngineInfo


def not_finite(dtype: str) -> EngineError:
    remedy = "Launch it with --dtype float32." if dtype != "float32" else "Its weights may be damaged."
    return EngineError(f"The model produced NaN or infinite logits in {dtype}.", remedy)


@dataclass
class TransformersRunner:
    info: EngineInfo
    tokenizer: Tokenizer
    cache: KVCache
    forward: Forward
    recompute_beyond: int | None

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        outcomes: dict[Chunk, Outcome] = {chunk: [] for chunk in chunks}
        with torch.inference_mode():
            logits = self.forward(chunks)
            if sampling := [chunk for chunk in chunks if chunk.logit_positions]:
                last_rows = [end - 1 for end in accumulate(len(chunk.logit_positions) for chunk in sampling)]
                for chunk, token in zip(sampling, sample(logits[last_rows], sampling), strict=True):
                    outcomes[chunk] = [token] if token else Failure.of(not_finite(self.info.dtype))
        return list(outcomes.values())

    def close(self) -> None:
        del self.forward, self.cache
        gc.collect()
        if self.info.device != "cpu":
            torch.accelerator.empty_cache()
