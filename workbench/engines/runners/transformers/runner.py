"""The transformers runner: forward, then sample."""

import gc
from dataclasses import dataclass
from itertools import accumulate

import torch

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.runner import Chunk, Outcome
from workbench.engines.runners.sampling import outcomes
from workbench.engines.runners.transformers.forward import Forward
from workbench.engines.runners.transformers.sampler import sample
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.records import EngineInfo


@dataclass
class TransformersRunner:
    info: EngineInfo
    tokenizer: Tokenizer
    cache: KVCache
    forward: Forward
    recompute_beyond: int | None

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        sampling = [chunk for chunk in chunks if chunk.logit_positions]
        last_rows = [end - 1 for end in accumulate(len(chunk.logit_positions) for chunk in sampling)]
        with torch.inference_mode():
            logits = self.forward(chunks)
            logits = logits if len(logits) == len(sampling) else logits[last_rows]
            tokens = sample(logits, sampling) if sampling else []
        return outcomes(chunks, tokens)

    def close(self) -> None:
        del self.forward, self.cache
        gc.collect()
        if self.info.device != "cpu":
            torch.accelerator.empty_cache()
