"""Compute attention for a packed row of sequences whose keys and values live in the KV pool."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk
from workbench.engines.runners.transformers.attention.in_place import InPlace, is_short, shared_prefixes
from workbench.engines.runners.transformers.attention.kv_pool import KVPool
from workbench.engines.runners.transformers.attention.sdpa import AttentionParams, SdpaAttention, groups


class ForwardBatch:
    """A ForwardBatch holds the layout of one forward pass.

    `row` has the chunks in packed order, and each attention call takes one slice of it. `wanted` has the
    indexes in that row whose logits are needed.
    """

    def __init__(
        self, kv_pool: KVPool, chunks: list[Chunk], windows: list[int | None], device: Any, *, in_place: bool
    ) -> None:
        self.num_layers_seen = 0
        self._kv_pool, self._windows = kv_pool, windows
        self._shared = shared_prefixes(chunks, kv_pool.block_tokens) if in_place else {}
        self._short = {
            chunk
            for chunk in chunks
            if in_place and is_short(chunk, len(self._shared.get(chunk, ())) * kv_pool.block_tokens)
        }
        self.row = sorted(chunks, key=lambda c: (c not in self._short, c.num_tokens > 1, -c.end))
        shifts, num_rows = {}, 0  # from a position in a sequence to its place in the row
        for chunk in self.row:
            shifts[chunk] = num_rows - chunk.start
            num_rows += chunk.num_tokens
        self.wanted = [position + shifts[chunk] for chunk in chunks for position in chunk.logit_positions]
        new_slots = np.concatenate([kv_pool.slots(chunk)[chunk.start :] for chunk in self.row])
        self._new_slots = torch.from_numpy(new_slots).to(device)
        self._parts: dict[object, list[InPlace | SdpaAttention]] = {}  # layers of one kind share theirs

    def attend(
        self, layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        """Store one layer's new keys and values, and return its attention output.

        `queries` and the result are indexed by token, KV head and query head. `keys` and `values` are indexed
        by KV head and token.
        """
        layer, self.num_layers_seen = self.num_layers_seen, self.num_layers_seen + 1
        if keys.device != self._new_slots.device:  # its layers are spread over several
            self._new_slots = self._new_slots.to(keys.device)
        keys, values = self._kv_pool.store(layer, self._new_slots, keys, values)
        window = self._windows[layer_index]
        kind = (window, queries.shape, values.shape, keys.dtype, keys.device, params.is_plain)
        if (parts := self._parts.get(kind)) is None:
            parts = self._parts[kind] = self._divide(window, keys, values, queries.shape[2], params)
        if len(parts) == 1:
            return parts[0].attend(queries, keys, values, params)
        shares = torch.split(queries, [part.num_rows for part in parts])
        return torch.cat([p.attend(own, keys, values, params) for p, own in zip(parts, shares, strict=True)])

    def _divide(
        self, window: int | None, keys: Tensor, values: Tensor, queries_per_kv: int, params: AttentionParams
    ) -> list[InPlace | SdpaAttention]:
        kv_pool, rest = self._kv_pool, self.row
        parts: list[InPlace | SdpaAttention] = []
        if self._short and params.is_plain and keys.dtype == torch.float32 and keys.shape == values.shape:
            short, rest = rest[: len(self._short)], rest[len(self._short) :]
            parts.append(InPlace(kv_pool, short, window, self._shared, keys, queries_per_kv))
        token_bytes = (keys.nbytes + values.nbytes) // kv_pool.num_slots
        runs = groups(rest, window, keys.device, token_bytes)
        return parts + [SdpaAttention(kv_pool, run, window, keys, values, queries_per_kv) for run in runs]


# Not a keyword argument of the model: some layers do not pass those on.
current_batch: ContextVar[ForwardBatch] = ContextVar("current_batch")


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend within the current ForwardBatch. transformers' AttentionInterface calls this in each layer."""
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("its layers add a mask or bias of their own")
    params = AttentionParams(
        options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"), options.get("s_aux")
    )
    queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
    mixed = current_batch.get().attend(module.layer_idx, queries, key[0], value[0], params)
    return mixed.flatten(1, 2)[None], None
