"""A FusedModel computes a step's logits from its token ids, in a few calls of the kernels."""

from collections.abc import Callable
from copy import copy

import numpy as np
from msgspec.structs import replace

from workbench.engines.batching.runner import Chunk
from workbench.engines.runners import parity
from workbench.engines.runners.cache_size import CacheSize
from workbench.engines.runners.forward_batch import ForwardBatch
from workbench.engines.runners.fused.layers import FusedLayers, PackedLayer
from workbench.engines.runners.fused.recipe import CHECKED_WINDOW, Recipe
from workbench.engines.runners.fused.tensors import StoredTensors
from workbench.engines.runners.interventions import Interventions
from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.attention import KVPages
from workbench.engines.runners.kernels.cpu.linear import LinearMethod, PackedMatrix
from workbench.engines.runners.kernels.cpu.pool import Arguments, Program
from workbench.engines.runners.numpy_sampler import Row

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class FusedModel:
    """A FusedModel owns its weights and its KV cache. It has passed the check against the recipe's logits."""

    def __init__(
        self,
        recipe: Recipe,
        tensors: StoredTensors,
        method: LinearMethod,
        cache_size: CacheSize,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._pool, self._embedding_scale = method.pool, np.float32(recipe.embedding_scale)
        self._ropes = {
            kind: (np.array(rope.frequencies, np.float32), np.float32(rope.factor))
            for kind, rope in recipe.ropes.items()
        }
        self._embedding = method.for_vocabulary.pack([tensors.read(EMBEDDING)])
        self._head = self._embedding if recipe.is_tied else method.for_vocabulary.pack([tensors.read(HEAD)])
        layers = []
        for index, settings in enumerate(recipe.layers):
            names = {name: f"model.layers.{index}.{name}" for name in settings.tensor_names}
            own = {name: tensors.read(whole) for name, whole in names.items() if whole in recipe.tensor_names}
            layers.append(PackedLayer(settings, own, method))
            on_progress(index + 1, len(recipe.layers))
        last = layers[-1]
        self._final_norm = Arguments(
            jobs.NORM_ARGUMENTS,
            weight=last.settings.norm_weight(tensors.read(FINAL_NORM), last.size),
            size=last.size,
            epsilon=last.settings.epsilon,
        )
        self._normalizing = Program([(jobs.NORM, self._final_norm)])
        self._use(list(map(_with_short_window, layers)), parity.CACHE_SIZE)
        parity.check(self, recipe.token_ids, recipe.expected, "float32")
        self._use(layers, cache_size)

    @property
    def matrices(self) -> set[PackedMatrix]:
        return {self._embedding, self._head, *(m for layer in self.layers.layers for m in layer.matrices)}

    @property
    def kv_bytes(self) -> int:
        return self._pages.num_bytes

    def __call__(self, chunks: list[Chunk]) -> Row:
        """Return a row of logits for each of the chunks' logit positions, in order."""
        batch, layers = ForwardBatch(chunks), self.layers
        self._pages.begin(batch)
        buffers, count = layers.begin(self._pages, batch.num_tokens), batch.num_tokens
        np.multiply(self._embedding.rows(batch.token_ids), self._embedding_scale, buffers.residual[:count])
        for kind, (frequencies, factor) in self._ropes.items():
            angles = batch.positions.astype(np.float32)[:, None] * frequencies
            buffers.rotations[kind][:count] = np.hstack([np.cos(angles), np.sin(angles)]) * factor
        if not (step := Interventions.of(batch)):
            layers.run(range(len(layers.layers) - 1))
            return self._unembed(layers.run_last(batch.wanted))
        layers.run_with(range(len(layers.layers)), step)
        step.finish(self._unembed)
        return self._unembed(buffers.residual[batch.wanted])

    def _unembed(self, rows: Row) -> Row:
        normalized = np.empty_like(rows)
        self._final_norm.update(residual=rows, outputs=normalized)
        self._pool.run(self._normalizing, len(rows))
        return self._head.apply(normalized)

    def _use(self, layers: list[PackedLayer], cache_size: CacheSize) -> None:
        self.layers, self._pages = FusedLayers(self._pool, layers), KVPages(self._pool, cache_size)
        self.layers.begin(self._pages, 1)


def _with_short_window(layer: PackedLayer) -> PackedLayer:
    layer = copy(layer)
    layer.settings = replace(layer.settings, window=layer.settings.window and CHECKED_WINDOW)
    return layer
