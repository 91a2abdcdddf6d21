"""Score given texts, and tokenize through a model's engine."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from workbench.api import waiting
from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import to_messages, to_text, to_texts
from workbench.api.inputs.steering import to_steering_vectors
from workbench.api.request_group import RequestGroup
from workbench.api.tasks.answer_start import (
    AnswerStarts,
    common_length,
    echo_in,
    has_a_thought,
    only_tokenizing,
    without_thinking,
)
from workbench.engines.stream import EventStream
from workbench.types.events import Event
from workbench.types.internals import SteeringVector
from workbench.types.options import Sampling
from workbench.types.requests import AnyRequest, ChatRequest, CompletionRequest, Request

if TYPE_CHECKING:
    import pandas as pd

Result = TypeVar("Result")

_WINDOW = 64  # requests that are open at once


def score(deployment: Deployment, given: object, prompt: object, steer: object) -> "pd.DataFrame":
    import pandas as pd

    texts = to_texts(given, "texts")
    prefix: Request = (
        CompletionRequest(prompt=to_text(prompt or "", "prompt"))
        if prompt is None or isinstance(prompt, str)
        else ChatRequest(messages=to_messages(prompt))
    )
    prefix = replace(prefix, steering=to_steering_vectors(steer))
    requests = [request for request, _ in scoring_requests(deployment, texts, prefix)]
    rows = []
    for text, request, echo in zip(
        texts, requests, map(echo_in, run_all(deployment, list(requests))), strict=True
    ):
        scored = [(token.text, token.logprob or 0.0) for token in echo.tokens[request.score_from :]]
        logprobs = [logprob for _, logprob in scored]
        rows.append((text, sum(logprobs) if scored else math.nan, len(scored), perplexity(logprobs), scored))
    index = given.index if isinstance(given, pd.Series) else None
    return pd.DataFrame(rows, columns=["text", "logprob", "num_tokens", "perplexity", "tokens"], index=index)


def scoring_requests(
    deployment: Deployment, texts: list[str], prefix: Request, num_alternatives: int = 0
) -> list[tuple[CompletionRequest, int]]:
    """Build a request that scores each text after `prefix`, with the position where the text starts.

    A token that spans the boundary counts as part of the text. After a chat, a text is the answer that
    follows the reasoning, unless it has its own.
    """
    prefixes = [prefix] * len(texts)
    if not prefix.is_chat and isinstance(start := prefix.prompt, str):
        head, *token_lists = tokenize(
            deployment, [CompletionRequest(prompt=start + text) for text in ("", *texts)]
        )
        heads = [head] * len(texts)
    else:
        as_answer = without_thinking(prefix) if prefix.is_chat else prefix
        prefixes = [prefix if has_a_thought(text) else as_answer for text in texts]
        [plain_head], answer_head = tokenize(deployment, [prefix]), answer_start(deployment, as_answer)
        heads = [plain_head if own is prefix else answer_head for own in prefixes]
        tails: list[Request] = [
            CompletionRequest(prompt=as_reply(deployment, prefix, text), add_special_tokens=False)
            for text in texts
        ]
        token_lists = [head + tail for head, tail in zip(heads, tokenize(deployment, tails), strict=True)]
    sampling = Sampling(logprobs=num_alternatives)
    starts = list(map(common_length, heads, token_lists))
    return [
        (
            CompletionRequest(
                prompt=token_ids,
                media_chat=own.media_chat,
                echo=True,
                generate=False,
                sampling=sampling,
                score_from=max(1, at),
                steering=steering_after(prefix, at),
            ),
            at,
        )
        for token_ids, at, own in zip(token_lists, starts, prefixes, strict=True)
    ]


def steering_after(request: Request, num_prompt_tokens: int) -> tuple[SteeringVector, ...]:
    """Return a request's steering, for another whose prompt goes on into the reply."""
    return tuple(
        replace(own, start=num_prompt_tokens) if own.start is None else own for own in request.steering
    )


def answer_start(deployment: Deployment, request: Request) -> list[int]:
    tokenizing = AnswerStarts(deployment).tokens_for(request)
    try:
        requests = next(tokenizing)
        while True:
            requests = tokenizing.send(run_all(deployment, requests))
    except StopIteration as end:
        return list(end.value)


def as_reply(deployment: Deployment, request: Request, text: str) -> str:
    """Return `text` as the model would write it in reply to `request`, with any leading space."""
    info = deployment.info
    prefix = info.reply_prefix if info and text and request.is_chat else ""
    return prefix + text.removeprefix(prefix)


def perplexity(logprobs: list[float]) -> float:
    return math.exp(min(700, -sum(logprobs) / len(logprobs))) if logprobs else math.nan


def tokenize(deployment: Deployment, requests: list[Request]) -> list[list[int]]:
    return [
        echo_in(events).token_ids or []
        for events in run_all(deployment, list(map(only_tokenizing, requests)))
    ]


def run_all(deployment: Deployment, requests: Sequence[Request]) -> list[list[Event]]:
    return run_each(deployment, requests, _with_echo)


def run_each(
    deployment: Deployment,
    requests: Sequence[AnyRequest],
    read: Callable[[list[Event]], Result],
    window: int = _WINDOW,
) -> list[Result]:
    """Run requests, `window` at once, and keep only what `read` makes of each one's events.

    If `read` raises, the rest are not sent.
    """
    deployment.check_can_wait()
    group, streams, results = RequestGroup(deployment), deque[EventStream](), list[Result]()
    try:
        for index in range(len(requests)):
            streams += map(group.submit, requests[index + len(streams) : index + window])
            results.append(read(waiting.wait(deployment, streams.popleft())))
    except BaseException:
        group.close()
        raise
    return results


def _with_echo(events: list[Event]) -> list[Event]:
    echo_in(events)
    return events
