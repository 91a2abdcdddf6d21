"""Attention on a CPU that reads keys and values where they lie, for sequences with few new tokens.

Such a step is bound by memory, so a gathered copy would cost as much as the attention itself. Two of torch's
operators follow indices instead: a sampled matrix product for the scores, and an embedding bag for the mix.
Each query has a list of slots of its own, so nothing is padded or masked.
"""

import warnings
from collections import defaultdict
from functools import cache
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.sequence import Sequence
from workbench.engines.runners.transformers.attention.kv_pool import Indices, KVPool
from workbench.engines.runners.transformers.attention.sdpa import AttentionParams

_MIN_SHARED_TOKENS = 128  # a shorter prefix does not repay the calls that it adds
_MAX_PAIRS = 4096  # of a query and a key, in one chunk; beyond it, a copy and dense products are faster


def shared_prefixes(chunks: list[Chunk], block_tokens: int) -> dict[Chunk, tuple[int, ...]]:
    """For the chunks that have a long past in common with another, its blocks."""
    families = defaultdict(list)
    for chunk in chunks:
        if chunk.start >= _MIN_SHARED_TOKENS:
            families[chunk.block_table[: _MIN_SHARED_TOKENS // block_tokens]].append(chunk)
    shared: dict[Chunk, tuple[int, ...]] = {}
    for family in families.values():
        if len(family) > 1:
            pasts = [chunk.block_table[: chunk.start // block_tokens] for chunk in family]
            common = takewhile(lambda blocks: len(set(blocks)) == 1, zip(*pasts, strict=False))
            shared |= dict.fromkeys(family, tuple(blocks[0] for blocks in common))
    return shared


def is_short(chunk: Chunk, num_shared_tokens: int) -> bool:
    return (
        not chunk.bidirectional_spans
        and (chunk.num_tokens - 1) * (chunk.end - num_shared_tokens) <= _MAX_PAIRS
    )


class InPlace:
    """All short chunks of a step. A prefix that several of them share is read once."""

    def __init__(
        self,
        kv_pool: KVPool,
        chunks: list[Chunk],
        window: int | None,
        shared: dict[Chunk, tuple[int, ...]],
        keys: Tensor,
        queries_per_kv: int,
    ) -> None:
        """`keys` stands for any layer's, and `queries_per_kv` query heads share a KV head."""
        num_heads = len(keys) // kv_pool.num_slots
        seen: list[Indices] = []
        rows_by_prefix: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for chunk in chunks:
            slots, prefix = kv_pool.slots(chunk), () if window else shared.get(chunk, ())
            rows_by_prefix[prefix] += range(len(seen), len(seen) + chunk.num_tokens)
            for end in range(chunk.start + 1, chunk.end + 1):
                seen.append(slots[max(len(prefix) * kv_pool.block_tokens, end - (window or end)) : end])
        self.num_rows = len(seen)
        self._prefixes = [
            _Prefix(kv_pool, blocks, rows, keys) for blocks, rows in rows_by_prefix.items() if blocks
        ]
        heads = np.arange(num_heads, dtype=np.int32).repeat(queries_per_kv)[:, None] * kv_pool.num_slots
        self._lengths = np.array([len(slots) for slots in seen]).repeat(len(heads))
        bounds = np.array(list(accumulate(self._lengths.tolist(), initial=0)), dtype=np.int32)
        self._starts, self._bounds = bounds[:-1].astype(np.intp), torch.from_numpy(bounds)
        self._indices = torch.from_numpy(np.concatenate([heads + s.astype(np.int32) for s in seen], None))
        self._pairs = torch.sparse_csr_tensor(
            self._bounds,
            self._indices,
            torch.zeros(len(self._indices), dtype=keys.dtype),
            (len(self._lengths), len(keys)),
            check_invariants=False,  # a query's slots are not sorted, and the product does not need that
        )
        self._weights = self._pairs.values()
        self._array = self._weights.numpy()

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        flat, pairs, weights = queries.reshape(-1, queries.shape[3]), self._pairs, self._array
        weights.fill(0)  # with beta=0, a NaN of the layer before would stay
        torch.sparse.sampled_addmm(pairs, flat, keys.T, alpha=params.scale, out=pairs)
        with np.errstate(all="ignore"):  # a softmax over lists of many lengths, which torch does not have
            peaks = np.maximum.reduceat(weights, self._starts)
            weights -= peaks.repeat(self._lengths)
            self._weights.exp_()
            totals = np.add.reduceat(weights, self._starts)
            mixed = torch.embedding_bag(
                values, self._indices, self._bounds, False, 0, False, self._weights, True
            )[0]
            array = mixed.numpy()
            array /= totals[:, None]
            mixed = mixed.view(queries.shape)
            for prefix in self._prefixes:
                log_totals = torch.from_numpy(np.log(totals) + peaks).view(queries.shape[:3])
                prefix.blend(mixed, log_totals, queries, keys, values, params.scale)
        return mixed


class _Prefix:
    """All queries behind one prefix attend to it together, as the rows of dense products."""

    def __init__(self, kv_pool: KVPool, blocks: tuple[int, ...], rows: list[int], keys: Tensor) -> None:
        num_heads = len(keys) // kv_pool.num_slots
        self._queries = torch.tensor(rows)
        self._rows = torch.from_numpy(kv_pool.rows(kv_pool.block_slots(blocks), num_heads).ravel())
        self._copies = kv_pool.scratch(keys, keys, len(self._rows))
        self._past = [copy.unflatten(0, (num_heads, 1, -1)) for copy in self._copies]

    def blend(
        self, mixed: Tensor, log_totals: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> None:
        """Two softmaxes make one, when each is weighted by its share of the sum of exponentials."""
        torch.index_select(keys, 0, self._rows, out=self._copies[0])
        torch.index_select(values, 0, self._rows, out=self._copies[1])
        asked = queries.index_select(0, self._queries).permute(1, 2, 0, 3)
        past = [part.expand(-1, asked.shape[1], -1, -1) for part in self._past]
        output, log_total = torch._scaled_dot_product_flash_attention_for_cpu(
            asked, past[0], past[1], scale=scale
        )
        share = (log_total.permute(2, 0, 1) - log_totals.index_select(0, self._queries)).sigmoid_()
        own = mixed.index_select(0, self._queries)
        mixed.index_copy_(0, self._queries, own.lerp_(output.permute(2, 0, 1, 3), share[..., None]))


@cache
def works() -> bool:
    """Whether this build of torch gives the right result. Two of the operators are in beta or private."""
    kv_pool, generator = KVPool(3, 2), torch.Generator().manual_seed(0)
    keys, values, queries = torch.randn(3, 6, 8, generator=generator, dtype=torch.float32)
    chunk = Chunk(Sequence(id="", number=0, token_ids=[]), 5, 6, (2, 1, 0), range(0))
    try:
        with warnings.catch_warnings(action="ignore"):  # torch says "beta" once
            part = InPlace(kv_pool, [chunk], None, {chunk: (2,)}, keys, len(queries))
            mixed = part.attend(queries[None, None], keys, values, AttentionParams(1.0))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(mixed, (queries @ keys.T).softmax(-1) @ values, atol=1e-5)
