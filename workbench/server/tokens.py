"""These routes implement /tokenize and /detokenize, as vLLM has them."""

import asyncio
from typing import Any

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from msgspec.structs import replace
from pydantic import BaseModel, Field

from workbench.api.deployment import Deployment
from workbench.api.inputs.requests import prepare_completion
from workbench.api.tasks.answer_start import echo_in, only_tokenizing
from workbench.server.chat import Chat, submit_chat
from workbench.server.http.routing import json_response, new_router
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.schemas import ChatBody
from workbench.server.traffic.call import model_of
from workbench.types.errors import InputError
from workbench.types.events import Echo
from workbench.types.requests import Request

router = new_router()


class TokenizeBody(ChatBody):
    """This is a request to tokenize either a raw `prompt`, or `messages` after the chat template."""

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Any] = Field(default_factory=list)


class DetokenizeBody(BaseModel):
    """This is a request to turn token ids back into text."""

    model: str
    tokens: list[int]


async def fetch_echo(http: HttpRequest, deployment: Deployment, request: Request) -> Echo:
    """Run a request that generates nothing, and return its prompt as the engine read it."""
    [stream] = await tracker_of(http).submit(http, deployment, [request])
    return echo_in(await stream.wait_async())


async def tokenize_chat(http: HttpRequest, deployment: Deployment, chat: Chat) -> list[int]:
    _, [stream] = await submit_chat(http, deployment, chat, lambda request: [only_tokenizing(request)])
    return echo_in(await stream.wait_async()).token_ids or []


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, http: HttpRequest) -> Response:
    if (body.prompt is None) != bool(body.messages):
        raise InputError("Give either prompt or messages.", option="prompt")
    deployment = model_of(http, body.model)
    if body.messages:
        token_ids = await tokenize_chat(http, deployment, (await asyncio.to_thread(body.chat))[0])
    else:
        request = prepare_completion(body.prompt, {}, origin="http").request
        request = replace(request, add_special_tokens=body.add_special_tokens)
        token_ids = (await fetch_echo(http, deployment, only_tokenizing(request))).token_ids or []
    context = deployment.info and deployment.info.context
    return json_response({"tokens": token_ids, "count": len(token_ids), "max_model_len": context})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, http: HttpRequest) -> Response:
    prepared = await asyncio.to_thread(prepare_completion, body.tokens, {}, origin="http")
    echo = await fetch_echo(http, model_of(http, body.model), only_tokenizing(prepared.request))
    return json_response({"prompt": echo.text})
