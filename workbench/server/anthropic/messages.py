"""These routes implement Anthropic's /v1/messages."""

import asyncio
import json
from collections.abc import AsyncIterator
from uuid import uuid4

from fastapi import Request as HttpRequest
from fastapi.responses import Response

from workbench.api import running
from workbench.server.anthropic.schemas import MessagesBody
from workbench.server.content_blocks import ContentBlock, ContentBlocks
from workbench.server.http.errors import describe, in_anthropic_format
from workbench.server.http.routing import event, event_response, json_response, new_router, read_chat
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.formats import Json
from workbench.server.tokens import fetch_echo
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Finished, Usage
from workbench.types.requests import Request

router = new_router()
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages")
async def create(body: MessagesBody, http: HttpRequest) -> Response:
    deployment = running.find_exactly(body.model)
    if body.messages[-1].role == "assistant":
        remedy = "End with the user's."
        raise InputError("This server cannot continue the assistant's message.", remedy, option="messages")
    [stream] = await tracker_of(http).submit(http, deployment, [await _request(body, http)])
    start: Json = {
        "id": f"msg_{uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": deployment.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Usage(getattr(stream.read(0)[0], "prompt_tokens", None))),
    }
    blocks = ContentBlocks(stream)
    if body.stream:
        return event_response(event(payload, is_named=True) async for payload in _events(start, blocks))
    await blocks.complete()
    assert blocks.finished
    whole = {"content": list(map(_content, blocks.all)), "usage": _usage(blocks.finished.usage)}
    return json_response(start | whole | _ending(blocks.finished))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, http: HttpRequest) -> Response:
    echo = await fetch_echo(http, body.model, await _request(body, http))
    return json_response({"input_tokens": len(echo.token_ids or ())})


async def _request(body: MessagesBody, http: HttpRequest) -> Request:
    return await read_chat(http, *await asyncio.to_thread(lambda: (body.chat(), body.options())))


async def _events(start: Json, blocks: ContentBlocks) -> AsyncIterator[Json]:
    yield {"type": "message_start", "message": start}
    try:
        async for change, block, piece in blocks.changes():
            kind, key = _DELTAS[block.kind]
            if change == "open":
                yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
            elif change == "grow":
                yield {
                    "type": "content_block_delta",
                    "index": block.index,
                    "delta": {"type": kind, key: piece},
                }
            else:
                yield {"type": "content_block_stop", "index": block.index}
    except WorkbenchError as error:
        yield in_anthropic_format(*describe(error))
        return
    assert blocks.finished
    yield {"type": "message_delta", "delta": _ending(blocks.finished), "usage": _usage(blocks.finished.usage)}
    yield {"type": "message_stop"}


def _content(block: ContentBlock) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(finished: Finished) -> Json:
    stop = finished.stop_string if finished.reason == "stop" else None
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(finished.reason, "end_turn")
    return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}


def _usage(usage: Usage) -> Json:
    """Convert token counts. In this protocol, cached tokens are not part of the input tokens."""
    return {
        "input_tokens": (usage.prompt_tokens or 0) - (usage.cached_tokens or 0),
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens or 0,
    }
