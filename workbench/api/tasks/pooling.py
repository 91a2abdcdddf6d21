"""Build and run embedding and reranking requests."""

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.api import waiting
from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import to_text, to_texts
from workbench.api.request_group import RequestGroup
from workbench.api.stream import raise_unless_finished
from workbench.render.page import in_notebook
from workbench.render.progress import ProgressBar
from workbench.types.checking import check_options
from workbench.types.events import Event, Pooled
from workbench.types.interrupts import with_cleanup
from workbench.types.options import EmbedOptions, RerankOptions
from workbench.types.records import Progress
from workbench.types.requests import PoolRequest

if TYPE_CHECKING:
    import pandas as pd

Rows = np.ndarray[Any, np.dtype[np.float32]]
_QUIET_S = 2  # a shorter request shows no progress bar


def embed_request(
    texts: object, options: Mapping[str, object], *, origin: str, where: str = "texts"
) -> PoolRequest:
    asked = check_options(EmbedOptions, options)
    return PoolRequest(
        texts=to_texts(texts, where),
        origin=origin,
        truncate=asked.truncate,
        prompt_name=asked.prompt_name,
        dimensions=asked.dimensions,
    )


def rerank_request(query: object, documents: object, *, truncate: bool | None, origin: str) -> PoolRequest:
    return PoolRequest(
        texts=to_texts(documents, "documents"),
        query=to_text(query, "query"),
        truncate=truncate,
        origin=origin,
    )


def embed(deployment: Deployment, texts: object, options: Mapping[str, object]) -> Rows:
    rows = _run(deployment, embed_request(texts, options, origin="python"))
    return rows[0] if isinstance(texts, str) else rows


def rerank(
    deployment: Deployment, query: object, documents: object, options: Mapping[str, object]
) -> "pd.DataFrame":
    import pandas as pd

    asked = check_options(RerankOptions, options)
    request = rerank_request(query, documents, truncate=asked.truncate, origin="python")
    scores = _run(deployment, request)[:, 0].astype(float)
    index = documents.index if isinstance(documents, pd.Series) else None
    return pd.DataFrame({"document": request.texts, "score": scores}, index).iloc[
        best_first(scores, asked.top_n)
    ]


def best_first(scores: Any, top_n: int | None) -> list[int]:
    """Return the indexes of the `top_n` highest scores, highest first. Ties keep their order."""
    return list(map(int, np.argsort(-scores, kind="stable")[:top_n]))


def rows_in(events: list[Event], deployment: Deployment, request: PoolRequest) -> Rows:
    """Assemble a finished request's events into an array with a row for each text, or raise its error."""
    raise_unless_finished(events[-1])
    pieces = [event for event in events if isinstance(event, Pooled)]
    width = len(pieces[0].values) // (4 * len(pieces[0].indexes)) if pieces else request.dimensions
    rows = np.empty(
        (len(request.texts), width or (deployment.info and deployment.info.dimensions) or 1), np.float32
    )
    for piece in pieces:
        rows[piece.indexes] = np.frombuffer(piece.values, np.float32).reshape(len(piece.indexes), -1)
    return rows


def _run(deployment: Deployment, request: PoolRequest) -> Rows:
    """Submit a request and wait for its rows, with a progress bar in a notebook if it takes long."""
    group, started = RequestGroup(deployment), time.monotonic()
    has_cell = in_notebook() and threading.current_thread() is threading.main_thread()
    bar, stage = ProgressBar(deployment.name), "Embedding" if request.task == "embed" else "Ranking"

    def wait() -> list[Event]:
        stream, num_events, num_done = group.submit(request), 0, 0
        while has_cell and not stream.ended:
            num_events += len(new := stream.read(num_events, timeout=_QUIET_S))
            num_done += sum(len(event.indexes) for event in new if isinstance(event, Pooled))
            if time.monotonic() - started > _QUIET_S:
                bar.show(Progress(stage, num_done, len(request.texts), detail=deployment.wait_note))
        return waiting.wait(deployment, stream)

    def clean_up() -> None:
        group.close()
        bar.close()

    return rows_in(with_cleanup(wait, clean_up), deployment, request)
