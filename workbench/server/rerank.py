"""These routes rerank, as Cohere, Jina and vLLM have it, and score pairs of texts, as vLLM does."""

import asyncio
import json
import time
from itertools import accumulate, groupby, starmap
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import AliasChoices, Field

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import to_text
from workbench.api.tasks.pooling import best_first
from workbench.server.http.routing import json_response, new_router
from workbench.server.openai.formats import Json
from workbench.server.openai.pooling import PoolingBody, check_count, respond, run, usage_of
from workbench.server.traffic.call import call_of
from workbench.types.errors import ContextLengthError, InputError
from workbench.types.events import Usage
from workbench.types.requests import PoolRequest

_QUERIES_AT_ONCE = 64
_MAX_COUNT = 2**31
router = new_router()


class _ScoringBody(PoolingBody):
    """These fields say how a query and a document are read, and on which scale they are scored."""

    unsupported = PoolingBody.unsupported | {
        "relevant_spans": (),
        "return_embeddings": (False,),
        "rewrite_query": (False,),
    }

    model: str | None = None
    instruction: str | None = None
    # vLLM takes 0 for no limit.
    max_tokens_per_query: int | None = Field(None, ge=0, le=_MAX_COUNT)
    max_tokens_per_doc: int | None = Field(
        None, ge=0, le=_MAX_COUNT, validation_alias=AliasChoices("max_tokens_per_doc", "max_doc_length")
    )
    max_chunks_per_doc: int | None = Field(None, ge=1)
    score_scale: Literal["probability", "logit", "model"] | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    raw_scores: bool | None = None

    @property
    def scale(self) -> str:
        is_raw = self.use_activation is False or self.raw_scores
        return self.score_scale or ("logit" if is_raw else "probability")

    @property
    def allows_chunks(self) -> bool:
        """Return whether the caller expects a long document to be read whole, in chunks."""
        return (self.max_chunks_per_doc or 1) > 1 and super().truncates is None

    @property
    def truncates(self) -> bool | None:
        if self.allows_chunks:
            return False
        if super().truncates is None and (self.max_tokens_per_doc or self.max_chunks_per_doc):
            return True  # such a limit is the most that is read, and clients set it with no model in mind
        return super().truncates

    def request(self, query: str, texts: list[str]) -> PoolRequest:
        return PoolRequest(
            query=query,
            texts=texts,
            origin="http",
            truncate=self.truncates,
            prompt_name=self.prompt_name and to_text(self.prompt_name, "prompt_name"),
            instruction=self.instruction and to_text(self.instruction, "instruction"),
            max_tokens_per_doc=self.max_tokens_per_doc or None,
            max_tokens_per_query=self.max_tokens_per_query or None,
            as_logits=self.scale != "model",
        )

    def on_scale(self, scores: Any) -> list[float]:
        """Return the engine's scores as the response gives them. In float32, the best would all be 1."""
        wide = np.asarray(scores, np.float64)
        return list(map(float, np.exp(-np.logaddexp(0, -wide)) if self.scale == "probability" else wide))


class RerankBody(_ScoringBody):
    """This is a request to rank documents by their relevance to a query."""

    query: Any
    documents: Any
    top_n: int | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))  # 0 is for all
    rank_fields: list[str] | None = None
    return_documents: bool | None = None

    def requests(self) -> list[PoolRequest]:
        self.check_supported()
        [query] = _read([self.query], "query")
        return [
            self.request(query, _read(_listed(self.documents, "documents"), "documents", self.rank_fields))
        ]


