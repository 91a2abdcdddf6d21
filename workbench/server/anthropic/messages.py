"""These routes implement Anthropic's /v1/messages."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.stream import EventStream
from workbench.server.anthropic.client_tools import ACTION
from workbench.server.anthropic.schemas import MessagesBody
from workbench.server.chat import submit_chat
from workbench.server.content_blocks import Change, ContentBlock, ContentBlocks
from workbench.server.http.errors import describe, in_anthropic_format, raise_unless_whole
from workbench.server.http.routing import event, event_response, json_response, new_router
from workbench.server.openai.formats import Json
from workbench.server.tokens import tokenize_chat
from workbench.server.traffic.call import call_of, model_of
from workbench.types.errors import WorkbenchError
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
    deployment = model_of(http, body.model)
    [request], [stream] = await submit_chat(http, deployment, await asyncio.to_thread(body.chat))
    if body.only_warms_cache:
        stream = await _without_reply(stream)
    message = _Message(call_of(http).id, deployment, request, stream, body.toolsets)
    if body.stream:
        events = (event(payload, is_named=True) async for payload in message.events())
        return event_response(http, events, message.so_far)
    return json_response(await message.whole())


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, http: HttpRequest) -> Response:
    token_ids = await tokenize_chat(
        http, model_of(http, body.model), await asyncio.to_thread(body.chat, is_counted=True)
    )
    return json_response({"input_tokens": len(token_ids)})


async def _without_reply(stream: EventStream) -> EventStream:
    """Return a request's events as if it had generated nothing."""
    accepted, *_, last = await stream.wait_async()
    raise_unless_whole(last, stream)
    assert isinstance(last, Finished)
    (empty := EventStream(lambda: None)).put(accepted)
    empty.put(Finished("length", replace(last.usage, completion_tokens=0)))
    return empty


class _Message:
    """A _Message builds the reply to one request, whole or as events."""

    def __init__(
        self,
        message_id: str,
        deployment: Deployment,
        request: Request,
        stream: EventStream,
        toolsets: set[str],
    ) -> None:
        self._blocks, self._toolsets = ContentBlocks(stream), toolsets
        self._max_tokens = request.sampling.max_tokens
        self._context = deployment.info.context if deployment.info else None
        self._start: Json = {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": deployment.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(getattr(stream.read(0)[0], "prompt_tokens", None))),
        }

    async def whole(self) -> Json:
        await self._blocks.complete()
        return self.so_far()

    def so_far(self) -> Json:
        message = self._start | {"content": list(map(self._content, self._blocks.all))}
        if finished := self._blocks.finished:
            message |= {"usage": _usage(finished.usage)} | self._ending(finished)
        return message

    async def events(self) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self._start}
        try:
            async for change, block, piece in self._blocks.changes():
                yield {"index": block.index} | self._event(change, block, piece)
        except WorkbenchError as error:
            yield in_anthropic_format(*describe(error, "/v1/messages"))
            return
        finished = self._blocks.finished
        assert finished
        yield {"type": "message_delta", "delta": self._ending(finished), "usage": _usage(finished.usage)}
        yield {"type": "message_stop"}

    def _event(self, change: Change, block: ContentBlock, piece: str) -> Json:
        if change == "open":
            empty: Json = {"input": {}} if block.call else {}
            return {"type": "content_block_start", "content_block": self._content(block) | empty}
        if change == "close":
            return {"type": "content_block_stop"}
        if block.call and block.call.name in self._toolsets:
            piece = json.dumps(self._content(block)["input"], ensure_ascii=False)
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "delta": {"type": kind, key: piece}}

    def _content(self, block: ContentBlock) -> Json:
        if call := block.call:
            use = {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
            if call.name in self._toolsets:
                use |= {"toolset_name": call.name, "name": str(use["input"].pop(ACTION, ""))}
            return use
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _ending(self, finished: Finished) -> Json:
        stop = finished.stop_string if finished.reason == "stop" else None
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(finished.reason, "end_turn")
        usage = finished.usage
        is_full = (
            self._context and (usage.total_tokens or 0) >= self._context - 1
        )  # some servers keep one free
        if reason == "max_tokens" and is_full and usage.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}


def _usage(usage: Usage) -> Json:
    """Convert token counts. In this protocol, cached tokens are not part of the input tokens."""
    return {
        "input_tokens": (usage.prompt_tokens or 0) - (usage.cached_tokens or 0),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens or 0,
    }
