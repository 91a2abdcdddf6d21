"""Build the requests that answer one row, and validate their results.

A row's work is a generator: it yields lists of requests, is sent their events, and returns a RowResult.
"""

import json
import math
import reprlib
from collections.abc import Generator, Mapping
from typing import Any

import pydantic
from msgspec.structs import replace
from pydantic_core import to_jsonable_python

from workbench.api.deployment import Deployment
from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.api.reply import Reply
from workbench.api.tasks.answer_start import AnswerStarts, echo_in, without_thinking
from workbench.api.tasks.scoring import as_reply, steering_after
from workbench.api.tasks.table.keys import digest
from workbench.api.tasks.table.row_result import RowResult
from workbench.types.checking import changed, check_options, describe, refuse_unknown
from workbench.types.errors import InputError
from workbench.types.events import Event
from workbench.types.options import MapOptions, Sampling
from workbench.types.requests import CompletionRequest, Message, Request, new_request_id

RowRequests = Generator[list[Request], list[list[Event]], RowResult]

MAX_SCORED_CHOICES = 256
_MAX_SEED = 2**31  # llama-server and Ollama keep only 32 bits
_DEFAULTS = {"temperature": 0, "max_tokens": 512}
_OF_A_REQUEST = (
    *(name for name in describe(Sampling) if name != "logprobs"),
    *("schema", "choices", "regex", "prefill", "reasoning_effort", "chat_template_kwargs", "steer"),
)


