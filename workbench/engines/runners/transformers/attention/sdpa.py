"""Compute attention on a gathered copy of the keys and values. This suits any device, dtype and layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from workbench.engines.batching.runner import Chunk
from workbench.engines.runners.transformers.attention.kv_pool import KVPool
from workbench.engines.runners.transformers.transfer import send

# Decoding sequences are padded to one length and attended together. The caps bound the gathered copy:
# on a CPU it should stay in the processor's cache, on a GPU the number of calls matters more.
_CPU_GROUP_TOKENS = 2048
_GPU_GROUP_BYTES = 2**29
_PADDING_ALWAYS_ALLOWED = 128


@dataclass(frozen=True)
class AttentionParams:
    """AttentionParams says how a layer turns queries and keys into weights."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a logit that takes weight and gives no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


class SdpaAttention:
    """SdpaAttention makes one call per layer, for several decoding sequences or for one prefill chunk."""

    def __init__(
        self,
        kv_pool: KVPool,
        chunks: list[Chunk],
        window: int | None,
        keys: Tensor,
        values: Tensor,
        queries_per_kv: int,
    ) -> None:
        """Prepare the indexes and the mask, which serve every layer of one kind.

        `keys` and `values` may be any such layer's, and `queries_per_kv` query heads share a KV head.
        """
        self.num_rows = sum(chunk.num_tokens for chunk in chunks)
        self._is_decode = self.num_rows == len(chunks)
        num_heads, device = len(keys) // kv_pool.num_slots, keys.device
        slots = [kv_pool.slots(chunk)[_window_start(chunk, window) :] for chunk in chunks]
        lengths = np.array([len(own) for own in slots])[:, None]
        offsets = np.arange(lengths.max())
        # Padding repeats a sequence's own last slot. A foreign slot could hold NaN, which no mask hides.
        padded = np.concatenate([own[np.minimum(offsets, len(own) - 1)] for own in slots])
        self._rows = send(kv_pool.rows(padded, num_heads).ravel(), device)
        self._copies = kv_pool.scratch(keys, values, len(self._rows))
        past = [copy.unflatten(0, (num_heads, len(chunks), -1)) for copy in self._copies]
        # Neither layout repeats K and V for each query head.
        self._past = [
            p.transpose(0, 1) if self._is_decode else p.expand(-1, queries_per_kv, -1, -1) for p in past
        ]
        if self._is_decode:
            hidden = send(offsets >= lengths, device)[:, None, None]
        else:
            (chunk,) = chunks
            query_at = torch.arange(chunk.start, chunk.end, device=device)[:, None]
            key_at = torch.arange(_window_start(chunk, window), chunk.end, device=device)
            horizon = query_at.clone()
            is_causal = (
                not window and chunk.sequence.mm_inputs and chunk.sequence.mm_inputs.are_spans_windowed
            )
            if not is_causal:
                for span in chunk.bidirectional_spans:
                    horizon[max(0, span.start - chunk.start) : span.stop - chunk.start] = span.stop - 1
            hidden = (key_at > horizon) | (key_at <= query_at - (window or chunk.end))
        self._mask = None  # added to the scores
        if self.num_rows > 1:
            self._mask = torch.zeros_like(hidden, dtype=keys.dtype).masked_fill_(hidden, -torch.inf)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        torch.index_select(keys, 0, self._rows, out=self._copies[0])
        torch.index_select(values, 0, self._rows, out=self._copies[1])
        if self._is_decode:
            return self._mix(queries, params)
        return self._mix(queries.permute(1, 2, 0, 3), params).permute(2, 0, 1, 3)

    def _mix(self, query: Tensor, params: AttentionParams) -> Tensor:
        key, value = self._past
        if params.is_plain:
            return scaled_dot_product_attention(query, key, value, attn_mask=self._mask, scale=params.scale)
        scores = (query @ key.mT).float() * params.scale
        if params.softcap is not None:
            scores = torch.tanh(scores / params.softcap) * params.softcap
        if self._mask is not None:
            scores = scores + self._mask
        if params.sinks is not None:
            heads = (1, *query.shape[1:3], 1) if self._is_decode else (*query.shape[:2], 1, 1)
            scores = torch.cat(
                (scores, params.sinks.float().view(heads).expand(*scores.shape[:3], 1)), dim=-1
            )
        return torch.matmul(scores.softmax(-1)[..., : key.shape[2]].to(value.dtype), value)


def groups(chunks: list[Chunk], window: int | None, device: Any, token_bytes: int) -> Iterator[list[Chunk]]:
    """Yield the runs of `chunks` that share an attention call.

    `chunks` must have its single-token chunks first, longest context first.
    """
    lengths = [chunk.end - _window_start(chunk, window) for chunk in chunks]
    on_cpu, start = device.type == "cpu", 0
    while start < len(chunks):
        longest, stop = lengths[start], start + 1
        max_sequences = (_CPU_GROUP_TOKENS if on_cpu else _GPU_GROUP_BYTES // token_bytes) // longest
        shortest = min(longest // 2, longest - _PADDING_ALWAYS_ALLOWED) if on_cpu else 0
        while (
            stop < min(len(chunks), start + max_sequences)
            and chunks[stop].num_tokens == 1
            and lengths[stop] >= shortest
        ):
            stop += 1
        yield chunks[start:stop]
        start = stop


def _window_start(chunk: Chunk, window: int | None) -> int:
    """Return the first position that the chunk attends to."""
    return max(0, chunk.start - window + 1) if window else 0
