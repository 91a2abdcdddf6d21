"""Run a live model with the transformers runner. Its weights are neither copied nor tuned."""

import time
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.slot_cache import SlotCache, Slots
from workbench.engines.runners import parity
from workbench.engines.runners.cores import Threads
from workbench.engines.runners.info import describe
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers.forward import Forward, NativeForward
from workbench.engines.runners.transformers.layers.long_rope import LongRope
from workbench.engines.runners.transformers.live import changes
from workbench.engines.runners.transformers.live.module_view import module_view_of
from workbench.engines.runners.transformers.loading.caches import choose_cache, paged_forward
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.engines.runners.transformers.runner import TransformersRunner
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.generation_config import read_generation
from workbench.types.errors import EngineError
from workbench.types.live_model import LiveModel
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Progress

_CHECKING_SHARE = 0.05  # of the time, for thorough checks that no new request has asked for


class SharedWeightsForward:
    """This Forward runs a module view of the live model, and builds a new view when the model has changed."""

    def __init__(self, live_model: LiveModel, plan: Plan, first: Forward) -> None:
        self._live_model, self._plan = live_model, plan
        self._takes_chunks = first.takes_chunks if isinstance(first, NativeForward) else None
        self._forward: Forward | None = None
        self._shape = _shape(live_model.base)
        self._stamp: list[object] = []
        self._fingerprint, self._next_check = "", 0.0

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        self._forward = self._forward or self._build()
        try:
            return self._forward(chunks)
        except ValueError as error:  # as after a layer was wrapped in a function
            raise EngineError(
                "The model no longer runs as it did.", "Launch it again.", detail=str(error)
            ) from None

    def drop(self, slot: int) -> None:
        if isinstance(self._forward, NativeForward):
            self._forward.drop(slot)

    def free_kv_cache(self) -> bool:
        """Drop the module view and its KV cache. Return whether there was anything to free."""
        had_forward, self._forward, self._next_check = self._forward is not None, None, 0
        return had_forward

    def refresh_fingerprint(self) -> None:
        """Update the live model's fingerprint, from any thread.

        The next step then does its own full check.
        """
        self._live_model.fingerprint, self._next_check = changes.fingerprint(self._live_model.base), 0

    def has_changed(self, *, thoroughly: bool) -> bool:
        before, started = (self._stamp, self._fingerprint), time.monotonic()
        try:
            self._stamp = changes.stamp(self._live_model.base)
            if thoroughly or self._stamp != before[0] or started >= self._next_check:
                self._live_model.fingerprint = self._fingerprint = changes.fingerprint(self._live_model.base)
                self._next_check = started + (time.monotonic() - started) / _CHECKING_SHARE
        except (RuntimeError, KeyError):  # the notebook is rebuilding it at this moment
            self._stamp, self._live_model.fingerprint = [], ""
            return True
        return (self._stamp, self._fingerprint) != before

    def _build(self) -> Forward:
        for what, now in _shape(self._live_model.base).items():
            if now != (then := self._shape[what]):
                raise EngineError(
                    f"The model's {what} was {then} at launch, and is {now}.", "Launch it again."
                )
        view = module_view_of(self._live_model.base)
        if self._takes_chunks is None:
            return paged_forward(view, self._plan, LongRope(view))[0]
        return NativeForward(view, LongRope(view), takes_chunks=self._takes_chunks)


class SharedWeightsRunner(TransformersRunner):
    """This Runner shares the notebook's weights, and detects when they change."""

    forward: SharedWeightsForward

    def have_weights_changed(self, *, thoroughly: bool) -> bool:
        return self.forward.has_changed(thoroughly=thoroughly)

    def free_kv_cache(self) -> None:
        if self.forward.free_kv_cache() and self.info.device != "cpu":
            torch.accelerator.empty_cache()


def load_shared_weights_runner(plan: Plan, telemetry: Telemetry) -> SharedWeightsRunner:
    live_model = plan.live_model
    assert live_model
    telemetry.advance(Progress("Checking the model"))
    view = module_view_of(live_model.base)
    generation = read_generation(view.generation_config.to_dict())
    tokenizer = LibraryTokenizer(
        deepcopy(live_model.tokenizer),  # encoding changes its padding and truncation, and threads then clash
        vocab_size=view.config.get_text_config().vocab_size,
        end_ids=generation.end_ids,
    )
    notes: list[str] = []
    with torch.inference_mode():
        reference = Reference(view, parity.token_ids(tokenizer), plan.quantization or plan.dtype)
        if not reference.is_finite:
            raise not_finite()
        long_rope = LongRope(view)
        first, cache, kv_bytes = choose_cache(view, plan, reference, long_rope, notes)
    forward = SharedWeightsForward(live_model, plan, first)
    if is_native := isinstance(first, NativeForward):
        cache = SlotCache(cache.pool.num_blocks, BLOCK_TOKENS, Slots(plan.max_batch, forward.drop))
    live_model.refresh_fingerprint = forward.refresh_fingerprint
    info = describe(
        plan,
        tokenizer,
        notes,
        generation=generation,
        weights_bytes=sum(parameter.nbytes for parameter in view.parameters()),
        kv_bytes=kv_bytes,
        cache="native" if is_native else "paged",
    )
    return SharedWeightsRunner(
        info, tokenizer, cache, forward, Threads(1, torch.set_num_threads), long_rope.threshold
    )


def _shape(model: Any) -> dict[str, object]:
    """Return the properties that the plan and the tokenizer depend on, which must not change."""
    vocabulary = model.config.get_text_config().vocab_size
    return {"device": model.device, "dtype": model.dtype, "vocabulary": vocabulary}
