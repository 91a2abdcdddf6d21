"""Run a step on mlx-lm's caches: one pass for each prefill chunk, then one for all last tokens together."""

import copy
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, make_prompt_cache

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.slot_cache import Slots

Cache = list[Any]  # an entry for each layer


class Forward:
    """Forward computes a step's logits, and holds each slot's cache.

    A slot's cache is either its own or a row of the batch's. Rows stay there from step to step, because
    joining or leaving the batch copies it.
    """

    def __init__(self, model: Any, *, batched: bool) -> None:
        self._model, self._batched = model, batched
        self._own: dict[int, Cache] = {}
        self._rows: list[int | None] = []  # the slot in each row of the batch; None once it has left
        self._batch: Cache = []

    def slots(self, count: int) -> Slots:
        # Rotating windows and recurrent states forget their past.
        if all(type(layer) is KVCache for layer in make_prompt_cache(self._model)):
            return Slots(count, self._drop, self._trim, self._copy)
        return Slots(count, self._drop)

    def __call__(self, chunks: list[Chunk]) -> list[mx.array]:
        """Return a row of logits for each of the chunks' logit positions, in order."""
        last_tokens, earlier, prefilled = {}, {}, list[Any]()
        for chunk in chunks:
            slot, token_ids = chunk.block_table[0], chunk.token_ids
            if chunk.logit_positions:
                last_tokens[slot] = token_ids.pop()
            if token_ids:
                cache = self._take_out(slot)
                piece = self._model(mx.array([token_ids]), cache=cache)  # lazy: unused logits cost nothing
                if (num_scored := len(chunk.logit_positions) - 1) > 0:
                    earlier[slot] = list(piece[0, -num_scored:])
                prefilled += (layer.state for layer in cache)
                mx.async_eval(prefilled[-len(cache) :])  # the next pass is built while this one runs
        # An empty cache cannot be merged, and a lone sequence is faster without a batch's masks.
        together = [chunk.block_table[0] for chunk in chunks if chunk.logit_positions and chunk.end > 1]
        self._arrange(together if self._batched and len(together) > 1 else [])
        logits = {}
        if rows := [slot for slot in self._rows if slot is not None]:
            batch = self._model(mx.array([[last_tokens[slot]] for slot in rows]), cache=self._batch)
            logits = {slot: batch[row, 0] for row, slot in enumerate(rows)}
        for slot in last_tokens.keys() - logits.keys():
            logits[slot] = self._model(mx.array([[last_tokens[slot]]]), cache=self._take_out(slot))[0, 0]
        wanted = [
            row.astype(mx.float32) for slot in last_tokens for row in (*earlier.get(slot, ()), logits[slot])
        ]
        mx.eval(wanted, prefilled, [layer.state for layer in self._batch])
        return wanted

    def _arrange(self, slots: list[int]) -> None:
        """Make the batch hold just these slots."""
        for slot in self._rows:
            if slot is not None and slot not in slots:
                self._take_out(slot)
        staying = [row for row, slot in enumerate(self._rows) if slot is not None]
        if len(staying) < len(self._rows):
            for layer in self._batch:
                layer.filter(staying)
            self._rows = [self._rows[row] for row in staying]
        if joining := [slot for slot in slots if slot not in self._rows]:
            merged = [layers[0].merge(layers) for layers in zip(*map(self._own.pop, joining), strict=True)]
            for layer, more in zip(self._batch, merged, strict=False):
                layer.extend(more)
            self._batch, self._rows = self._batch or merged, [*self._rows, *joining]

    def _take_out(self, slot: int) -> Cache:
        """Return a slot's own cache, moving it out of the batch or creating it if need be."""
        if slot not in self._own:
            cache = self._peek(slot) if slot in self._rows else make_prompt_cache(self._model)
            self._drop(slot)
            self._own[slot] = cache
        return self._own[slot]

    def _peek(self, slot: int) -> Cache:
        """Return a slot's cache without moving it out of the batch."""
        if slot in self._own:
            return self._own[slot]
        cache = [layer.extract(self._rows.index(slot)) for layer in self._batch]
        mx.eval([layer.state for layer in cache])  # or it would keep the whole batch alive
        return cache

    def _drop(self, slot: int) -> None:
        self._own.pop(slot, None)
        self._rows = [None if other == slot else other for other in self._rows]
        if all(other is None for other in self._rows):
            self._rows, self._batch = [], []

    def _trim(self, slot: int, num_tokens: int) -> None:
        self._own[slot] = _prefix(self._take_out(slot), num_tokens)

    def _copy(self, source: int, target: int, num_tokens: int) -> None:
        self._own[target] = _prefix(self._peek(source), num_tokens)


def _prefix(cache: Cache, num_tokens: int) -> Cache:
    layers = [copy.copy(layer) for layer in cache]
    for layer in layers:
        layer.state = layer.keys[..., :num_tokens, :], layer.values[..., :num_tokens, :], num_tokens
    return layers