class Task:
    """A Task holds a job's checked options, and turns each row's prompt into requests."""

    def __init__(self, deployment: Deployment, options: Mapping[str, object]) -> None:
        known = ("system", "images", "videos", *_OF_A_REQUEST, *describe(MapOptions))
        refuse_unknown(options, known, " for a table")
        given = {name: value for name, value in options.items() if value is not None}
        self.options = check_options(
            MapOptions, {k: v for k, v in given.items() if k in describe(MapOptions)}
        )
        if deployment.live_model:  # its template or its generation config may have changed
            deployment.live_model.refresh_info()
        asked: dict[str, object] = {k: v for k, v in given.items() if k in _OF_A_REQUEST}
        is_drawn = asked.keys() & {"top_p", "top_k", "min_p"} or (self.options.n or 1) > 1
        defaults = _DEFAULTS | ({"temperature": 1} if is_drawn else {})
        if isinstance(least := asked.get("min_tokens"), int):
            defaults["max_tokens"] = max(defaults["max_tokens"], least)
        if deployment.can_chat or given.keys() & {
            "system",
            "prefill",
            "reasoning_effort",
            "chat_template_kwargs",
        }:
            prepared = prepare_chat("", defaults | asked, system=given.get("system"), origin="map")
        else:
            prepared = prepare_completion("", defaults | asked, origin="map")
        info, self._parse = deployment.info, prepared.parse
        assert info
        self._prefill = prepared.prefill.text
        self.request = replace(
            prepared.request,
            sampling=prepared.request.sampling.with_defaults(info.defaults),
            priority=0 if "priority" in info.unsupported else -1,
        )
        self._asked = prepared.request.sampling
        constraint = self.request.constraint
        self.choices = constraint.values if constraint and constraint.kind == "choices" else ()
        if len(set(self.choices)) < len(self.choices):
            raise InputError("choices has one answer twice.", option="choices")
        if self.options.probabilities:
            self._check_scoring(asked)
        self._choice_texts = [as_reply(deployment, self.request, choice) for choice in self.choices]
        self._choice_ids: list[list[int]] = []
        self.keeps_token_ids = False
        self._answer_starts = AnswerStarts(deployment)

    @property
    def num_requests(self) -> int:
        """Return how many requests one row has open at once."""
        return len(self.choices) if self.options.probabilities else 1

    @property
    def max_tokens(self) -> int:
        return self.request.sampling.max_tokens or 0

    @property
    def is_sampled(self) -> bool:
        """Return whether each row is a draw of its own, also where two have the same prompt."""
        return bool(self.request.sampling.temperature)

    def requests_for(self, request: Request) -> RowRequests:
        return self._score_choices(request) if self.options.probabilities else self._ask(request)

    def request_of(
        self, messages: list[Message], cell_spans: tuple[tuple[int, int], ...], row_key: str, origin: str
    ) -> Request:
        sampling = self._asked
        if self.is_sampled and sampling.seed is not None:  # one seed would give all rows the same noise
            sampling = replace(sampling, seed=int(digest(sampling.seed, row_key), 16) % _MAX_SEED)
        request = replace(self.request, id=new_request_id(), sampling=sampling, origin=origin)
        if request.is_chat:
            request = replace(request, messages=[*request.messages[:-1], *messages])
        elif cell_spans:
            request = replace(request, prompt=messages[0].content, plain_spans=cell_spans)
        else:
            raise InputError("This model has no chat template, so it cannot read a conversation.")
        return request

    def validate(self, result: RowResult) -> RowResult:
        """Return the result with its value or its error. A class's validators also run on stored results."""
        constraint, text = self.request.constraint, result.text
        if text is None:
            return result
        if result.finish_reason == "length":
            error = result.error or f"Cut off at {self.request.sampling.max_tokens} tokens. Raise max_tokens."
            return result._replace(error=error, value=None if constraint else text)
        try:
            return result._replace(value=self._value(text))
        except Exception as error:  # a validator may raise anything
            problem = " ".join(str(error).split())[:300]
            return result._replace(error=f"{reprlib.repr(text)} does not pass ({problem}).")

    def is_worth_another_draw(self, result: RowResult) -> bool:
        """Return whether a stored answer fails its validation, and a new one might pass."""
        is_random = self.is_sampled and self.request.sampling.seed is None
        return is_random and result.finish_reason != "length" and self.validate(result).error is not None

    def _value(self, text: str) -> Any:
        whole = self._prefill + text
        if self.choices and whole not in self.choices:  # a stop text may have cut it
            raise ValueError("it is none of the choices")
        if not (self._parse and self.request.constraint and self.request.constraint.kind == "schema"):
            return whole if self.request.constraint else text
        written, value = json.loads(whole), _as_json(self._parse(text))
        return written | value if isinstance(written, dict) and isinstance(value, dict) else value

    def _ask(self, request: Request) -> RowRequests:
        [events] = yield [request]
        reply = Reply(events)
        count, limit = reply.usage.completion_tokens, self.max_tokens
        result = RowResult(
            reply.text,
            reply.finish_reason,
            num_tokens=min(count or limit, limit),
            prompt_tokens=reply.usage.prompt_tokens,
            token_ids=reply.token_ids if self.keeps_token_ids else None,
        )
        if reply.finish_reason == "length" and count and count < limit:
            return result._replace(error="Cut off at the end of the context. Launch with a larger one.")
        return result

    def _score_choices(self, request: Request) -> RowRequests:
        """Score each choice as the start of the reply, and pick the likeliest."""

        def raw(prompt: str | list[int], **fields: Any) -> Request:
            return CompletionRequest(
                prompt=prompt,
                origin=request.origin,
                priority=request.priority,
                echo=True,
                generate=False,
                **fields,
            )

        if not self._choice_ids:
            events = yield [raw(text, add_special_tokens=False) for text in self._choice_texts]
            self._choice_ids = [echo_in(each).token_ids or [] for each in events]
        request = without_thinking(request) if request.is_chat else request
        head, tails = (yield from self._answer_starts.tokens_for(request)), self._choice_ids
        if not head:
            raise InputError("The prompt is empty.")
        scored = yield [
            raw(
                head + tail,
                sampling=Sampling(logprobs=0),
                score_from=len(head),
                media_chat=request.media_chat,
                steering=steering_after(request, len(head)),
            )
            for tail in tails
        ]
        logprobs = [
            sum(token.logprob or 0 for token in echo_in(events).tokens[len(head) :]) for events in scored
        ]
        shares = _shares(logprobs, tails)
        return RowResult(self.choices[shares.index(max(shares))], "stop", shares, prompt_tokens=len(head))

    def _check_scoring(self, asked: Mapping[str, object]) -> None:
        if not 0 < len(self.choices) <= MAX_SCORED_CHOICES:
            raise InputError(
                f"probabilities needs choices, at most {MAX_SCORED_CHOICES}.", option="probabilities"
            )
        if (self.options.n or 1) > 1:
            raise InputError("With probabilities, every draw would be the same.", "Leave out n.", option="n")
        if self.request.is_chat:
            without_thinking(self.request)
            if self.request.prefill:
                raise InputError(
                    "With probabilities each choice is the whole answer.",
                    "Leave out prefill.",
                    option="prefill",
                )
        if unused := [n for n in changed(self._asked) if n in asked and asked[n] != 0]:
            raise InputError(
                f"With probabilities the likeliest choice wins, and {unused[0]} would have no effect.",
                "Leave it out.",
                option=unused[0],
            )


def _as_json(parsed: Any) -> Any:
    """Dump a parsed value as JSON, with a class's fields named as in its schema, not as it dumps them."""
    if isinstance(parsed, pydantic.BaseModel) and not isinstance(parsed, pydantic.RootModel):
        parsed = {
            field.validation_alias if isinstance(field.validation_alias, str) else name: getattr(parsed, name)
            for name, field in type(parsed).model_fields.items()
        } | (parsed.model_extra or {})
    return to_jsonable_python(parsed, by_alias=True)


def _shares(logprobs: list[float], token_ids: list[list[int]]) -> list[float]:
    """Normalize the choices' probabilities. A choice such as "good" gets no credit for "good enough"."""
    top = max(logprobs)
    weights = [math.exp(logprob - top) for logprob in logprobs]
    longest_first = sorted(range(len(weights)), key=lambda at: -len(token_ids[at]))
    for place, at in enumerate(longest_first):
        own = token_ids[at]
        longer = (other for other in longest_first[:place] if token_ids[other][: len(own)] == own)
        weights[at] = max(0, weights[at] - sum(weights[other] for other in longer))
    total = sum(weights)
    return [weight / total for weight in weights]
