"""The parity check compares a fast path with the library's own, on the loaded model, before it is used."""

from collections.abc import Callable

import numpy as np

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.sequence import Sequence
from workbench.engines.runners.numpy_sampler import Row
from workbench.engines.text.tokenizer import Tokenizer

_NUM_TOKENS = 12  # within one block
# For two sequences, what each step computes: prompts, a decode beside a later chunk, then two decodes.
_STEPS = [((0, 10), (0, 4)), ((10, 11), (4, 9)), ((11, 12), (9, 10))]


def token_ids(tokenizer: Tokenizer) -> list[int]:
    text = tokenizer.encode("One step checks the next, and then the engine starts.")
    return (text * _NUM_TOKENS)[:_NUM_TOKENS]


def is_finite(logits: Row) -> bool:
    return bool(np.isfinite(logits.max(-1)).all())


def check(forward: Callable[[list[Chunk]], Row], token_ids: list[int], expected: Row, dtype: str) -> None:
    """Raise ValueError if stepping through the tokens gives other logits than `expected`.

    The check uses blocks (or slots) 0 and 1.
    """
    sequences = [Sequence(id=str(n), number=n, token_ids=token_ids) for n in range(2)]
    for spans in _STEPS:
        chunks = [
            Chunk(sequence, start, end, (sequence.number,), range(end - 1, end))
            for sequence, (start, end) in zip(sequences, spans, strict=True)
        ]
        compare(forward(chunks), expected[[end - 1 for _, end in spans]], dtype)


def error(logits: Row, expected: Row) -> float:
    """Return the relative L2 error of the logits."""
    usable = abs(expected) < 1e30  # some models ban tokens with the lowest float
    return float(np.linalg.norm(logits[usable] - expected[usable]) / np.linalg.norm(expected[usable]))


def compare(logits: Row, expected: Row, dtype: str) -> None:
    """Raise ValueError if the error exceeds the tolerance for `dtype`."""
    if not error(logits, expected) <= (1e-3 if dtype == "float32" else 0.1):
        raise ValueError("its logits differ from the library's own")
