"""The outward side of one sequence: its text, its events and its record."""

import time

from workbench.engines.batching.runner import Sampled
from workbench.engines.batching.sequence import Sequence
from workbench.engines.stream import EventStream
from workbench.engines.text.decoder import ReplyDecoder
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import Failure
from workbench.types.events import Delta, Event, Failed, Finished, FinishReason, Token, Usage
from workbench.types.records import Phase, RequestRecord
from workbench.types.requests import ChatRequest, Request


class Job:
    def __init__(
        self,
        request: Request,
        sequence: Sequence,
        tokenizer: Tokenizer,
        stream: EventStream,
        submitted: float,
    ) -> None:
        self.sequence = sequence
        self.stream = stream
        self.phase: Phase = "queued"
        self._origin = request.origin
        self._tokenizer = tokenizer
        self._decoder = ReplyDecoder(
            sequence.sampling.stop_strings,
            # A chat reply starts a text, while a completion continues one.
            drop_leading_space=tokenizer.adds_leading_space and isinstance(request, ChatRequest),
        )
        self._submitted = submitted
        self._admitted: float | None = None
        self._first_token: float | None = None
        self._finished: float | None = None
        self._finish_reason: str | None = None
        self._events: list[Event] = []

    def start_prefill(self) -> None:
        self.phase = "prefill"
        self._admitted = self._admitted or time.time()

    def take(self, sampled: list[Sampled]) -> tuple[list[int], FinishReason | None]:
        """The leading tokens that belong to the reply, and why it ends with them, if it does."""
        sampling, now = self.sequence.sampling, time.time()
        tokens: list[Token] = []
        reason: FinishReason | None = None
        text = ""
        for item in sampled:
            alternatives = tuple(self._token(*alternative) for alternative in item.alternatives)
            token = self._token(item.token_id, item.logprob, alternatives)
            tokens.append(token)
            text += "" if token.is_control else self._decoder.push(token.utf8)
            if self._decoder.stopped or (token.id in self._tokenizer.end_ids and not sampling.ignore_eos):
                reason = "stop"
            elif self.sequence.num_output_tokens + len(tokens) == sampling.max_tokens:
                reason = "length"
            if reason:
                break
        if tokens:
            self.phase = "decode"
            self._first_token = self._first_token or now
            self._events.append(Delta(text, tokens, now - self._submitted))
        return [item.token_id for item in sampled[: len(tokens)]], reason

    def end(self, ending: FinishReason | Failure) -> None:
        self.phase, self._finished = "done", time.time()
        if held := self._decoder.flush():
            self._events.append(Delta(held, [], self._finished - self._submitted))
        if isinstance(ending, Failure):
            self._finish_reason = "error"
            self._events.append(Failed(ending))
        else:
            sequence = self.sequence
            usage = Usage(sequence.num_prompt_tokens, sequence.num_output_tokens, sequence.num_cached_tokens)
            self._finish_reason = ending
            self._events.append(Finished(ending, usage))

    def drain_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def record(self, engine_id: str) -> RequestRecord:
        return RequestRecord(
            engine_id=engine_id,
            request_id=self.sequence.id,
            number=self.sequence.number,
            origin=self._origin,
            phase=self.phase,
            submitted=self._submitted,
            admitted=self._admitted,
            first_token=self._first_token,
            finished=self._finished,
            prompt_tokens=self.sequence.num_prompt_tokens,
            cached_tokens=self.sequence.num_cached_tokens,
            completion_tokens=self.sequence.num_output_tokens,
            num_preemptions=self.sequence.num_preemptions,
            finish_reason=self._finish_reason,
        )

    def _token(self, token_id: int, logprob: float | None, alternatives: tuple[Token, ...] = ()) -> Token:
        is_control = token_id in self._tokenizer.control_ids
        return Token(token_id, self._tokenizer.token_bytes(token_id), logprob, alternatives, is_control)
