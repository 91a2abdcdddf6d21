"""These routes implement OpenAI's /v1/embeddings, and /v1/rerank as Cohere, Jina and vLLM have it."""

import asyncio
import base64
from typing import Any, ClassVar, Literal
from uuid import uuid4

import msgspec
from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict, Field

from workbench.api import running
from workbench.api.tasks import pooling
from workbench.server.http.errors import raise_unless_whole
from workbench.server.http.routing import new_router
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.formats import Json
from workbench.types.errors import InputError
from workbench.types.events import Finished
from workbench.types.requests import PoolRequest

MAX_TEXTS = 2048
# Other servers' fields that would change the result.
_UNSUPPORTED = (
    *("input_type", "task", "instruction", "normalize", "use_activation", "raw_scores", "embed_dtype"),
    *("rank_fields", "max_tokens_per_doc", "max_chunks_per_doc", "truncation_side", "add_special_tokens"),
)
router = new_router()


class _Body(BaseModel):
    """These fields are common to embedding and reranking requests."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")

    model: str
    truncate: bool | None = None
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's spelling

    @property
    def truncates(self) -> bool:
        return bool(self.truncate or self.truncate_prompt_tokens)


class EmbeddingsBody(_Body):
    """This is a request to embed a text or a list of texts."""

    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None


class RerankBody(_Body):
    """This is a request to rank documents by their relevance to a query."""

    query: str
    documents: list[Any]
    top_n: int | None = Field(None, ge=0)  # vLLM takes 0 for all
    return_documents: bool | None = None


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, http: HttpRequest) -> Response:
    if isinstance(body.input, list) and any(isinstance(item, int | list) for item in body.input):
        raise InputError(
            "input has token ids, which clients make with another model's tokenizer.",
            "Send texts. In LangChain, set check_embedding_ctx_length=False.",
            option="input",
        )
    options = {"truncate": body.truncates, "dimensions": body.dimensions, "prompt_name": body.prompt_name}
    request = await asyncio.to_thread(
        pooling.embed_request, body.input, options, origin="http", where="input"
    )
    rows, tail = await _run(http, body, request, "input")

    def write() -> Response:
        is_packed = body.encoding_format == "base64"
        vectors = [
            base64.b64encode(row.astype("<f4")).decode() if is_packed else row.tolist() for row in rows
        ]
        data = [
            {"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)
        ]
        return _respond({"object": "list", "data": data, **tail})

    return await asyncio.to_thread(write)


@router.post("/v1/rerank")
async def rerank(body: RerankBody, http: HttpRequest) -> Response:
    texts = [item.get("text") if isinstance(item, dict) else item for item in body.documents]
    request = await asyncio.to_thread(
        pooling.rerank_request, body.query, texts, truncate=body.truncates, origin="http"
    )
    rows, tail = await _run(http, body, request, "documents")
    results = [
        {"index": at, "relevance_score": float(rows[at, 0])}
        | ({} if body.return_documents is False else {"document": {"text": texts[at]}})
        for at in pooling.best_first(rows[:, 0], body.top_n or None)
    ]
    return _respond({"id": f"rerank-{uuid4().hex}", "results": results, **tail})


async def _run(http: HttpRequest, body: _Body, request: PoolRequest, field: str) -> tuple[pooling.Rows, Json]:
    """Run a pooling request. Return its rows, and the response's `model` and `usage` fields."""
    if name := next((name for name in _UNSUPPORTED if (body.model_extra or {}).get(name) is not None), None):
        raise InputError(f"This route does not support {name}.", "Leave it out.", option=name)
    if not 0 < len(request.texts) <= MAX_TEXTS:
        raise InputError(f"{field} must have from 1 to {MAX_TEXTS} texts.", option=field)
    deployment = running.find_exactly(body.model)
    [stream] = await tracker_of(http).submit(http, deployment, [request])
    events = await stream.wait_async()
    raise_unless_whole(last := events[-1], stream)
    count = last.usage.prompt_tokens if isinstance(last, Finished) else None
    usage = None if count is None else {"prompt_tokens": count, "total_tokens": count}
    return pooling.rows_in(events, deployment, request), {"model": deployment.name, "usage": usage}


def _respond(body: Json) -> Response:
    """Encode with msgspec: the standard library would hold the GIL for a second on a million floats."""
    return Response(msgspec.json.encode(body), media_type="application/json")
