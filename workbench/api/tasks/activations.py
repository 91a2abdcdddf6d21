"""Read the hidden states of many texts, and find a direction between two sets of them."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
import psutil
from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import to_texts
from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.api.inputs.steering import Steering, to_point
from workbench.api.records.captures import Values, captured_in
from workbench.api.stream import raise_unless_finished
from workbench.api.tasks.scoring import run_each, tokenize
from workbench.engines.internals import check_point, internals_of
from workbench.render.progress import ProgressBar
from workbench.types.errors import Failure, InputError, WorkbenchError
from workbench.types.events import Event
from workbench.types.internals import Capture
from workbench.types.records import Progress
from workbench.types.requests import Request
from workbench.types.units import format_bytes

_POOLINGS = ("last", "mean", "all")
_MANY_TEXTS = 100  # fewer get no progress bar


def activations(
    deployment: Deployment, texts: object, at: object, tokens: object, where: str = "texts"
) -> Values | list[Values]:
    point = to_point(at, "at")
    if tokens not in _POOLINGS:
        raise InputError(f"tokens must be last, mean or all, not {tokens!r}.", option="tokens")
    deployment.check_takes_requests()
    assert deployment.info
    check_point(point, internals := internals_of(deployment.info, "activations"), "at")
    capture = Capture((point,), start=-1 if tokens == "last" else 0)
    requests = [replace(own, generate=False, capture=capture) for own in _requests(texts, where)]
    num_rows = sum(map(len, tokenize(deployment, requests))) if tokens == "all" else 2 * len(requests)
    if (num_bytes := 4 * num_rows * internals.hidden_size) > (free := psutil.virtual_memory().available) // 2:
        raise InputError(
            f"These activations would take {format_bytes(num_bytes)}, and {format_bytes(free)} are free.",
            'Ask for fewer texts at a time, or for tokens="mean".',
        )
    numbers = count()

    def read(events: list[Event]) -> Values:
        index = next(numbers)
        try:
            raise_unless_finished(events[-1])
        except WorkbenchError as error:
            raise replace(Failure.of(error), cause=f"{where}[{index}]: {error.cause}").error() from None
        if len(requests) >= _MANY_TEXTS:
            bar.show(Progress("Reading activations", index + 1, len(requests)))
        rows = captured_in(events)[point]
        return rows if tokens == "all" else rows.mean(0)

    with closing(ProgressBar(deployment.name)) as bar:
        found = run_each(deployment, requests, read)
    return (
        found if tokens == "all" else np.array(found, np.float32).reshape(len(found), internals.hidden_size)
    )


def direction(
    deployment: Deployment, positive: object, negative: object, at: str, tokens: object
) -> Steering:
    if tokens not in _POOLINGS[:2]:
        raise InputError(f"tokens must be last or mean here, not {tokens!r}.", option="tokens")
    means = []
    for where, texts in (("positive", positive), ("negative", negative)):
        if not len(rows := activations(deployment, texts, at, tokens, where)):
            raise InputError(f"{where} has no example.", option=where)
        means.append(np.mean(rows, 0, float))
    return Steering(means[0] - means[1], at=at)


def _requests(given: Any, where: str) -> list[Request]:
    """Return a request for each text, as `complete` reads it, and for each conversation, as `ask` does."""
    is_several = (
        isinstance(given, Iterable) and not isinstance(given, str | Mapping) and not hasattr(given, "columns")
    )
    items = list(given) if is_several else [given]
    if any(isinstance(item, Mapping) for item in items):
        raise InputError(f"{where} is one conversation.", "Put each into a list of its own.", option=where)
    if not any(isinstance(item, list | tuple) for item in items):
        items = to_texts(given if hasattr(given, "index") else items, where)
    return [
        (prepare_chat if isinstance(item, list | tuple) else prepare_completion)(
            item, {}, origin="python"
        ).request
        for item in items
    ]
