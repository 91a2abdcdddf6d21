"""Interventions says what one forward pass is to add, to adapt and to capture, row by row."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.engines.batching.runner import Chunk
from workbench.engines.runners.forward_batch import ForwardBatch, Window
from workbench.types.errors import InputError
from workbench.types.events import Captured
from workbench.types.internals import LENS, LENS_TOKENS, LOGITS, split_point

Rows = NDArray[np.float32]
_LENS_ROWS = 256  # whose logits are held at once


class Span(NamedTuple):
    """A Span is a run of a chunk's positions, and the row of the pass at which it starts."""

    chunk: Chunk
    positions: range
    first_row: int

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.positions))

    def since(self, position: int) -> "Span":
        skipped = max(0, position - self.positions.start)
        return Span(self.chunk, self.positions[skipped:], self.first_row + skipped)

    def keep(self, point: str, values: Rows) -> None:
        event = Captured(point, self.positions.start, values.shape, values.astype(np.float32).tobytes())
        self.chunk.captured += (event,)


class Interventions:
    """A pass calls `visit` at each of `points`, and then `finish`. A point is read after its additions."""

    def __init__(self, spans: Iterable[Span], num_rows: int) -> None:
        self.num_rows = num_rows
        self.adapters: dict[Any, list[int]] = defaultdict(list)  # the rows of each
        self.additions: dict[str, list[tuple[slice, Rows]]] = defaultdict(list)
        self.reads: dict[str, list[tuple[str, Span]]] = defaultdict(
            list
        )  # each with the point that was asked for
        self._for_lens: list[tuple[str, Span, Rows]] = []
        for span in spans:
            self._add(span)
        self.points = frozenset((*self.additions, *self.reads))
        self._unvisited = set(self.points)

    @classmethod
    def of(cls, batch: ForwardBatch) -> "Interventions | None":
        spans = [
            Span(chunk, range(chunk.start, chunk.end), batch.places(chunk).start)
            for chunk in batch.row
            if chunk.sequence.has_interventions
        ]
        found = cls(spans, batch.num_tokens) if spans else None
        return found if found and (found.points or found.adapters) else None

    def visit(self, point: str, rows: Rows) -> None:
        self.add_to(point, rows)
        self.read(point, rows.__getitem__)

    def add_to(self, point: str, rows: Rows) -> None:
        for own, vector in self.additions.get(point, ()):
            rows[own] += vector

    def read(self, point: str, values_of: Callable[[slice], Rows]) -> None:
        self._unvisited.discard(point)
        for asked, span in self.reads.get(point, ()):
            if asked == point:
                span.keep(point, values_of(span.rows))
            else:
                self._for_lens.append((asked, span, values_of(span.rows).copy()))

    def read_pattern(
        self,
        point: str,
        queries: Rows,
        keys: Rows,
        scale: float,
        window: Window | None,
        softcap: float | None = None,
        sinks: Rows | None = None,
    ) -> None:
        """Compute attention weights, which no fast path holds. The inputs are indexed by token and head."""
        self._unvisited.discard(point)
        for _, span in self.reads[point]:
            capture, positions = span.chunk.sequence.capture, np.array(span.positions)[:, None]
            assert capture
            layer = split_point(point)[1]
            earlier = capture.keys.get(layer, keys[:0])[: span.positions.start]
            capture.keys[layer] = seen = np.concatenate([earlier, keys[span.rows]])
            heads = (
                np.arange(queries.shape[1]) if capture.asked.head is None else np.array([capture.asked.head])
            )
            own_keys = seen[:, heads // (queries.shape[1] // keys.shape[1])]
            scores = queries[span.rows][:, heads].transpose(1, 0, 2) @ own_keys.transpose(1, 2, 0) * scale
            scores = np.tanh(scores / softcap) * softcap if softcap else scores
            at = np.arange(len(seen))
            scores[:, (at > positions) | (at < (window.start(positions) if window else 0))] = -np.inf
            weights = np.exp(scores - (highest := scores.max(-1, keepdims=True)))
            total = weights.sum(-1, keepdims=True)
            span.keep(
                point,
                weights / (total if sinks is None else total + np.exp(sinks[heads, None, None] - highest)),
            )

    def finish(self, unembed: Callable[[Rows], Rows]) -> None:
        """Compute the lens. `unembed` turns rows of the residual stream into logits."""
        if self._unvisited:
            raise InputError(f"This model's forward pass does not go through {min(self._unvisited)}.")
        if not self._for_lens:
            return
        rows = np.concatenate([own for *_, own in self._for_lens])
        following = np.array(
            [_next_token(span, at) for _, span, _ in self._for_lens for at in span.positions]
        )
        slices = (slice(at, at + _LENS_ROWS) for at in range(0, len(rows), _LENS_ROWS))
        table, at = np.concatenate([_likeliest(unembed(rows[own]), following[own]) for own in slices]), 0
        for point, span, own in self._for_lens:
            span.keep(point, table[at : (at := at + len(own))])

    def _add(self, span: Span) -> None:
        sequence = span.chunk.sequence
        if sequence.adapter:
            self.adapters[sequence.adapter] += range(span.rows.start, span.rows.stop)
        for vector in sequence.steering:
            if (steered := span.since(vector.start or 0)).positions:
                self.additions[vector.point].append((steered.rows, np.frombuffer(vector.values, np.float32)))
        if (capture := sequence.capture) and (unseen := span.since(capture.next_position)).positions:
            for point in capture.asked.points:
                if point != LOGITS:
                    self.reads[point.replace(LENS, "resid_post")].append((point, unseen))


def keep_logits(chunk: Chunk, position: int, logits: Rows) -> None:
    """Capture a row of logits, if its sequence asks for that."""
    capture = chunk.sequence.capture
    if capture and LOGITS in capture.asked.points and position >= capture.next_position:
        Span(chunk, range(position, position + 1), 0).keep(LOGITS, logits[None])


def _next_token(span: Span, position: int) -> int:
    return next(iter(span.chunk.sequence.token_ids[position + 1 : position + 2]), 0)


def _likeliest(logits: Rows, following: NDArray[np.int64]) -> Rows:
    """Return each row's likeliest tokens, their probabilities, and that of the token that follows it."""
    logits -= logits.max(-1, keepdims=True)
    shares, rows = np.exp(logits, out=logits), np.arange(len(logits))
    totals, of_next = shares.sum(-1), shares[rows, following]
    token_ids, best = [], []
    for _ in range(LENS_TOKENS):  # a few passes are quicker than a partition
        token_ids.append(found := shares.argmax(-1))
        best.append(shares[rows, found] / totals)
        shares[rows, found] = -1
    return np.stack([*token_ids, *best, of_next / totals], 1).astype(np.float32)
