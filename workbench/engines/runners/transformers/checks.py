"""Our fast paths are held against the library's own, on the loaded model, before they are used."""

from typing import Any

import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.sequence import Sequence
from workbench.engines.runners.transformers.forward import Forward

NUM_TOKENS = 12  # within one block
# For two sequences, what each step computes: prompts, a decode beside a later chunk, then two decodes.
_STEPS = [((0, 10), (0, 4)), ((10, 11), (4, 9)), ((11, 12), (9, 10))]


class Reference:
    """The logits of a short text, as the library computes them."""

    def __init__(self, model: Any, token_ids: list[int]) -> None:
        self._token_ids = (token_ids * NUM_TOKENS)[:NUM_TOKENS]
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
        self._logits = self._whole(model)

    @property
    def is_finite(self) -> bool:
        return bool(self._logits.amax(-1).isfinite().all())

    def check_model(self, model: Any) -> None:
        self._compare(self._whole(model), self._logits)

    def check_forward(self, forward: Forward) -> None:
        """Uses locations 0 and 1. Raises if stepping through the text gives other logits."""
        sequences = [Sequence(id=str(n), number=n, token_ids=self._token_ids) for n in range(2)]
        for spans in _STEPS:
            chunks = [
                Chunk(sequence, start, end, (sequence.number,), range(end - 1, end))
                for sequence, (start, end) in zip(sequences, spans, strict=True)
            ]
            self._compare(forward(chunks), self._logits[[end - 1 for _, end in spans]])

    def _whole(self, model: Any) -> Tensor:
        logits: Tensor = model(torch.tensor([self._token_ids], device=model.device), use_cache=False).logits
        return logits[0].float()

    def _compare(self, logits: Tensor, expected: Tensor) -> None:
        usable = expected.abs() < 1e30  # some models ban tokens with the lowest float
        error = (logits.float() - expected)[usable].norm() / expected[usable].norm()
        if not error <= self._tolerance:
            raise ValueError("its logits differ from the library's own")
