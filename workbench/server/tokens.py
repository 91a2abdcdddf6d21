"""These routes implement /tokenize and /detokenize, as vLLM has them."""

import asyncio
from typing import Any

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from msgspec.structs import replace
from pydantic import BaseModel

from workbench.api import running
from workbench.api.inputs.requests import prepare_completion
from workbench.api.tasks.answer_start import echo_in, only_tokenizing
from workbench.server.http.routing import json_response, new_router, read_chat
from workbench.server.http.tracker import tracker_of
from workbench.types.errors import InputError
from workbench.types.events import Echo
from workbench.types.requests import Request

router = new_router()


class TokenizeBody(BaseModel):
    """This is a request to tokenize either a raw `prompt`, or `messages` after the chat template."""

    model: str
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True


class DetokenizeBody(BaseModel):
    """This is a request to turn token ids back into text."""

    model: str
    tokens: list[int]


async def fetch_echo(http: HttpRequest, model: str, request: Request) -> Echo:
    """Have the engine tokenize a request's prompt, without generating."""
    [stream] = await tracker_of(http).submit(http, running.find_exactly(model), [only_tokenizing(request)])
    return echo_in(await stream.wait_async())


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, http: HttpRequest) -> Response:
    if (body.prompt is None) == (body.messages is None):
        raise InputError("Give either prompt or messages.", option="prompt")
    if not body.add_generation_prompt:
        raise InputError("This server always adds the generation prompt.", option="add_generation_prompt")
    if body.messages is None:
        request = prepare_completion(body.prompt, {}, origin="http").request
        request = replace(request, add_special_tokens=body.add_special_tokens)
    else:
        options = {"tools": body.tools, "chat_template_kwargs": body.chat_template_kwargs}
        request = await read_chat(http, body.messages, options)
    token_ids = (await fetch_echo(http, body.model, request)).token_ids or []
    info = running.find_exactly(body.model).info
    return json_response(
        {"tokens": token_ids, "count": len(token_ids), "max_model_len": info and info.context}
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, http: HttpRequest) -> Response:
    prepared = await asyncio.to_thread(prepare_completion, body.tokens, {}, origin="http")
    return json_response({"prompt": (await fetch_echo(http, body.model, prepared.request)).text})
