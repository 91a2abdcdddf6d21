"""These routes implement OpenAI's chat completions and completions."""

import asyncio
from functools import partial

from fastapi import Request as HttpRequest
from fastapi.responses import Response

from workbench.api.deployment import Deployment
from workbench.api.stream import EventStream
from workbench.api.tasks.batch import draws
from workbench.server.chat import submit_chat
from workbench.server.http.routing import event_response, json_response, new_router
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.chat_format import ChatFormat
from workbench.server.openai.formats import CompletionFormat, ResponseFormat
from workbench.server.openai.prompt_details import check_prompt_details, prompt_details
from workbench.server.openai.response_builder import ResponseBuilder
from workbench.server.openai.schemas import Body, ChatBody, CompletionBody
from workbench.server.traffic.call import call_of, model_of
from workbench.types.requests import Request

router = new_router()


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, http: HttpRequest) -> Response:
    chat, toolbox = await asyncio.to_thread(body.chat)
    deployment = model_of(http, body.model)
    check_prompt_details(deployment, body)
    requests, streams = await submit_chat(http, deployment, chat, partial(draws, n=body.n or 1))
    response_format = ChatFormat(toolbox, has_old_functions=body.has_old_functions)
    return await _respond(http, deployment, body, response_format, requests, streams)


@router.post("/v1/completions")
async def completions(body: CompletionBody, http: HttpRequest) -> Response:
    requests, deployment = await asyncio.to_thread(body.requests), model_of(http, body.model)
    check_prompt_details(deployment, body)
    streams = await tracker_of(http).submit(http, deployment, requests)
    return await _respond(http, deployment, body, CompletionFormat(), requests, streams)


async def _respond(
    http: HttpRequest,
    deployment: Deployment,
    body: Body,
    response_format: ResponseFormat,
    requests: list[Request],
    streams: list[EventStream],
) -> Response:
    details = await asyncio.gather(
        *(prompt_details(http, deployment, body, request) for request in requests[:: body.n or 1])
    )
    builder = ResponseBuilder(response_format, call_of(http).id, deployment.name, requests, streams, details)
    if not body.stream:
        return json_response(await builder.whole())
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return event_response(http, builder.chunks(include_usage=include_usage), builder.so_far)
