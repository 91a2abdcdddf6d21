"""These routes implement OpenAI's chat completions and completions."""

import asyncio
import random

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from msgspec.structs import replace

from workbench.api import running
from workbench.api.inputs.requests import prepare_completion
from workbench.server.http.routing import event_response, json_response, new_router, read_chat
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.formats import ChatFormat, CompletionFormat, ResponseFormat
from workbench.server.openai.response_builder import ResponseBuilder
from workbench.server.openai.schemas import MAX_CHOICES, Body, ChatBody, CompletionBody
from workbench.types.errors import InputError
from workbench.types.requests import Request, new_request_id

router = new_router()


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, http: HttpRequest) -> Response:
    return await _generate(http, body, ChatFormat(), [await read_chat(http, body.messages, body.options())])


@router.post("/v1/completions")
async def completions(body: CompletionBody, http: HttpRequest) -> Response:
    prompts, options = body.prompts(), body.options()
    if (body.n or 1) * len(prompts) > MAX_CHOICES:
        raise InputError(f"One request may ask for at most {MAX_CHOICES} choices.", option="n")
    if body.echo and body.suffix:
        raise InputError("echo and suffix cannot be combined.", option="echo")
    generates = not (body.echo and options.get("max_tokens") == 0)
    if not generates:
        options["max_tokens"] = None

    def build() -> list[Request]:
        requests = (prepare_completion(prompt, options, origin="http").request for prompt in prompts)
        settings = {
            "echo": bool(body.echo),
            "generate": generates,
            "add_special_tokens": body.add_special_tokens is not False,
        }
        return [replace(request, **settings) for request in requests]

    return await _generate(http, body, CompletionFormat(), await asyncio.to_thread(build))


async def _generate(
    http: HttpRequest, body: Body, response_format: ResponseFormat, prompts: list[Request]
) -> Response:
    deployment = running.find_exactly(body.model)
    sampling, n = prompts[0].sampling, body.n or 1
    requests = [
        replace(request, id=new_request_id(), sampling=replace(sampling, seed=seed))
        for request in prompts
        for seed in _seeds(sampling.seed, n)
    ]
    streams = await tracker_of(http).submit(http, deployment, requests)
    builder = ResponseBuilder(response_format, deployment.name, requests, streams, choices_per_prompt=n)
    if not body.stream:
        return json_response(await builder.whole())
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return event_response(builder.chunks(include_usage=include_usage))


def _seeds(seed: int | None, n: int) -> list[int | None]:
    """Derive a seed for each of `n` choices.

    The first choice equals the reply for n=1. The others are unrelated to it, and to those of the next seed.
    """
    if seed is None:
        return [None] * n
    return [seed, *(random.Random(f"{seed} {index}").getrandbits(63) for index in range(1, n))]
