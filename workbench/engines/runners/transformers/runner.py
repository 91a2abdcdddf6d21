"""The transformers runner does a forward pass, then samples."""

import ctypes
import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.multimodal import MultiModalEncoder
from workbench.engines.batching.runner import Chunk, Outcome, Runner
from workbench.engines.runners.cores import Threads
from workbench.engines.runners.lora import read_lora
from workbench.engines.runners.numpy_sampler import sample_outcomes
from workbench.engines.runners.transformers.forward import Forward
from workbench.engines.runners.transformers.hooks import Hooks
from workbench.engines.runners.transformers.sampler import start_sampling
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.internals import LOGITS, Adapter
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo


@dataclass
class TransformersRunner(Runner):
    """This Runner serves a loaded transformers model. `load_runner` builds it."""

    info: EngineInfo
    tokenizer: Tokenizer
    cache: KVCache
    forward: Forward
    threads: Threads
    recompute_beyond: int | None = None
    mm_encoder: MultiModalEncoder | None = None
    samples_on_device: bool = False
    is_asynchronous: bool = False
    hooks: Hooks | None = None

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        return self.start(chunks)()

    def start(self, chunks: list[Chunk]) -> Callable[[], list[Outcome]]:
        self.threads.adjust()
        with torch.inference_mode():
            logits = self.forward(chunks)
            if self.samples_on_device and not any(map(_wants_logits, chunks)):
                return start_sampling(logits, chunks)
        return lambda: sample_outcomes(logits.float().cpu().numpy(), chunks)

    def load_adapter(self, adapter: Adapter) -> object:
        assert self.hooks
        return self.hooks.prepare(read_lora(adapter))

    def close(self) -> None:
        del self.forward, self.cache
        self.mm_encoder = self.hooks = None
        return_freed_memory(self.info.device)


def _wants_logits(chunk: Chunk) -> bool:
    return bool((capture := chunk.sequence.capture) and LOGITS in capture.asked.points)


def own_threads(plan: Plan) -> Threads:
    """Return the controller of torch's thread count.

    It does nothing on a GPU, or in the kernel, where the count is the notebook's own setting.
    """
    is_ours = plan.device == "cpu" and not plan.in_kernel
    return Threads(torch.get_num_threads() if is_ours else 1, torch.set_num_threads)


def return_freed_memory(device: str | None = "cpu") -> None:
    """Return freed memory to the system.

    glibc keeps what was freed, which after packing or closing is as much as the weights themselves.
    """
    gc.collect()
    with suppress(AttributeError):  # other C libraries
        ctypes.CDLL(None).malloc_trim(0)
    empty_device_cache(device)


def empty_device_cache(device: str | None) -> None:
    if device and device != "cpu":  # before torch 2.13, torch.accelerator cannot do that on MPS
        (torch.mps if device == "mps" else torch.cuda).empty_cache()
