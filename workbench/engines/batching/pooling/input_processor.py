"""From a PoolRequest to a job, or a refusal. Every text is checked before any is computed."""

from collections.abc import Callable

from workbench.engines.base import check_able
from workbench.engines.batching.lanes import LARGE_CHARS, Lanes, Submission
from workbench.engines.batching.pooling.request_state import PoolingState
from workbench.engines.batching.pooling.runner import PoolingInput, PoolingRunner
from workbench.engines.stream import EventStream
from workbench.engines.telemetry.history import pool_trace
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import ContextLengthError, InputError, suggest
from workbench.types.events import Accepted
from workbench.types.plan import Plan
from workbench.types.records import Progress, Trace
from workbench.types.requests import AnyRequest, PoolRequest

_SLICE = 512  # texts between two looks for a cancellation


class PoolingInputProcessor:
    def __init__(
        self, runner: PoolingRunner, plan: Plan, telemetry: Telemetry, hand_on: Callable[[PoolingState], None]
    ) -> None:
        assert plan.pooling
        self._runner, self._plan, self._pooling = runner, plan, plan.pooling
        self._telemetry, self._hand_on = telemetry, hand_on
        self._lanes = Lanes(["plain", "large"], self._admit, telemetry, plan.engine)

    def add(self, request: AnyRequest, stream: EventStream) -> None:
        is_large = isinstance(request, PoolRequest) and _size(request) > LARGE_CHARS
        self._lanes.put("large" if is_large else "plain", request, stream)

    def close(self) -> None:
        self._lanes.close()

    def _admit(self, submission: Submission) -> None:
        request, stream, width = submission.request, submission.stream, self._runner.info.dimensions
        check_able(request, self._runner.info)
        assert isinstance(request, PoolRequest)
        if width and (request.dimensions or 0) > width:
            raise InputError(f"dimensions must be at most the model's {width}.", option="dimensions")
        prompt, texts = self._prompt(request.prompt_name), list[PoolingInput]()
        for start in range(0, len(request.texts), _SLICE):
            if stream.cancelled or stream.ended:
                return
            if start:  # the watchdog hears this
                self._telemetry.advance(Progress("Tokenizing", start, len(request.texts)))
            some = request.texts[start : start + _SLICE]
            texts += self._runner.tokenize(some, request.query, prompt, truncate=request.truncate)
        self._check_lengths(request, [len(text.token_ids) for text in texts])
        texts = [text._replace(dimensions=request.dimensions) for text in texts]
        state = PoolingState(submission, texts, pool_trace(request) if self._plan.options.record else Trace())
        stream.put(Accepted(state.num_tokens))
        self._hand_on(state)

    def _prompt(self, name: str | None) -> str:
        prompts = self._pooling.prompts
        if name is not None and name not in prompts:
            remedy = suggest(name, prompts) or "It has none: put any prefix into the texts yourself."
            raise InputError(f"The model has no prompt called {name!r}.", remedy, option="prompt_name")
        return self._pooling.default_prompt if name is None else prompts[name]

    def _check_lengths(self, request: PoolRequest, lengths: list[int]) -> None:
        limit, what = self._plan.context, "Text" if request.query is None else "With the query, document"
        if 0 in lengths:
            raise InputError(f"{what} {lengths.index(0)} is empty, and gives this model no token to read.")
        if long := [index for index, length in enumerate(lengths) if length > limit]:
            others = f", nor do {len(long) - 1:,} more" if long[1:] else ""
            raise ContextLengthError(
                f"{what} {long[0]} has {lengths[long[0]]:,} tokens and does not fit the model's {limit:,}"
                f"{others}.",
                "Split it, or set truncate to have its end cut off.",
            )


def _size(request: PoolRequest) -> int:
    return sum(map(len, request.texts)) + len(request.texts) * (1 + len(request.query or ""))
