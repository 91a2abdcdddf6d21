"""A model takes pictures only if our path gives the library's own logits for one."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.sequence import Sequence
from workbench.engines.media import pictures
from workbench.engines.runners import rehearsal
from workbench.engines.runners.numpy_sampler import Row
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers.checks import as_array
from workbench.engines.runners.transformers.forward import Forward
from workbench.engines.runners.transformers.vision.eyes import BothWays, TransformersEyes, alone
from workbench.engines.runners.transformers.vision.features import Features, TensorSight
from workbench.types.media import Media
from workbench.types.plan import BLOCK_TOKENS

_NUM_ROWS = 2  # at the picture's start, where attention in both directions shows most, and at the end


class Trial:
    """Made before the model is tuned."""

    def __init__(self, model: Any, eyes: TransformersEyes, precision: str) -> None:
        self._eyes, self._precision = eyes, precision
        noise = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
        file = pictures.encode(Image.fromarray(noise).resize((168, 112)))
        self._picture = item = Media.of("image", "image/png", (file,), "the trial's picture")
        sight = self._read()
        eyes.encode(sight, lambda: None)
        [shown], length = sight.shown, len(sight.token_ids)
        self.num_blocks = -(-length // BLOCK_TOKENS)
        self._first = range(shown.positions[0], shown.positions[0] + _NUM_ROWS)
        self._last = range(length - _NUM_ROWS, length)
        self._logits = as_array(
            _whole(model, eyes.on_device(eyes.inputs_of(item, tiles=False)), sight.features[shown.key])[
                [*self._first, *self._last]
            ]
        )
        if not rehearsal.is_finite(self._logits):
            raise not_finite()

    def settle(self, forward: Forward, *, is_paged: bool) -> None:
        """Find how the picture's tokens attend to each other. Raises if no way gives the logits."""
        results = {}
        for self._eyes.both_ways in get_args(BothWays)[: None if is_paged else 1]:
            results[self._eyes.both_ways] = logits = self._run(forward)
            if rehearsal.error(logits, self._logits) < 1e-4:
                break
        self._eyes.both_ways = min(results, key=lambda way: rehearsal.error(results[way], self._logits))
        rehearsal.compare(results[self._eyes.both_ways], self._logits, self._precision)

    def _read(self) -> TensorSight:
        return self._eyes.read_as(alone(self._picture), {}, [self._picture], tiles=False)

    def _run(self, forward: Forward) -> Row:
        self._eyes.recall(sight := self._read())
        sequence = Sequence(id="trial", number=0, token_ids=sight.token_ids, sight=sight)
        border = max(self._first.stop, sight.wholes[0].stop if sight.wholes else sight.shown[0].positions[-1])
        first = Chunk(sequence, 0, border, tuple(range(self.num_blocks)), self._first)
        second = replace(first, start=border, end=self._last.stop, logit_positions=self._last)
        return as_array(torch.cat([forward([first]), forward([second])]))


def _whole(model: Any, inputs: dict[str, Any], features: Features) -> torch.Tensor:
    """The encoder is the library's own in both paths, and on a CPU it is slow: it does not run again."""
    others = {
        name: value for name, value in inputs.items() if not name.startswith(("pixel_", "image_patches"))
    }
    outputs = {features.modality: features.output_with([rows.to(model.device) for rows in features.layers])}
    logits: torch.Tensor = model(**others, mm_encoder_outputs=outputs, use_cache=False).logits[0]
    return logits
