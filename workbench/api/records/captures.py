"""Put a request's Captured events together."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from workbench.types.events import Captured, Event

Values = NDArray[np.float32]


def captured_in(events: Iterable[Event]) -> dict[str, Values]:
    """Return each point's values, with a row for each token. A pattern has such rows for each head."""
    pieces: dict[str, list[Captured]] = {}
    for event in events:
        if isinstance(event, Captured):
            pieces.setdefault(event.point, []).append(event)
    return {point: _joined(own) for point, own in pieces.items()}


def _joined(pieces: list[Captured]) -> Values:
    first, end = pieces[0].start, max(piece.start + piece.shape[-2] for piece in pieces)
    whole = np.zeros(
        (*pieces[0].shape[:-2], end - first, max(piece.shape[-1] for piece in pieces)), np.float32
    )
    for piece in pieces:
        rows = slice(piece.start - first, piece.start - first + piece.shape[-2])
        whole[..., rows, : piece.shape[-1]] = np.frombuffer(piece.values, np.float32).reshape(piece.shape)
    return whole
