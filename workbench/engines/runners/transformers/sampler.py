"""Sample a whole step's tokens on the device that holds the logits, with one transfer to the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk, Outcome, Sampled
from workbench.engines.runners.sampling import (
    MIN_LOGPROB,
    NOISE_BITS,
    is_greedy,
    logit_rows,
    noise_bits,
    noise_keys,
    outcomes,
    shifts,
)
from workbench.engines.runners.transformers.cutoffs import cutoffs, top_k_of
from workbench.engines.runners.transformers.transfer import send

_CANDIDATES = 512  # twice the largest top-k that is drawn among them, since ties with the last are kept too


def start_sampling(logits: Tensor, chunks: list[Chunk]) -> Callable[[], list[Outcome]]:
    """Queue the work on the device, and return a function that waits for each chunk's tokens.

    `logits` has a row for each logit position, and may be overwritten.
    """
    if not (rows := logit_rows(chunks)):
        return lambda: outcomes(chunks, [])
    logits, device = logits.float(), logits.device
    is_finite = logits.amax(-1).isfinite()  # NaN spreads to the maximum; -inf elsewhere only bans a token
    counts = [chunk.sequence.sampling.num_alternatives for chunk, _ in rows]
    temperatures = [chunk.sequence.logprob_temperature for chunk, _ in rows]
    tempered = (
        logits if set(temperatures) == {1} else logits / send(temperatures, device, logits.dtype)[:, None]
    )
    logprobs = None if set(counts) == {None} else tempered.log_softmax(-1).clamp_(min=MIN_LOGPROB)
    token_ids = _draw(logits, {row: chunk for row, (chunk, known) in enumerate(rows) if known is None})
    if any(known is not None for _, known in rows):
        given = send([-1 if known is None else known for _, known in rows], device)
        token_ids = torch.where(given < 0, token_ids, given)
    columns = [token_ids.masked_fill(~is_finite, -1)[:, None]]
    if logprobs is not None:
        best = logprobs.topk(min(logits.shape[1], max(count or 0 for count in counts)))
        columns += [logprobs.gather(1, token_ids[:, None]), best.indices, best.values]
    table = torch.cat([column.float() for column in columns], dim=1)  # float32 holds any token id exactly
    return lambda: outcomes(chunks, list(map(_read, table.tolist(), counts)))


def _read(row: list[float], num_alternatives: int | None) -> Sampled | None:
    if row[0] < 0:
        return None
    if num_alternatives is None:
        return Sampled(int(row[0]))
    middle = len(row) // 2 + 1
    alternatives = list(zip(map(int, row[2:middle]), row[middle:], strict=True))
    return Sampled(int(row[0]), row[1], alternatives[:num_alternatives])


def _draw(scores: Tensor, chunks: dict[int, Chunk]) -> Tensor:
    """Return a token for each row. `chunks` has those rows that are not merely scored."""
    _adjust(scores, chunks)
    token_ids, size = scores.argmax(-1), scores.shape[1]
    groups: dict[bool, dict[int, Chunk]] = {}
    for row, chunk in chunks.items():
        if not is_greedy(chunk.sequence):
            is_narrow = 0 < top_k_of(chunk.sequence.sampling, size) <= _CANDIDATES // 2
            groups.setdefault(is_narrow, {})[row] = chunk
    for is_narrow, group in groups.items():
        rows = send(list(group), scores.device)
        if is_narrow:  # the noise is then made for a few tokens, and not for the vocabulary
            own, candidates = scores[rows].topk(min(size, _CANDIDATES), sorted=False)
        else:
            own, candidates = scores[rows], torch.arange(size, device=scores.device).expand(len(rows), -1)
        winners = _perturb(own, candidates, list(group.values())).argmax(-1, keepdim=True)
        token_ids[rows] = candidates.gather(1, winners)[:, 0]
    return token_ids


def _adjust(scores: Tensor, chunks: dict[int, Chunk]) -> None:
    """Apply all rows' penalties, biases and masks in place."""
    device, size = scores.device, scores.shape[1]
    penalized: dict[int, tuple[list[int], list[float]]] = {}
    shifted: dict[int, tuple[list[int], list[float]]] = {}
    for row, chunk in chunks.items():
        if (penalty := chunk.sequence.sampling.repetition_penalty) and penalty != 1:
            seen = list(set(chunk.sequence.token_ids))
            penalized[row] = (seen, [penalty] * len(seen))
        if added := shifts(chunk.sequence):
            shifted[row] = (list(added), list(added.values()))
    if penalized:
        places, penalties = _entries(penalized, device)
        before = scores[places]
        scores[places] = torch.where(before > 0, before / penalties, before * penalties)
    if shifted:
        places, amounts = _entries(shifted, device)
        scores[places] += amounts
    if masks := {row: c.allowed_tokens for row, c in chunks.items() if c.allowed_tokens is not None}:
        num_bytes = -(-size // 8)
        packed = bytearray().join(mask[:num_bytes].ljust(num_bytes, b"\0") for mask in masks.values())
        by_byte = send(np.frombuffer(packed, np.uint8), device).view(len(masks), num_bytes, 1)
        bits = by_byte & send([1 << bit for bit in range(8)], device, torch.uint8)
        rows = send(list(masks), device)
        scores[rows] = scores[rows].masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)


def _entries(
    by_row: dict[int, tuple[list[int], list[float]]], device: torch.device
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the rows and columns of some tokens, and a number for each."""
    token_ids, numbers = zip(*by_row.values(), strict=True)
    rows = np.repeat(list(by_row), list(map(len, token_ids)))
    places = send(rows, device), send(np.concatenate(token_ids), device)
    return places, send(np.concatenate(numbers), device, torch.float32)


def _perturb(scores: Tensor, token_ids: Tensor, chunks: list[Chunk]) -> Tensor:
    """Apply temperature and the cutoffs, and add Gumbel noise, so that each row's argmax is a sample."""
    settings, device = [chunk.sequence.sampling for chunk in chunks], scores.device
    scores /= send([sampling.temperature for sampling in settings], device, scores.dtype)[:, None]
    if any((s.top_k or 0) > 0 or s.min_p or (s.top_p is not None and s.top_p < 1) for s in settings):
        scores.masked_fill_(scores < cutoffs(scores, settings), -torch.inf)
    keys = send([noise_keys(chunk.sequence) for chunk in chunks], device)
    bits: Tensor = noise_bits(token_ids, keys[:, :1], keys[:, 1:])
    return scores - bits.float().add_(0.5).div_(2**NOISE_BITS).log_().neg_().log_()
