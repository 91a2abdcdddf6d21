"""Sample tokens from logits with NumPy. The sampler on a GPU is checked against this one."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from workbench.engines.batching.runner import Chunk, Outcome, Sampled
from workbench.engines.runners.interventions import keep_logits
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
from workbench.types.options import Sampling

Row = NDArray[np.float32]
_LIKELY_TOKENS = 512  # sorting a whole vocabulary is slow, and top-p seldom reaches further


def sample_outcomes(rows: Iterable[Row], chunks: list[Chunk]) -> list[Outcome]:
    """Return each chunk's scored and sampled tokens. `rows` has one row for each logit position."""
    positions = ((chunk, position) for chunk in chunks for position in chunk.logit_positions)
    tokens = []
    for row, (chunk, known), (own, position) in zip(rows, logit_rows(chunks), positions, strict=True):
        keep_logits(own, position, row)
        tokens.append(sample(row, chunk) if known is None else _score(row, known, chunk))
    return outcomes(chunks, tokens)


def sample(logits: Row, chunk: Chunk) -> Sampled | None:
    """Sample a token, or return None if the logits are not finite. The logits are not modified."""
    sequence, token_id = chunk.sequence, int(logits.argmax())  # a NaN counts as the highest
    if not np.isfinite(logits[token_id]):
        return None
    scores = _adjusted(logits, chunk)
    if not is_greedy(sequence):
        scores = scores / np.float32(sequence.sampling.temperature)
        kept = np.flatnonzero(scores >= _cutoff(scores, sequence.sampling))
        noise = (noise_bits(kept, *noise_keys(sequence)).astype(np.float32) + 0.5) / 2**NOISE_BITS
        token_id = int(kept[(scores[kept] - np.log(-np.log(noise))).argmax()])
    elif scores is not logits:
        token_id = int(scores.argmax())
    return (
        Sampled(token_id) if sequence.sampling.num_alternatives is None else _score(logits, token_id, chunk)
    )


def _score(logits: Row, token_id: int, chunk: Chunk) -> Sampled | None:
    count = chunk.sequence.sampling.num_alternatives or 0
    if (temperature := chunk.sequence.logprob_temperature) != 1:
        logits = logits / np.float32(temperature)
    highest = logits.max()
    if not np.isfinite(highest):
        return None
    logprobs = (logits - highest - np.log(np.exp(logits - highest).sum())).clip(MIN_LOGPROB)
    best = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count]
    alternatives = sorted(zip(best.tolist(), logprobs[best].tolist(), strict=True), key=lambda pair: -pair[1])
    return Sampled(token_id, float(logprobs[token_id]), alternatives)


def _adjusted(logits: Row, chunk: Chunk) -> Row:
    """Apply penalties, bias and grammar mask to a copy. If there are none, return the same array."""
    penalty = chunk.sequence.sampling.repetition_penalty or 1
    added = shifts(chunk.sequence)
    if penalty == 1 and not added and chunk.allowed_tokens is None:
        return logits
    row = logits.copy()
    if penalty != 1:
        seen = list(set(chunk.sequence.token_ids))
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    row[list(added)] += np.array(list(added.values()), np.float32)
    if chunk.allowed_tokens is not None:
        bits = np.unpackbits(np.frombuffer(chunk.allowed_tokens, np.uint8), count=len(row), bitorder="little")
        row[bits == 0] = -np.inf
    return row


def _cutoff(scores: Row, sampling: Sampling) -> float:
    """Return the lowest score that survives top-k, then top-p, then min-p."""
    cutoff, highest = -np.inf, scores.max()
    if sampling.top_k and sampling.top_k > 0:
        scores = _best(scores, sampling.top_k)
        cutoff = scores[-1]
    if sampling.top_p is not None and sampling.top_p < 1:
        mass = sampling.top_p * np.exp(scores - highest).sum()
        for width in (_LIKELY_TOKENS, len(scores)):
            best = _best(scores, width)
            if (last := int(np.searchsorted(np.exp(best - highest).cumsum(), mass))) < len(best):
                cutoff = best[last]
                break
    return float(max(cutoff, highest + np.log(sampling.min_p)) if sampling.min_p else cutoff)


def _best(scores: Row, count: int) -> Row:
    first = max(0, len(scores) - count)
    return np.sort(np.partition(scores, first)[first:])[::-1]
