"""Measure how far a model's next-token distributions are from a reference's, along that one's replies."""

import json
from contextlib import closing
from typing import NamedTuple

import numpy as np

from workbench.api.deployment import Deployment
from workbench.api.records.captures import Values, captured_in
from workbench.api.reply import Reply
from workbench.api.request_group import RequestGroup
from workbench.api.stream import raise_unless_finished
from workbench.api.tasks.scoring import as_reply, run_each, steering_after, tokenize
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.store import RowStore
from workbench.evaluation.variants import Variant, memory_of
from workbench.render.progress import ProgressBar
from workbench.types.events import Event
from workbench.types.internals import LOGITS, Capture
from workbench.types.options import Sampling
from workbench.types.records import Progress
from workbench.types.requests import CompletionRequest, Request

_SLICE_TOKENS, _SLICES_AT_ONCE = 32, 8  # each token takes a row as wide as the vocabulary
_ROWS_AT_ONCE = 16
_PROBE = "The quick fox, 12.5% sure, said: “naïve 模型”\n\n    return x_1"


class Divergence(NamedTuple):
    """A Divergence is the sum of one reply's KL divergences, in nats."""

    total: float
    num_tokens: int


def obstacle(reference: Deployment, other: Deployment) -> str:
    """Say why two models' distributions cannot be compared, if they cannot."""
    if server := next((own for own in (reference, other) if not own.has_steps), None):
        return f"{other.name} has no kl: {server.name} runs in a server, which gives no whole distribution."
    probe: list[Request] = [CompletionRequest(prompt=_PROBE, add_special_tokens=False)]
    if tokenize(reference, probe) != tokenize(other, probe):
        return f"{other.name} has no kl, because its vocabulary is not that of {reference.name}."
    return ""


def divergences(reference: Variant, variant: Variant, rows: list[int]) -> list[Divergence]:
    """Return the divergence on each row. They are stored as the variant's answers are."""
    store = RowStore(RequestGroup(variant.deployment), variant.task, memory_of(variant.deployment).rows)
    store.version_1 = None
    store.depends_on.append(reference.deployment)
    original, live_model = reference.deployment, reference.deployment.live_model
    files = keys.model_key(original) if variant.task.options.checkpoint else (original.name, original.created)
    identity = (files, live_model and live_model.fingerprint)
    key_of = {
        row: keys.digest("kl", identity, reference.job._results.keys[row], reference.results[row].text)
        for row in rows
        if reference.results[row].text is not None and variant.results[row].text is not None
    }
    try:
        store.check_version()
        found, version = store.find(list(key_of.values()), lambda _: {})
        missing = list({key: row for row, key in key_of.items() if key not in found}.items())
        with closing(ProgressBar(variant.label)) as bar:
            for start in range(0, len(missing), _ROWS_AT_ONCE):
                bar.show(Progress("Comparing distributions", start, len(missing)))
                some = dict(missing[start : start + _ROWS_AT_ONCE])
                computed = _compute(reference, variant, list(some.values()))
                new = {
                    key: RowResult(json.dumps(own), "stop") for key, own in zip(some, computed, strict=True)
                }
                store.put(new, version)
                found |= new
    finally:
        store.close(is_finished=True)
    return [
        Divergence(*json.loads(found[key_of[row]].text or "")) if row in key_of else Divergence(0, 0)
        for row in rows
    ]


def _compute(reference: Variant, variant: Variant, rows: list[int]) -> list[Divergence]:
    replies = _reply_tokens(reference, rows)
    sides = [_Side(own, rows) for own in (reference, variant)]
    lengths = [min(len(reply), *(side.room(at) for side in sides)) for at, reply in enumerate(replies)]
    slices = [
        (at, replies[at][: min(length, first + _SLICE_TOKENS)], first)
        for at, length in enumerate(lengths)
        for first in range(0, length, _SLICE_TOKENS)
    ]
    totals = [0.0] * len(rows)
    for start in range(0, len(slices), _SLICES_AT_ONCE):
        some = slices[start : start + _SLICES_AT_ONCE]
        for (at, *_), expected, got in zip(some, *(side.logits(some) for side in sides), strict=True):
            totals[at] += _kl(expected, got)
    return list(map(Divergence, totals, lengths))


class _Side:
    """A _Side reads the reference's replies after one model's own prompts."""

    def __init__(self, variant: Variant, rows: list[int]) -> None:
        self._deployment, self._requests = variant.deployment, list(map(variant.job._request_of, rows))
        self._heads = tokenize(self._deployment, self._requests)

    def room(self, at: int) -> int:
        return max(0, ((self._deployment.info and self._deployment.info.context) or 0) - len(self._heads[at]))

    def logits(self, slices: list[tuple[int, list[int], int]]) -> list[Values]:
        """Return the logits that predict each slice: a row's reply from its `first` token on."""
        requests = [
            CompletionRequest(
                prompt=self._heads[at] + reply,
                origin="map",
                echo=True,
                generate=False,
                sampling=Sampling(logprobs=0),
                score_from=len(self._heads[at]) + first,
                capture=Capture((LOGITS,), len(self._heads[at]) + first - 1),
                media_chat=self._requests[at].media_chat,
                steering=steering_after(self._requests[at], len(self._heads[at])),
            )
            for at, reply, first in slices
        ]
        return run_each(self._deployment, requests, _logits_in)


def _logits_in(events: list[Event]) -> Values:
    raise_unless_finished(events[-1])
    return captured_in(events)[LOGITS][:-1]


def _reply_tokens(reference: Variant, rows: list[int]) -> list[list[int]]:
    deployment, results = reference.deployment, reference.results
    if reference.task.options.probabilities:  # its choices were scored as texts
        texts = (as_reply(deployment, reference.task.request, results[row].text or "") for row in rows)
        return tokenize(
            deployment, [CompletionRequest(prompt=text, add_special_tokens=False) for text in texts]
        )
    # A checkpoint keeps only the text, which may tokenize in another way than it was written.
    unknown = [row for row in rows if results[row].token_ids is None]
    again = iter(run_each(deployment, list(map(reference.job._request_of, unknown)), _token_ids_in))
    return [next(again) if (own := results[row].token_ids) is None else own for row in rows]


def _token_ids_in(events: list[Event]) -> list[int]:
    raise_unless_finished(events[-1])
    return Reply(events).token_ids or []


def _kl(expected: Values, got: Values) -> float:
    width = min(expected.shape[1], got.shape[1])  # one file may pad the vocabulary, or add tokens to it
    log_p, log_q = (_log_softmax(logits)[:, :width] for logits in (expected, got))
    return max(0.0, float((np.exp(log_p) * (log_p - log_q)).sum(dtype=float)))


def _log_softmax(logits: Values) -> Values:
    shifted = (logits - logits.max(1, keepdims=True)).clip(-1e4)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True, dtype=float)).astype(np.float32)  # type: ignore[no-any-return]
