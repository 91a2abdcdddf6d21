"""Apply LongRoPE (Phi-3, Phi-4) to rows that hold more, or less, than one whole sequence."""

from typing import Any

import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk


def long_rope_threshold(model: Any) -> int | None:
    """Return the length beyond which a model takes its long frequencies, if it has any."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            return int(module.config.rope_parameters["original_max_position_embeddings"])
    return None


class LongRope:
    """LongRope picks short or long frequencies for each token, by the length of its own sequence.

    The library would pick them by the row's highest position. On models without LongRoPE, this does nothing.
    """

    def __init__(self, model: Any) -> None:
        self.threshold = long_rope_threshold(model)
        self._is_long: list[bool] = []
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                module.register_forward_hook(self._choose, with_kwargs=True)

    def prepare(self, row: list[Chunk]) -> None:
        """Record which tokens belong to long sequences. Call this before each forward pass."""
        if self.threshold is not None:
            self._is_long = [c.sequence.num_tokens > self.threshold for c in row for _ in range(c.num_tokens)]

    def _choose(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self.threshold is None or not any(self._is_long):
            return output
        hidden = args[0]
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        is_long = torch.tensor(self._is_long[: positions.shape[1]], device=positions.device)
        short = module.forward(hidden, positions.masked_fill(is_long, 0))
        # One far position at the end makes the library take the long frequencies.
        long = module.forward(hidden, torch.nn.functional.pad(positions, (0, 1), value=self.threshold))
        tables: zip[tuple[Tensor, Tensor]] = zip(long, short, strict=True)
        return tuple(torch.where(is_long[:, None], far[:, :-1], near) for far, near in tables)
