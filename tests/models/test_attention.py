"""Both kinds of paged attention against a plain softmax over each sequence's own past."""

import random

import pytest
import torch

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.sequence import Sequence
from workbench.engines.runners.transformers.attention import in_place
from workbench.engines.runners.transformers.attention.forward_batch import ForwardBatch
from workbench.engines.runners.transformers.attention.kv_pool import KVPool
from workbench.engines.runners.transformers.attention.sdpa import AttentionParams

BLOCKS, HEADS, FAN, SIZE = 400, 2, 3, 8


def chunk_of(blocks, start, end):
    return Chunk(Sequence(id="", number=0, token_ids=[]), start, end, tuple(blocks), range(end - 1, end))


def random_chunks(rng):
    """Scattered blocks, two families of shared prefixes, and chunks of every length."""
    free = rng.sample(range(BLOCKS), BLOCKS)
    prefixes = [[], *([free.pop() for _ in range(14)] for _ in range(2))]
    chunks = []
    for _ in range(rng.randint(1, 9)):
        blocks = rng.choice(prefixes)[: rng.choice([3, 8, 9, 14])]
        start = 16 * len(blocks) + rng.choice([0, 1, 15, 70])
        end = start + rng.choice([1, 1, 1, 3, 30, 90])
        chunks.append(chunk_of(blocks + [free.pop() for _ in range(-(-end // 16) - len(blocks))], start, end))
    return chunks


def attend(chunks, window, *, is_in_place, poisoned=(), spread=1.0, device="cpu"):
    generator, pages = torch.Generator().manual_seed(0), KVPool(BLOCKS, 16)
    keys, values = torch.randn(2, HEADS, BLOCKS * 16, SIZE, generator=generator).to(device)
    for block in poisoned:
        keys[:, 16 * block : 16 * block + 16] = values[:, 16 * block : 16 * block + 16] = torch.nan
    step = ForwardBatch(pages, chunks, [window] * 2, torch.device(device), in_place=is_in_place)
    new = torch.cat([torch.from_numpy(pages.slots(chunk)[chunk.start :]) for chunk in step.row]).to(device)
    queries = spread * torch.randn(len(new), HEADS, FAN, SIZE, generator=generator).to(device)
    for layer in range(2):  # the second reuses what the first has prepared
        pages.store(layer, torch.arange(BLOCKS * 16, device=device), keys, values)
        mixed = step.attend(layer, queries, keys[:, new], values[:, new], AttentionParams(0.3))
    seen = [
        torch.from_numpy(pages.slots(chunk)[max(0, end - (window or end)) : end]).to(device)
        for chunk in step.row
        for end in range(chunk.start + 1, chunk.end + 1)
    ]
    expected = [
        (0.3 * query @ keys[:, slots].mT).softmax(-1) @ values[:, slots]
        for query, slots in zip(queries, seen, strict=True)
    ]
    return step, mixed, torch.stack(expected)


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_any_step_equals_the_plain_softmax(is_in_place, window):
    assert in_place.works()
    num_sharing = 0
    for seed in range(25):
        chunks, spread = random_chunks(random.Random(seed)), 300 if seed % 5 == 0 else 1  # exp would overflow
        step, mixed, expected = attend(chunks, window, is_in_place=is_in_place, spread=spread)
        torch.testing.assert_close(mixed, expected, atol=1e-5 * spread, rtol=0)
        num_sharing += bool(step._shared)
    assert (num_sharing > 5) == is_in_place


@pytest.mark.parametrize("is_in_place", [False, True])
def test_one_sequences_nan_reaches_no_other(is_in_place):
    chunks = [chunk_of([*range(10), 20 + index], 160 + index, 161 + index) for index in range(3)]
    _, mixed, expected = attend(chunks, None, is_in_place=is_in_place, poisoned=[21, *range(23, BLOCKS)])
    assert mixed.isnan().flatten(1).all(1).tolist() == [False, True, False]
    torch.testing.assert_close(mixed, expected, equal_nan=True)


def test_off_the_cpu_a_decode_batch_is_one_call_and_nothing_is_read_back():
    chunks = [chunk_of(range(6 * index, 6 * index + 6), index, index + 1) for index in range(64)]
    chunks.append(chunk_of(range(390, 400), 100, 150))
    step, mixed, expected = attend(chunks, None, is_in_place=False, device="meta")  # a read would raise
    assert [[part.num_rows for part in parts] for parts in step._parts.values()] == [[64, 50]]
    assert mixed.shape == expected.shape