class ScoreBody(_ScoringBody):
    """This is a request to score one query with each document, or each query with the document beside it."""

    queries: Any = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Any = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))

    def requests(self) -> list[PoolRequest]:
        """Return a request for each run of pairs that have the same query."""
        self.check_supported()
        queries = _read(_listed(self.queries, "queries"), "queries")
        texts = _read(_listed(self.documents, "documents"), "documents")
        if len(queries) not in (1, len(texts)):
            raise InputError(
                f"There are {len(queries)} queries and {len(texts)} documents.",
                "Send one query, or one for each document.",
                option="queries",
            )
        pairs = zip(queries * (len(texts) // len(queries)), texts, strict=True)
        return [
            self.request(query, [text for _, text in run]) for query, run in groupby(pairs, itemgetter(0))
        ]


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, http: HttpRequest) -> Response:
    [request] = await asyncio.to_thread(body.requests)
    documents, texts = _listed(body.documents, "documents"), request.texts
    deployment = call_of(http).deployment = _find_reranker(body.model)
    scores, usage = await _score(http, body, deployment, request)
    relevance = body.on_scale(scores)
    results = [
        {"index": at, "relevance_score": relevance[at]}
        | ({} if body.return_documents is False else {"document": _returned(documents[at], texts[at])})
        for at in best_first(scores, body.top_n or None)
    ]
    counted = {"tokens": {"input_tokens": usage.prompt_tokens}, "cached_tokens": usage.cached_tokens}
    head = {"id": call_of(http).id, "object": "list", "model": deployment.name}
    return json_response(head | {"results": results, "usage": usage_of([usage]), "meta": counted})


@router.post("/v1/score")
async def score(body: ScoreBody, http: HttpRequest) -> Response:
    requests = await asyncio.to_thread(body.requests)
    deployment = call_of(http).deployment = _find_reranker(body.model)

    async def score_run(request: PoolRequest, first_pair: int) -> tuple[Any, Usage]:
        try:
            return await _score(http, body, deployment, request)
        except ContextLengthError as error:
            where = f"Documents are counted from pair {first_pair}. " if first_pair else ""
            raise ContextLengthError(where + error.cause, error.remedy) from None

    runs = list(zip(requests, accumulate((len(each.texts) for each in requests), initial=0), strict=False))
    results: list[tuple[Any, Usage]] = []
    for start in range(0, len(runs), _QUERIES_AT_ONCE):
        results += await asyncio.gather(*starmap(score_run, runs[start : start + _QUERIES_AT_ONCE]))
    scores = body.on_scale(np.concatenate([own for own, _ in results]))
    usage = usage_of([own for _, own in results])
    return respond(
        {
            "id": call_of(http).id,
            "object": "list",
            "created": int(time.time()),
            "model": deployment.name,
            "data": [{"index": at, "object": "score", "score": value} for at, value in enumerate(scores)],
            "usage": usage and usage | {"completion_tokens": 0},
        }
    )


async def _score(
    http: HttpRequest, body: _ScoringBody, deployment: Deployment, request: PoolRequest
) -> tuple[Any, Usage]:
    try:
        rows, usage = await run(http, deployment, request)
    except ContextLengthError as error:
        if not body.allows_chunks:
            raise
        raise InputError(
            f"{error.cause} A document is not split, whatever max_chunks_per_doc says.",
            "Split it yourself, or set max_chunks_per_doc to 1 to have its end cut off.",
            option="max_chunks_per_doc",
        ) from None
    return rows[:, 0], usage


def _find_reranker(name: str | None) -> Deployment:
    """Look a model up. Cohere's first protocol and vLLM's let a client leave its name out."""
    if name is not None:
        return running.find_exactly(name)
    rerankers = [found for found in running.deployments() if found.info and found.info.task == "rerank"]
    if len(rerankers) != 1:
        names = ", ".join(found.name for found in rerankers)
        raise InputError(
            f"The request names no model, and {len(rerankers)} rerankers are running.",
            f"Set model to one of: {names}." if names else "Launch one.",
            option="model",
        )
    return rerankers[0]


def _listed(given: object, field: str) -> list[Any]:
    items = given if isinstance(given, list) else [given]
    check_count(len(items), field)
    return items


def _read(items: list[Any], field: str, rank_fields: list[str] | None = None) -> list[str]:
    """Return the text of each item, which is a text or an object."""
    texts = []
    for index, item in enumerate(items):
        where = field if field == "query" else f"{field}[{index}]"
        texts.append(to_text(_text_in(item, where, rank_fields) if isinstance(item, dict) else item, where))
    return texts


def _text_in(item: Json, where: str, rank_fields: list[str] | None) -> object:
    """Return an object's text, or else those of its `rank_fields` that it has, each on a line."""
    if rank_fields:
        values = [item[name] for name in dict.fromkeys(rank_fields) if item.get(name) is not None]
        if not values:
            raise InputError(f"{where} has none of the rank_fields.", option="rank_fields")
        return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
    if "text" in item:
        return item["text"]
    parts = item.get("content")  # vLLM's form
    if isinstance(parts, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
        return "\n".join(part["text"] for part in parts)
    raise InputError(
        f"{where} is an object with no text, and only text is ranked.",
        "Give it a field called text, or name its fields in rank_fields.",
        option=where,
    )


def _returned(document: object, text: str) -> Json:
    """Return a document as the caller sent it. Clients require its `text`."""
    fields = document if isinstance(document, dict) else {}
    return fields if isinstance(fields.get("text"), str) else fields | {"text": text}
