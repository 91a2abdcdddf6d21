"""This processor tokenizes a pooling request, or refuses it. Every text is checked before any is computed."""

from array import array
from collections.abc import Iterator

from workbench.engines.base import TOKENIZING, max_prompt_chars
from workbench.engines.batching.input_processor import InputProcessor, OnReady
from workbench.engines.batching.pooling.request_state import PoolingState
from workbench.engines.batching.pooling.runner import (
    PoolingInput,
    PoolingRunner,
    PoolingSequence,
    TokenLimits,
)
from workbench.engines.batching.request_state import Submission
from workbench.engines.telemetry.history import pool_trace
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import ContextLengthError, InputError, suggest
from workbench.types.events import Accepted, Finished, Pooled, Usage
from workbench.types.plan import Plan
from workbench.types.records import Progress, Trace
from workbench.types.requests import PoolRequest

# A tokenizer takes a hundred times a text's size, so it gets a slice at a time.
_SLICE_TEXTS, _SLICE_CHARS = 512, 200_000
_CUT_IT = (
    "Split it with model.split(), or set truncate to have its end cut off: in the request, "
    "or at the model's launch."
)


class PoolingInputProcessor(InputProcessor):
    """A PoolingInputProcessor adds the model's prompt to each text, and checks that each fits the context."""

    def __init__(self, runner: PoolingRunner, plan: Plan, telemetry: Telemetry, on_ready: OnReady) -> None:
        assert plan.pooling
        self._runner, self._pooling = runner, plan.pooling
        super().__init__(["plain", "large"], runner.info, plan, telemetry, on_ready)

    def _process(self, submission: Submission) -> PoolingState | None:
        request, stream, width = submission.request, submission.stream, self._info.dimensions
        assert request.task != "generate"
        if width and (request.dimensions or 0) > width:
            raise InputError(f"dimensions must be at most the model's {width}.", option="dimensions")
        prompt, texts = self._prompt(request), list[PoolingInput]()
        truncate = self._plan.options.truncate if request.truncate is None else request.truncate
        asked = (request.max_tokens_per_query, request.max_tokens_per_doc)
        # What a higher limit would leave of a text does not fit the model either.
        limits = TokenLimits(*(limit if limit and limit <= self._plan.context else None for limit in asked))
        self._check_sizes(request, limits, truncate=truncate)
        for some in _slices(request):
            if stream.cancelled or stream.ended:
                return None
            if texts:  # this restarts the hang timer
                self._telemetry.advance(Progress(TOKENIZING, len(texts), len(request.texts)))
            texts += self._runner.tokenize(some, request.query, prompt, truncate=truncate, limits=limits)
        if not request.generate:
            counts = array("f", (len(text.token_ids) for text in texts))
            for event in (
                Accepted(None),
                Pooled(list(range(len(texts))), counts.tobytes()),
                Finished("stop", Usage()),
            ):
                stream.put(event)
            return None
        self._check_lengths(request, [len(text.token_ids) for text in texts])
        texts = [text._replace(dimensions=request.dimensions, as_logit=request.as_logits) for text in texts]
        trace = pool_trace(request) if self._plan.options.record else Trace()
        return PoolingState(submission, PoolingSequence(request.id, request.priority, texts), trace)

    def _prompt(self, request: PoolRequest) -> str:
        prompts, name = self._pooling.prompts, request.prompt_name
        if request.instruction:
            if name is not None:
                raise InputError("instruction and prompt_name cannot be combined.", option="instruction")
            if not self._runner.takes_instruction:
                raise InputError(
                    "This model has no place for an instruction.", "Leave it out.", option="instruction"
                )
            return request.instruction
        if name is not None and name not in prompts:
            remedy = suggest(name, prompts) or "It has none: put any prefix into the texts yourself."
            raise InputError(f"The model has no prompt called {name!r}.", remedy, option="prompt_name")
        return self._pooling.default_prompt if name is None else prompts[name]

    def _check_sizes(self, request: PoolRequest, limits: TokenLimits, *, truncate: bool) -> None:
        """Refuse a text that is far too long, before it is tokenized."""
        limit = self._plan.context
        most = max_prompt_chars(limit)
        for what, text in (("query", request.query), ("instruction", request.instruction)):
            if len(text or "") > most:
                raise ContextLengthError(
                    f"The {what} has far too many characters for {limit:,} tokens.", "Shorten it."
                )
        for index, text in enumerate(() if truncate or limits.text else request.texts):
            if len(text) > most:
                cause = f"Text {index} has {len(text):,} characters, far too many for {limit:,} tokens."
                raise ContextLengthError(cause, _CUT_IT)

    def _check_lengths(self, request: PoolRequest, lengths: list[int]) -> None:
        limit = self._plan.context
        what = "Text" if request.query is None else "With the query, document"
        if 0 in lengths:
            raise InputError(f"{what} {lengths.index(0)} is empty, and gives this model no token to read.")
        if long := [index for index, length in enumerate(lengths) if length > limit]:
            others = f", nor do {len(long) - 1:,} more" if long[1:] else ""
            raise ContextLengthError(
                f"{what} {long[0]} has {lengths[long[0]]:,} tokens and does not fit the model's {limit:,}"
                f"{others}.",
                _CUT_IT,
            )


def _slices(request: PoolRequest) -> Iterator[list[str]]:
    some, num_chars = list[str](), 0
    for text in request.texts:
        some.append(text)
        num_chars += len(text) + len(request.query or "") + len(request.instruction or "")
        if len(some) == _SLICE_TEXTS or num_chars >= _SLICE_CHARS:
            yield some
            some, num_chars = [], 0
    if some:
        yield some
