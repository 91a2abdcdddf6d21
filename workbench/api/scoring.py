"""Log-probabilities of given text, and a model's tokenizer."""

import math
from typing import TYPE_CHECKING

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.prompts import to_messages, to_text
from workbench.api.stream import raise_if_failed
from workbench.engines.stream import EventStream
from workbench.types.errors import InputError, UnavailableError
from workbench.types.events import Echo, Event
from workbench.types.options import Sampling, plain
from workbench.types.requests import ChatRequest, CompletionRequest, Request

if TYPE_CHECKING:
    import pandas as pd

_WINDOW = 64  # requests that are open at once


def only_tokenising(request: Request) -> Request:
    return replace(request, echo=True, generate=False, constraint=None, sampling=Sampling())


def echo_in(events: list[Event]) -> Echo:
    raise_if_failed(events[-1])
    if echo := next((event for event in events if isinstance(event, Echo)), None):
        return echo
    raise UnavailableError("The request was cancelled.")


def score(deployment: Deployment, given: object, prompt: object) -> "pd.DataFrame":
    import pandas as pd

    items = [given] if isinstance(given, str) else plain(given)
    if not isinstance(items, list):
        raise InputError("texts must be a text or a list of texts.", option="texts")
    texts = [to_text(item, f"texts[{index}]") for index, item in enumerate(items)]
    if prompt is None or isinstance(prompt, str):
        start = to_text(prompt or "", "prompt")
        head, *wholes = _tokenise(
            deployment, [CompletionRequest(prompt=start + text) for text in ("", *texts)]
        )
    else:
        tails = [CompletionRequest(prompt=text, add_special_tokens=False) for text in texts]
        head, *wholes = _tokenise(deployment, [ChatRequest(messages=to_messages(prompt)), *tails])
        wholes = [head + tail for tail in wholes]
    requests = [
        CompletionRequest(
            prompt=whole,
            echo=True,
            generate=False,
            sampling=Sampling(logprobs=0),
            score_from=max(1, _shared(head, whole)),
        )
        for whole in wholes
    ]
    rows = []
    for text, request, echo in zip(texts, requests, _run(deployment, list(requests)), strict=True):
        scored = [(token.text, token.logprob or 0.0) for token in echo.tokens[request.score_from :]]
        total = sum(logprob for _, logprob in scored) if scored else math.nan
        rows.append(
            (
                text,
                total,
                len(scored),
                math.exp(min(700, -total / len(scored))) if scored else math.nan,
                scored,
            )
        )
    index = given.index if isinstance(given, pd.Series) else None
    return pd.DataFrame(rows, columns=["text", "logprob", "num_tokens", "perplexity", "tokens"], index=index)


def _shared(head: list[int], whole: list[int]) -> int:
    """A token that spans the border counts as the text's."""
    return next((at for at, (a, b) in enumerate(zip(head, whole, strict=False)) if a != b), len(head))


def _tokenise(deployment: Deployment, requests: list[Request]) -> list[list[int]]:
    return [echo.token_ids or [] for echo in _run(deployment, list(map(only_tokenising, requests)))]


def _run(deployment: Deployment, requests: list[Request]) -> list[Echo]:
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
