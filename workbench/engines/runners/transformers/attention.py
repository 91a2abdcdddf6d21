"""Attention for a packed row of sequences whose keys and values live in pages."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from workbench.engines.batching.runner import Chunk

# Decoding sequences are padded to one length and attended together. The caps bound the gathered copy:
# on a CPU it should stay in the processor's cache, on a GPU the number of calls matters more.
_CPU_GROUP_TOKENS = 2048
_GPU_GROUP_TOKENS = 131_072
_PADDING_ALWAYS_ALLOWED = 128


class Pages:
    """Each layer's keys and values, a row for each token slot. Shapes are learnt from the first step."""

    def __init__(self, num_blocks: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self._num_slots = num_blocks * block_tokens
        self._layers: list[Tensor] = []
        self._scratch: Tensor | None = None

    @property
    def num_bytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers)

    def store(self, layer: int, slots: Tensor, rows: Tensor) -> Tensor:
        """Returns all of the layer's rows."""
        if layer == len(self._layers):
            self._layers.append(rows.new_empty((self._num_slots, *rows.shape[1:])))
        return self._layers[layer].index_copy_(0, slots, rows)

    def scratch(self, source: Tensor, num_rows: int) -> Tensor:
        """Room to gather rows in, shared by all: a fresh buffer costs more in page faults than the copy."""
        size = num_rows * source.stride(0)
        if self._scratch is None or len(self._scratch) < size or self._scratch.dtype != source.dtype:
            self._scratch = source.new_empty(size + size // 4)
        return self._scratch[:size].view(num_rows, *source.shape[1:])


@dataclass(frozen=True)
class _Group:
    """Queries that share one attention call: several decoding sequences, or one chunk of a prompt."""

    rows: slice
    num_sequences: int
    slots: Tensor
    mask: Tensor | None  # added to the scores
    views: dict[object, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)  # by a layer's shape

    @property
    def is_decode(self) -> bool:
        return bool(self.rows.stop - self.rows.start == self.num_sequences)


def row_order(chunk: Chunk) -> tuple[bool, int]:
    """Single tokens first, longest context first, so that each group is one slice of the row."""
    return chunk.num_tokens > 1, -chunk.end


class PackedStep:
    """One forward pass over `chunks`, which are in `row_order`."""

    def __init__(
        self, pages: Pages, chunks: list[Chunk], windows: list[int | None], device: torch.device
    ) -> None:
        self.num_layers_seen = 0
        self._pages, self._chunks, self._windows, self._device = pages, chunks, windows, device
        offsets = np.arange(pages.block_tokens)
        self._slots = [(np.array(c.location)[:, None] * pages.block_tokens + offsets).ravel() for c in chunks]
        self._rows = list(accumulate((chunk.num_tokens for chunk in chunks), initial=0))
        new_slots = [slots[c.start : c.end] for slots, c in zip(self._slots, chunks, strict=True)]
        self._new_slots = self._tensor(np.concatenate(new_slots))
        self._groups: dict[int | None, list[_Group]] = {}

    def attend(self, layer_index: int, queries: Tensor, keys_values: Tensor, scores: "Scores") -> Tensor:
        """`queries` and the result are by row, KV head and its query heads. `keys_values` is by row and KV
        head, each key followed by its value."""
        layer, self.num_layers_seen = self.num_layers_seen, self.num_layers_seen + 1
        stored = self._pages.store(layer, self._new_slots, keys_values)
        window = self._windows[layer_index]
        if window not in self._groups:
            self._groups[window] = self._make_groups(window, queries.dtype)
        outputs = []
        for group in self._groups[window]:
            buffer, keys, values = self._views(group, stored, queries)
            torch.index_select(stored, 0, group.slots, out=buffer)
            if group.is_decode:
                outputs.append(scores.apply(queries[group.rows], keys, values, group))
            else:
                asked = queries[group.rows].permute(1, 2, 0, 3)
                outputs.append(scores.apply(asked, keys, values, group).permute(2, 0, 1, 3))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _views(self, group: _Group, stored: Tensor, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where to gather a group's past, and the keys and values in there. Layers of one shape share it."""
        if (shape := (stored.shape, queries.shape, stored.dtype)) not in group.views:
            buffer = self._pages.scratch(stored, len(group.slots))
            past = buffer.unflatten(0, (group.num_sequences, -1))
            _, _, num_queries, key_size = queries.shape
            # Neither layout repeats K and V for each query head.
            past = (
                past.transpose(1, 2)
                if group.is_decode
                else past.permute(2, 0, 1, 3).expand(-1, num_queries, -1, -1)
            )
            group.views[shape] = buffer, past[..., :key_size], past[..., key_size:]
        return group.views[shape]

    def _make_groups(self, window: int | None, dtype: torch.dtype) -> list[_Group]:
        firsts = [max(0, chunk.start - window + 1) if window else 0 for chunk in self._chunks]
        lengths = [chunk.end - first for chunk, first in zip(self._chunks, firsts, strict=True)]
        groups, index = [], 0
        while index < len(self._chunks):
            chunk, stop = self._chunks[index], self._end_of_group(index, lengths)
            length = np.array(lengths[index:stop])[:, None]
            offsets = np.arange(lengths[index])
            # Padding repeats a sequence's own last slot. A foreign slot could hold NaN, which no mask hides.
            padded = np.minimum(offsets, length - 1)
            slots = [self._slots[at][firsts[at] + padded[at - index]] for at in range(index, stop)]
            if chunk.num_tokens == 1:
                hidden = self._tensor(offsets >= length)[:, None, None] if stop > index + 1 else None
            else:
                query_at = torch.arange(chunk.start, chunk.end, device=self._device)[:, None]
                key_at = torch.arange(firsts[index], chunk.end, device=self._device)
                hidden = (key_at > query_at) | (key_at <= query_at - (window or chunk.end))
            mask = (
                None
                if hidden is None
                else torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            )
            rows = slice(self._rows[index], self._rows[stop])
            groups.append(_Group(rows, stop - index, self._tensor(np.concatenate(slots)), mask))
            index = stop
        return groups

    def _end_of_group(self, start: int, lengths: list[int]) -> int:
        on_cpu, longest, stop = self._device.type == "cpu", lengths[start], start + 1
        max_sequences = (_CPU_GROUP_TOKENS if on_cpu else _GPU_GROUP_TOKENS) // longest
        shortest = min(longest // 2, longest - _PADDING_ALWAYS_ALLOWED) if on_cpu else 0
        while (
            stop < min(len(lengths), start + max_sequences)
            and self._chunks[stop].num_tokens == 1
            and lengths[stop] >= shortest
        ):
            stop += 1
        return stop

    def _tensor(self, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)


@dataclass(frozen=True)
class Scores:
    """How a layer turns queries and keys into weights."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a logit that takes weight and gives no value

    def apply(self, query: Tensor, key: Tensor, value: Tensor, group: _Group) -> Tensor:
        if self.softcap is None and self.sinks is None:
            return scaled_dot_product_attention(query, key, value, attn_mask=group.mask, scale=self.scale)
        scores = (query @ key.mT).float() * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if group.mask is not None:
            scores = scores + group.mask
        if self.sinks is not None:
            heads = (1, *query.shape[1:3], 1) if group.is_decode else (*query.shape[:2], 1, 1)
            scores = torch.cat((scores, self.sinks.float().view(heads).expand(*scores.shape[:3], 1)), dim=-1)
        return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


# Not a keyword argument of the model: some layers do not pass those on.
current_step: ContextVar[PackedStep] = ContextVar("current_step")


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The function that transformers' AttentionInterface calls in each layer."""
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("its layers add a mask or bias of their own")
    scores = Scores(
        options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"), options.get("s_aux")
    )
    queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
    keys_values = torch.cat((key[0], value[0]), dim=-1).transpose(0, 1)
    return current_step.get().attend(module.layer_idx, queries, keys_values, scores).flatten(1, 2)[None], None
