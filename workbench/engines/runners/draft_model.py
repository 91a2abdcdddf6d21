"""A smaller model proposes each step's draft tokens, and the model then verifies them in one pass.

The draft model samples with the sequence's own noise, so the two agree as often as they can. Its KV cache has
the same blocks as the model's, and is filled only when a draft needs it.
"""

import time
from copy import copy

import numpy as np
from msgspec.structs import replace

from workbench.engines.base import NO_TEMPLATE
from workbench.engines.batching.draft_length import DraftLength
from workbench.engines.batching.runner import Chunk, Outcome, Runner
from workbench.engines.batching.sequence import Sequence
from workbench.types.errors import Failure, LaunchError
from workbench.types.internals import Adapter
from workbench.types.plan import BLOCK_TOKENS, Plan


class DraftingRunner(Runner):
    """This Runner is the model's own, but for the draft tokens that it fills in before each step."""

    def __init__(self, model: Runner, draft: Runner, plan: Plan) -> None:
        assert plan.draft
        for runner, what in ((model, "This model"), (draft, "The draft model")):
            if runner.info.cache != "paged" or not runner.cache.can_reject_draft:
                raise LaunchError(f"{what}'s cache cannot drop a rejected draft token.", "Leave out --draft.")
        self._model, self._draft, self._max_step_tokens = model, draft, plan.max_step_tokens
        self.tokenizer, self.cache, self.mm_encoder = model.tokenizer, model.cache, model.mm_encoder
        self.recompute_beyond = model.recompute_beyond
        self.proposer = self._length = DraftLength(plan.draft.context)
        self.info = replace(
            model.info,
            draft=plan.draft.source,
            notes=(
                *model.info.notes,
                *(f"The draft model: {note}" for note in draft.info.notes if note != NO_TEMPLATE),
            ),
            weights_bytes=(model.info.weights_bytes or 0) + (draft.info.weights_bytes or 0),
            kv_bytes=(model.info.kv_bytes or 0) + (draft.info.kv_bytes or 0),
        )
        # For each slot, a hash of the tokens up to the one whose KV the draft model has there.
        self._held = np.zeros(plan.kv_tokens, np.uint64)
        self._weights = np.random.default_rng(0).integers(1, 2**63, plan.kv_tokens, np.uint64)

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        if drafting := [chunk for chunk in chunks if chunk.sequence.draft]:
            self._fill_drafts(drafting)
        started = time.perf_counter()
        results = self._model.run(chunks)
        if all(chunk.is_decode for chunk in chunks):
            num_rows = sum(chunk.num_tokens for chunk in chunks)
            self._length.record_step(len(chunks), num_rows, time.perf_counter() - started)
        return results

    def load_adapter(self, adapter: Adapter) -> object:
        return self._model.load_adapter(adapter)

    def close(self) -> None:
        self._draft.close()
        self._model.close()

    def _fill_drafts(self, chunks: list[Chunk]) -> None:
        copies = {chunk: self._copy_of(chunk.sequence) for chunk in chunks}
        starts = {chunk: self._catch_up(own, chunk.block_table) for chunk, own in copies.items()}
        for index in range(max(chunk.num_draft_tokens for chunk in chunks)):
            active = [chunk for chunk in chunks if index < chunk.num_draft_tokens]
            passes = []
            for chunk in active:
                end = copies[chunk].num_tokens
                passes.append(
                    Chunk(copies[chunk], starts[chunk], end, chunk.block_table, range(end - 1, end))
                )
                starts[chunk] = end
            started = time.perf_counter()
            results = self._draft.run(passes)
            self._length.record_draft_pass(len(passes), time.perf_counter() - started)
            for chunk, result in zip(active, results, strict=True):
                token_id = 0 if isinstance(result, Failure) else result[0].token_id
                copies[chunk].token_ids.append(token_id)
                chunk.sequence.draft[index] = min(token_id, self.tokenizer.vocab_size - 1)
        for chunk, own in copies.items():
            slots, hashes = self._hashes(own.token_ids[:-1], chunk.block_table)
            self._held[slots] = hashes

    def _catch_up(self, sequence: Sequence, table: tuple[int, ...]) -> int:
        """Compute what the draft model lacks before a sequence's last two tokens. Return where it ends."""
        slots, hashes = self._hashes(sequence.token_ids[:-1], table)
        start = int(np.append(self._held[slots] != hashes, True).argmax())
        while (end := min(start + self._max_step_tokens, sequence.num_tokens - 2)) > start:
            self._draft.run([Chunk(sequence, start, end, table, range(end, end))])
            start = end
        self._held[slots[:start]] = hashes[:start]  # for other sequences of this step that share them
        return start

    def _hashes(self, token_ids: list[int], table: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return each token's slot, and the hash that the slot has if it holds that token's KV."""
        slots = (np.array(table)[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[: len(token_ids)]
        return slots, ((np.array(token_ids, np.uint64) + 1) * self._weights[: len(token_ids)]).cumsum()

    def _copy_of(self, sequence: Sequence) -> Sequence:
        """Return the sequence as the draft model can read it. That may have fewer added tokens."""
        own, size = copy(sequence), self._draft.tokenizer.vocab_size
        own.token_ids = np.minimum(sequence.token_ids, size - 1).tolist()
        own.draft, own.rules, own.mm_inputs = [], None, None
        own.steering, own.adapter = (), None
        bias = {
            token_id: shift
            for token_id, shift in (sequence.sampling.logit_bias or {}).items()
            if token_id < size
        }
        own.sampling = replace(sequence.sampling, logprobs=None, logit_bias=bias, min_tokens=0)
        return own
