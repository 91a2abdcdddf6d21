"""A GenerationState turns one sequence's sampled tokens into text, reasoning and tool calls."""

import time
from functools import partial

from workbench.engines.batching.generation.reasoning_budget import ReasoningBudget
from workbench.engines.batching.prompt_scores import PromptScores, Score
from workbench.engines.batching.request_state import LateUpdate, RequestState, Submission
from workbench.engines.batching.runner import Chunk, Sampled
from workbench.engines.batching.sequence import Sequence
from workbench.engines.text.decoder import ReplyDecoder
from workbench.engines.text.grammar.matcher import GrammarMatcher
from workbench.engines.text.prompt_renderer import RenderedPrompt
from workbench.engines.text.reply_parser import Parts
from workbench.engines.text.tokenizer import Tokenizer, spell
from workbench.types.errors import Failure
from workbench.types.events import Delta, Echo, Event, Finished, FinishReason, Token, Usage
from workbench.types.records import Trace


class GenerationState(RequestState[Sequence, Chunk, list[Sampled]]):
    """This state decodes and parses the reply, advances its grammar, and decides when it ends."""

    def __init__(
        self,
        submission: Submission,
        sequence: Sequence,
        tokenizer: Tokenizer,
        rendered: RenderedPrompt,
        matcher: GrammarMatcher | None,
        budget: ReasoningBudget | None,
        *,
        is_recorded: bool,
    ) -> None:
        trace = Trace(prompt=_prompt_bytes(sequence, tokenizer) if is_recorded else [])
        super().__init__(submission, sequence, trace)
        request = submission.request
        self._is_recorded, self._generates = is_recorded, request.generate
        self._tokenizer, self._parser, self._matcher = tokenizer, rendered.parser, matcher
        self._end_ids = rendered.end_ids
        self._decoder = ReplyDecoder([], drop_leading_space=rendered.drops_space)
        self._stop_strings = sequence.sampling.stop_strings
        # These do not act within reasoning or a call.
        self._stops = ReplyDecoder([*self._stop_strings, *filter(None, [rendered.end_text])])
        self._stop_token: str | None = None  # a control token that is one of the stop strings
        self._num_reasoning_tokens, self._has_called = 0, False
        self._budget, self._may_stop = budget, not sequence.sampling.min_tokens
        self._restrict_next_token()
        self._echo: Echo | None = None
        self._ending: FinishReason | None = None  # of a reply whose last token is still to be captured
        if request.echo:
            token_ids = list(sequence.token_ids)
            is_scored = sequence.sampling.num_alternatives is not None
            unscored = [
                self._token(Sampled(token_id)) for token_id in token_ids[: sequence.score_from] if is_scored
            ]
            self._echo = Echo(token_ids, spell(tokenizer, token_ids), unscored)

    @property
    def usage(self) -> Usage:
        sequence = self.sequence
        counts = (sequence.num_prompt_tokens, sequence.num_output_tokens, sequence.num_cached_tokens)
        return Usage(*counts, self._num_reasoning_tokens)

    @property
    def num_preemptions(self) -> int:
        return self.sequence.num_preemptions

    def update(self, chunk: Chunk, result: list[Sampled]) -> tuple[list[int], FinishReason | None]:
        if not (capture := self.sequence.capture):
            return self._update(chunk, result)
        self._events += [*capture.recalled, *chunk.captured]
        capture.recalled = []
        capture.next_position = max(capture.next_position, chunk.end)
        if self._ending:
            return [], self._ending if chunk.samples else None
        # The reply's last token is captured too, which takes one more step.
        token_ids, self._ending = self._update(chunk, result)
        return token_ids, None if token_ids else self._ending

    def _update(self, chunk: Chunk, result: list[Sampled]) -> tuple[list[int], FinishReason | None]:
        sequence, num_scored = self.sequence, len(chunk.scored_ids)
        if self._echo and sequence.scoring:
            self._add_scores(self._echo, sequence.scoring, result[:num_scored])
        if self._echo and chunk.samples:
            self._events.append(self._echo)
            self._echo = sequence.scoring = None
        if not self._generates:
            return [], "length" if chunk.samples else None
        token_ids: list[int] = []
        for sampled in result[num_scored:]:
            token_ids.append(sampled.token_id)
            if reason := self._take_token(sampled, sequence.num_output_tokens + len(token_ids)):
                return token_ids, reason
            if sequence.allowed_tokens or token_ids != sequence.draft[: len(token_ids)]:
                break  # the later rows had no mask, or followed a rejected draft token
        return token_ids, None

    def defer_update(self, result: list[Sampled]) -> tuple[int, LateUpdate] | None:
        sequence, sampled, count = self.sequence, result[0], self.sequence.num_output_tokens + 1
        is_last = sampled.token_id in self._end_ids or count == sequence.sampling.max_tokens
        # An ending drops the images' positions, which a step in flight would still need.
        if is_last or self._matcher or self._budget or sequence.mm_inputs or sequence.capture:
            return None
        return sampled.token_id, partial(self._take_token, sampled, count)

    def end(self, ending: FinishReason | Failure) -> None:
        held = self._decoder.flush()
        parts = self._parser.finish(held, is_cut=ending != "stop") if self._parser else Parts(text=held)
        parts = Parts() if self._stops.stopped_by else self._until_stop(parts, is_last=True)
        if parts != Parts():
            self._add_delta(parts, [])
        self.sequence.mm_inputs = None  # an idle slot may hold the sequence for long
        super().end(ending)

    def _finish(self, reason: FinishReason) -> Finished:
        if reason == "stop" and self._has_called:
            reason = "tool_calls"
        stop = self._stops.stopped_by or self._stop_token
        return Finished(reason, self.usage, stop if stop in self._stop_strings else None)

    def _add_scores(self, echo: Echo, scoring: PromptScores, computed: list[Sampled]) -> None:
        """Add a step's scores to the echo, after those that came from the cache."""
        first = scoring.next_position
        scoring.record([Score(sampled.logprob or 0.0, sampled.alternatives) for sampled in computed])
        pairs = zip(self.sequence.token_ids[first:], scoring.scores[first - scoring.start :], strict=False)
        # After a reset of the cache, these replace the earlier ones.
        echo.tokens[first:] = (self._token(Sampled(token_id, *score)) for token_id, score in pairs)

    def _take_token(self, sampled: Sampled, count: int) -> FinishReason | None:
        """Add the reply's `count`th token. Return the finish reason if it ends the reply."""
        token, parser, sampling = self._token(sampled), self._parser, self.sequence.sampling
        self._may_stop = count > sampling.min_tokens
        is_stop_id = sampled.token_id in sampling.stop_ids
        if self._may_stop and token.is_control and token.text in self._stop_strings:
            self._stop_token = token.text
        is_last = token.is_end or self._stop_token
        is_marker = not is_last and token.is_control and parser is not None and parser.keeps(token.text)
        is_text = not is_stop_id and (is_marker or not token.is_control)
        text = self._decoder.push(token.utf8) if is_text else ""
        self.enter("decode", now := time.time())
        self._first_token = self._first_token or now
        parts = self._until_stop(parser.push(text) if parser else Parts(text=text))
        if self._may_stop and not (
            is_text or is_stop_id or self._stop_token or (parser and parser.is_thinking)
        ):
            parts.text += self._stops.push_control(token.text)
        self._add_delta(parts, [token])
        self._num_reasoning_tokens += bool(parser and parser.is_thinking)
        if is_stop_id or self._stops.stopped_by or self._stop_token or (parser and parser.has_all_calls):
            return "stop"
        if token.is_end and (self._matcher or not sampling.ignore_eos):
            return "stop"
        if self._matcher:
            self._matcher.advance(sampled.token_id)
            if self._matcher.is_finished:
                return "stop"
        self._restrict_next_token()
        return "length" if count == sampling.max_tokens else None

    def _restrict_next_token(self) -> None:
        forced = self._budget.next_mask(self._num_reasoning_tokens) if self._budget else None
        self.sequence.allowed_tokens = forced or (self._matcher.mask if self._matcher else None)

    def _until_stop(self, parts: Parts, *, is_last: bool = False) -> Parts:
        """Cut the parts at a stop string, and hold back text that may yet become one."""
        text = self._stops.push(parts.text.encode()) if self._may_stop else parts.text
        text += self._stops.flush() if is_last or parts.calls else ""
        calls = [] if self._stops.stopped_by else parts.calls
        self._has_called |= bool(calls)
        return Parts(parts.reasoning, text, calls)

    def _add_delta(self, parts: Parts, tokens: list[Token]) -> None:
        elapsed_s = time.time() - self._submitted
        self._events.append(Delta(parts.text, tokens, elapsed_s, parts.reasoning, tuple(parts.calls)))

    def _add_to_trace(self, trace: Trace, event: Event) -> None:
        if not self._is_recorded:
            return
        super()._add_to_trace(trace, event)
        if isinstance(event, Delta):
            trace.output += (token.utf8 for token in event.tokens)
            trace.times += [self._submitted + event.elapsed_s] * len(event.tokens)
            trace.reasoning += event.reasoning
            trace.text += event.text
            trace.calls += event.calls

    def _token(self, sampled: Sampled) -> Token:
        token_id = sampled.token_id
        alternatives = tuple(self._token(Sampled(*other)) for other in sampled.alternatives)
        is_end = token_id in self._end_ids
        utf8 = self._tokenizer.token_bytes(token_id)
        is_control = is_end or token_id in self._tokenizer.control_ids
        return Token(token_id, utf8, sampled.logprob, alternatives, is_control, is_end)


def _prompt_bytes(sequence: Sequence, tokenizer: Tokenizer) -> list[bytes]:
    """Return each prompt token's bytes. An image's tokens are all alike, so its tag stands once for them."""
    pieces = list(map(tokenizer.token_bytes, sequence.token_ids))
    if not sequence.mm_inputs:
        return pieces
    for placeholder in sequence.mm_inputs.placeholders:
        for position in placeholder.positions:
            pieces[position] = placeholder.media.tag.encode() if position == placeholder.positions[0] else b""
    return pieces
