"""This route implements OpenAI's /v1/embeddings. The routes that rerank share its helpers."""

import asyncio
import base64
from typing import Any, ClassVar, Literal

import msgspec
from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict

from workbench.api.deployment import Deployment
from workbench.api.tasks import pooling
from workbench.server.http.errors import raise_unless_whole
from workbench.server.http.routing import new_router
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.formats import Json
from workbench.server.traffic.call import model_of
from workbench.types.errors import InputError
from workbench.types.events import Finished, Usage
from workbench.types.requests import PoolRequest

MAX_TEXTS = 2048
router = new_router()


class PoolingBody(BaseModel):
    """These fields are common to embedding and reranking requests."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")
    # Other servers' fields that would change the result, each with the values that would not.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("input_type", "task", "normalize", "embed_dtype"), ()),
        **dict.fromkeys(("truncation_side", "truncation_direction", "add_special_tokens"), ()),
        "chat_template_kwargs": ({},),
    }

    prompt_name: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's spelling
    truncation: bool | None = None  # Jina's and Voyage's

    @property
    def truncates(self) -> bool | None:
        """Return whether a text that is too long is cut, or None if the request does not say."""
        given = (self.truncate, self.truncate_prompt_tokens, self.truncation)
        return None if set(given) == {None} else any(given)

    def check_supported(self) -> None:
        for name, harmless in self.unsupported.items():
            if (self.model_extra or {}).get(name) not in (None, *harmless):
                raise InputError(f"This route does not support {name}.", "Leave it out.", option=name)


class EmbeddingsBody(PoolingBody):
    """This is a request to embed a text or a list of texts."""

    unsupported = PoolingBody.unsupported | dict.fromkeys(
        ("instruction", "use_activation", "max_tokens_per_doc", "max_chunks_per_doc"), ()
    )

    model: str
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None

    def requests(self) -> list[PoolRequest]:
        self.check_supported()
        if isinstance(self.input, list) and any(isinstance(item, int | list) for item in self.input):
            raise InputError(
                "input has token ids, which clients make with another model's tokenizer.",
                "Send texts. In LangChain, set check_embedding_ctx_length=False.",
                option="input",
            )
        options = {"truncate": self.truncates, "dimensions": self.dimensions, "prompt_name": self.prompt_name}
        request = pooling.embed_request(self.input, options, origin="http", where="input")
        check_count(len(request.texts), "input")
        return [request]


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, http: HttpRequest) -> Response:
    [request] = await asyncio.to_thread(body.requests)
    deployment = model_of(http, body.model)
    rows, usage = await run(http, deployment, request)

    def write() -> Response:
        is_packed = body.encoding_format == "base64"
        vectors = [
            base64.b64encode(row.astype("<f4")).decode() if is_packed else row.tolist() for row in rows
        ]
        data = [
            {"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)
        ]
        return respond({"object": "list", "data": data, "model": deployment.name, "usage": usage_of([usage])})

    return await asyncio.to_thread(write)


def check_count(num_texts: int, field: str) -> None:
    if not 0 < num_texts <= MAX_TEXTS:
        raise InputError(f"{field} must have from 1 to {MAX_TEXTS} texts.", option=field)


async def run(http: HttpRequest, deployment: Deployment, request: PoolRequest) -> tuple[pooling.Rows, Usage]:
    """Run a pooling request, and return its rows and its usage."""
    [stream] = await tracker_of(http).submit(http, deployment, [request])
    events = await stream.wait_async()
    raise_unless_whole(last := events[-1], stream)
    return pooling.rows_in(events, deployment, request), last.usage if isinstance(last, Finished) else Usage()


def usage_of(usages: list[Usage]) -> Json | None:
    """Return a response's `usage`, which is null if an attached server did not count."""
    counts = [usage.prompt_tokens for usage in usages]
    total = sum(filter(None, counts))
    return None if None in counts else {"prompt_tokens": total, "total_tokens": total}


def respond(body: Json) -> Response:
    """Encode with msgspec: the standard library would hold the GIL for a second on a million floats."""
    return Response(msgspec.json.encode(body), media_type="application/json")
