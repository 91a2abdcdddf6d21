"""The transformers runner on a model object of the notebook. Its weights are neither copied nor tuned."""

import time
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.slot_cache import SlotCache, Slots
from workbench.engines.runners import rehearsal
from workbench.engines.runners.cores import Threads
from workbench.engines.runners.info import describe
from workbench.engines.runners.library_defaults import read_defaults, read_end_ids
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers import changes
from workbench.engines.runners.transformers.caches import choose_cache, paged_forward
from workbench.engines.runners.transformers.checks import Reference
from workbench.engines.runners.transformers.forward import Forward, NativeForward
from workbench.engines.runners.transformers.long_rope import LongRope
from workbench.engines.runners.transformers.runner import TransformersRunner
from workbench.engines.runners.transformers.shadow import shadow_of
from workbench.engines.telemetry import Telemetry
from workbench.types.errors import EngineError
from workbench.types.loan import Loan
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Progress

_LOOKING_SHARE = 0.05  # of the time, for thorough looks that no new request has asked for


class BorrowedForward:
    """Runs a shadow of the model, and makes a new one when that has changed."""

    def __init__(self, loan: Loan, plan: Plan, first: Forward) -> None:
        self._loan, self._plan = loan, plan
        self._takes_chunks = first.takes_chunks if isinstance(first, NativeForward) else None
        self._forward: Forward | None = None
        self._shape = _shape(loan.base)
        self._stamp: list[object] = []
        self._fingerprint, self._next_look = "", 0.0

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

    def let_go(self) -> bool:
        """Whether there was anything to free."""
        had_forward, self._forward, self._next_look = self._forward is not None, None, 0
        return had_forward

    def look(self) -> None:
        """For other threads. The next step then looks for itself."""
        self._loan.fingerprint, self._next_look = changes.fingerprint(self._loan.base), 0

    def has_changed(self, *, thoroughly: bool) -> bool:
        before, started = (self._stamp, self._fingerprint), time.monotonic()
        try:
            self._stamp = changes.stamp(self._loan.base)
            if thoroughly or self._stamp != before[0] or started >= self._next_look:
                self._loan.fingerprint = self._fingerprint = changes.fingerprint(self._loan.base)
                self._next_look = started + (time.monotonic() - started) / _LOOKING_SHARE
        except (RuntimeError, KeyError):  # the notebook is rebuilding it at this moment
            self._stamp, self._loan.fingerprint = [], ""
            return True
        return (self._stamp, self._fingerprint) != before

    def _build(self) -> Forward:
        for what, now in _shape(self._loan.base).items():
            if now != (then := self._shape[what]):
                raise EngineError(
                    f"The model's {what} was {then} at launch, and is {now}.", "Launch it again."
                )
        shadow = shadow_of(self._loan.base)
        if self._takes_chunks is None:
            return paged_forward(shadow, self._plan, LongRope(shadow))[0]
        return NativeForward(shadow, LongRope(shadow), takes_chunks=self._takes_chunks)


class BorrowedRunner(TransformersRunner):
    forward: BorrowedForward

    def has_changed(self, *, thoroughly: bool) -> bool:
        return self.forward.has_changed(thoroughly=thoroughly)

    def let_go(self) -> None:
        if self.forward.let_go() and self.info.device != "cpu":
            torch.accelerator.empty_cache()


def borrow(plan: Plan, telemetry: Telemetry) -> BorrowedRunner:
    loan = plan.loan
    assert loan
    telemetry.advance(Progress("Checking the model"))
    shadow = shadow_of(loan.base)
    tokenizer = LibraryTokenizer(
        deepcopy(loan.tokenizer),  # encoding changes its padding and truncation, and threads then clash
        vocab_size=shadow.config.get_text_config().vocab_size,
        end_ids=read_end_ids(shadow.generation_config),
    )
    defaults, notes = read_defaults(shadow.generation_config)
    with torch.inference_mode():
        reference = Reference(shadow, rehearsal.token_ids(tokenizer), plan.quantization or plan.dtype)
        if not reference.is_finite:
            raise not_finite()
        long_rope = LongRope(shadow)
        first, cache, kv_bytes = choose_cache(shadow, plan, reference, long_rope, notes)
    forward = BorrowedForward(loan, plan, first)
    if is_native := isinstance(first, NativeForward):
        cache = SlotCache(cache.pool.num_blocks, BLOCK_TOKENS, Slots(plan.max_batch, forward.drop))
    loan.look = forward.look
    info = describe(
        plan,
        tokenizer,
        notes,
        defaults=defaults,
        weights_bytes=sum(parameter.nbytes for parameter in shadow.parameters()),
        kv_bytes=kv_bytes,
        cache="native" if is_native else "paged",
    )
    return BorrowedRunner(
        info, tokenizer, cache, forward, long_rope.threshold, Threads(1, torch.set_num_threads)
    )


def _shape(model: Any) -> dict[str, object]:
    """What the plan and the tokenizer were made for."""
    vocabulary = model.config.get_text_config().vocab_size
    return {"device": model.device, "dtype": model.dtype, "vocabulary": vocabulary}
