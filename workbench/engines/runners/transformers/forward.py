"""Compute a step's logits, with either paged attention or the model's native cache."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.generation.utils import ALL_CACHE_NAMES

from workbench.engines.batching.runner import Chunk
from workbench.engines.runners import parity
from workbench.engines.runners.cache_size import CacheSize
from workbench.engines.runners.forward_batch import ForwardBatch
from workbench.engines.runners.interventions import Interventions, Span
from workbench.engines.runners.kernels.cpu.pool import ThreadPool
from workbench.engines.runners.transformers.attention.backend import (
    Attention,
    AttentionBackend,
    Step,
    current_step,
    paged_attention,
)
from workbench.engines.runners.transformers.attention.kernel import KernelBackend
from workbench.engines.runners.transformers.attention.sdpa import SdpaBackend
from workbench.engines.runners.transformers.hooks import Hooks
from workbench.engines.runners.transformers.layer_kinds import attention_windows, count_layers
from workbench.engines.runners.transformers.layers.long_rope import LongRope
from workbench.engines.runners.transformers.recurrent.mixers import Mixers, current_mixers, find_mixers, route
from workbench.engines.runners.transformers.vision.features import Piece, run_row

PAGED_ATTENTION = "workbench"
AttentionInterface.register(PAGED_ATTENTION, paged_attention)
# cuDNN, which torch prefers on an H100, builds a plan for each new length.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Forward(Protocol):
    """A Forward runs the model on a step's chunks."""

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """Return a row of logits for each of the chunks' logit positions, in order."""


def set_attention(model: Any, name: str) -> None:
    """Set the attention implementation of the decoder only. A vision encoder keeps the library's."""
    has_parts = "text_config" in model.config.sub_configs
    model.set_attn_implementation({"text_config": name} if has_parts else name)


def _skips_logits(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def cache_name(model: Any) -> str:
    """Return the name under which the model takes and returns its cache. It varies by family and version."""
    accepted = inspect.signature(type(model).forward).parameters
    return str(next((name for name in ALL_CACHE_NAMES if name in accepted), ALL_CACHE_NAMES[0]))


class PagedForward:
    """This Forward packs all chunks into one row, and runs one pass with paged attention.

    With a `pool`, attention and the recurrent mixers run in the CPU kernels.
    """

    def __init__(self, model: Any, size: CacheSize, long_rope: LongRope, pool: ThreadPool | None) -> None:
        self.size, self.pool = size, pool
        size = size.at_least(parity.CACHE_SIZE)
        self.backend: AttentionBackend = KernelBackend(pool, size) if pool else SdpaBackend(size)
        self.model, self.long_rope = model, long_rope
        self.device = model.device
        self.is_spread = len({weight.device for weight in model.parameters()}) > 1
        self._windows = attention_windows(config := model.config.get_text_config())
        self._num_attending, self._num_recurrent = count_layers(config)
        self._can_skip_logits = _skips_logits(model)
        route(modules := find_mixers(model))
        self.mixers = Mixers(size.num_states, pool) if modules else None

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        batch = ForwardBatch(chunks)
        self.backend.begin(batch)
        pieces = [Piece(chunk.sequence, chunk.start, chunk.token_ids) for chunk in batch.row]
        wanted: Tensor | list[int] = batch.wanted or [0]
        if not self.is_spread:  # on the first card, it could not index the last layer's states
            wanted = torch.tensor(wanted, device=self.device)
        self.long_rope.prepare(batch.row)
        if self.mixers:
            self.mixers.begin(batch)
        interventions = Interventions.of(batch)
        with (
            self._hooks.applying(interventions) if interventions else nullcontext(),
            self.step(torch.from_numpy(batch.positions), self.backend, interventions),
        ):
            kept = wanted if self._can_skip_logits else None
            output = run_row(self.model, self.device, pieces, logits_to_keep=kept, use_cache=False)
        logits: Tensor = output.logits[0]
        return (logits if self._can_skip_logits else logits[wanted])[: len(batch.wanted)]

    @cached_property
    def _hooks(self) -> Hooks:
        return Hooks(self.model)

    @contextmanager
    def step(
        self, positions: Tensor, attention: Attention, interventions: Interventions | None = None
    ) -> Iterator[None]:
        """Route the layers of one pass to the paged cache. Raise ValueError if any has gone its own way."""
        step_token = current_step.set(step := Step(positions, attention, self._windows, interventions))
        mixers_token = current_mixers.set(self.mixers)
        try:
            with sdpa_kernel(_WITHOUT_CUDNN) if self.device.type == "cuda" else nullcontext():
                yield
        finally:
            current_step.reset(step_token)
            current_mixers.reset(mixers_token)
        if step.num_layers_seen < self._num_attending:
            raise ValueError("some of its layers have attention code of their own")
        if (self.mixers.num_seen if self.mixers else 0) < self._num_recurrent:
            raise ValueError("its recurrent layers are of an unknown kind")


class NativeForward:
    """This Forward runs one pass for each chunk, with the model's own kind of cache in each slot."""

    def __init__(self, model: Any, long_rope: LongRope, *, takes_chunks: bool) -> None:
        self.takes_chunks = takes_chunks  # some recurrent layers can extend their state only token by token
        self._model, self._long_rope = model, long_rope
        self._device = model.device
        self._can_skip_logits = _skips_logits(model)
        self._has_vision = hasattr(model.config, "vision_config")
        self._cache_name = cache_name(model)
        self._caches: dict[int, Any] = {}

    def drop(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        rows = []
        for chunk in chunks:
            self._long_rope.prepare([chunk])
            pieces = [Piece(chunk.sequence, chunk.start, chunk.token_ids)]
            if chunk.start and not self.takes_chunks:
                pieces = [
                    Piece(chunk.sequence, at, [token])
                    for at, token in enumerate(chunk.token_ids, chunk.start)
                ]
            num_logits = chunk.end - min(chunk.logit_positions, default=chunk.end - 1)
            logits = torch.cat([self._extend(chunk, piece, num_logits) for piece in pieces])
            rows.append(logits[[position - chunk.end for position in chunk.logit_positions]])
        return torch.cat(rows)

    @cached_property
    def _hooks(self) -> Hooks:
        return Hooks(self._model)

    def _extend(self, chunk: Chunk, piece: Piece, num_logits: int) -> Tensor:
        slot, (_, start, token_ids) = chunk.block_table[0], piece
        arguments = {
            self._cache_name: self._caches.get(slot),
            "logits_to_keep": num_logits if self._can_skip_logits else None,
        }
        if not self._has_vision:  # left to itself, one with vision counts on from another request's images
            arguments["position_ids"] = None
        step = Interventions([Span(chunk, range(start, start + len(token_ids)), 0)], len(token_ids))
        with self._hooks.applying(step) if step.points or step.adapters else nullcontext():
            output = run_row(self._model, self._device, [piece], use_cache=True, **arguments)
        self._caches[slot] = getattr(output, self._cache_name)
        logits: Tensor = output.logits[0, -num_logits:]
        return logits
