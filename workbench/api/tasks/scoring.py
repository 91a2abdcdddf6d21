"""Score given texts, and tokenize through a model's engine."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import to_messages, to_text, to_texts
from workbench.api.stream import raise_if_failed
from workbench.engines.stream import EventStream
from workbench.types.errors import UnavailableError
from workbench.types.events import Echo, Event
from workbench.types.options import Sampling
from workbench.types.requests import ChatRequest, CompletionRequest, Request

if TYPE_CHECKING:
    import pandas as pd

_WINDOW = 64  # requests that are open at once


def only_tokenizing(request: Request) -> Request:
    """Return a copy of a request that only echoes its prompt's tokens, and generates nothing."""
    return replace(request, echo=True, generate=False, constraint=None, sampling=Sampling())


def echo_in(events: list[Event]) -> Echo:
    """Return the Echo among a finished request's events, or raise its error."""
    raise_if_failed(events[-1])
    if echo := next((event for event in events if isinstance(event, Echo)), None):
        return echo
    raise UnavailableError("The request was cancelled.")


def score(deployment: Deployment, given: object, prompt: object) -> "pd.DataFrame":
    import pandas as pd

    texts = to_texts(given, "texts")
    prefix = (
        CompletionRequest(prompt=to_text(prompt or "", "prompt"))
        if prompt is None or isinstance(prompt, str)
        else ChatRequest(messages=to_messages(prompt))
    )
    requests = [request for request, _ in scoring_requests(deployment, texts, prefix)]
    rows = []
    for text, request, echo in zip(texts, requests, _run(deployment, list(requests)), strict=True):
        scored = [(token.text, token.logprob or 0.0) for token in echo.tokens[request.score_from :]]
        logprobs = [logprob for _, logprob in scored]
        rows.append((text, sum(logprobs) if scored else math.nan, len(scored), perplexity(logprobs), scored))
    index = given.index if isinstance(given, pd.Series) else None
    return pd.DataFrame(rows, columns=["text", "logprob", "num_tokens", "perplexity", "tokens"], index=index)


def scoring_requests(
    deployment: Deployment, texts: list[str], prefix: Request, num_alternatives: int = 0
) -> list[tuple[CompletionRequest, int]]:
    """Build a request that scores each text after `prefix`, with the position where the text starts.

    A token that spans the boundary counts as part of the text.
    """
    if not prefix.is_chat and isinstance(start := prefix.prompt, str):
        head, *token_lists = tokenize(
            deployment, [CompletionRequest(prompt=start + text) for text in ("", *texts)]
        )
    else:
        tails = [
            CompletionRequest(prompt=as_reply(deployment, prefix, text), add_special_tokens=False)
            for text in texts
        ]
        head, *token_lists = tokenize(deployment, [prefix, *tails])
        token_lists = [head + tail for tail in token_lists]
    sampling = Sampling(logprobs=num_alternatives)
    starts = [common_length(head, token_ids) for token_ids in token_lists]
    return [
        (
            CompletionRequest(
                prompt=token_ids,
                media_chat=prefix.media_chat,
                echo=True,
                generate=False,
                sampling=sampling,
                score_from=max(1, at),
            ),
            at,
        )
        for token_ids, at in zip(token_lists, starts, strict=True)
    ]


def as_reply(deployment: Deployment, request: Request, text: str) -> str:
    """Return `text` as the model would write it in reply to `request`, with any leading space."""
    info = deployment.info
    prefix = info.reply_prefix if info and text and request.is_chat else ""
    return prefix + text.removeprefix(prefix)


def perplexity(logprobs: list[float]) -> float:
    return math.exp(min(700, -sum(logprobs) / len(logprobs))) if logprobs else math.nan


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the length of the common prefix of two sequences."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def tokenize(deployment: Deployment, requests: list[Request]) -> list[list[int]]:
    return [echo.token_ids or [] for echo in _run(deployment, list(map(only_tokenizing, requests)))]


def _run(deployment: Deployment, requests: list[Request]) -> list[Echo]:
    deployment.check_can_wait()
    streams: list[EventStream] = []
    echoes = []
    try:
        for index in range(len(requests)):
            streams += map(deployment.submit, requests[len(streams) : index + _WINDOW])
            echoes.append(echo_in(streams[index].wait()))
    finally:
        for stream in streams:
            stream.cancel()
    return echoes
