"""These routes implement OpenAI's /v1/responses."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from uuid import uuid4

from fastapi import HTTPException, Request
from fastapi.responses import Response

from workbench.api import running
from workbench.server.content_blocks import Change, ContentBlock, ContentBlocks
from workbench.server.http.errors import describe
from workbench.server.http.routing import event, event_response, json_response, new_router, read_chat
from workbench.server.http.tracker import tracker_of
from workbench.server.openai.formats import Json
from workbench.server.openai.response_input import ResponsesBody, to_chat
from workbench.server.openai.response_store import MAX_RESPONSES, ResponseStore, Stored
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Usage

router = new_router()
_GONE = f"Only the last {MAX_RESPONSES} are kept, and only while the endpoint runs"


@router.post("/v1/responses")
async def create(body: ResponsesBody, http: Request) -> Response:
    deployment = running.find_exactly(body.model)
    store = http.app.state.responses
    history: list[Json] = []
    if body.previous_response_id:
        if (previous := store.get(body.previous_response_id)) is None:
            raise InputError(
                "There is no such previous response.", f"{_GONE}.", option="previous_response_id"
            )
        history = previous.messages
    messages = [*history, *await asyncio.to_thread(to_chat, list(map(store.resolve, body.items())))]
    request = await read_chat(http, messages, body.options(), body.instructions)
    [stream] = await tracker_of(http).submit(http, deployment, [request])
    reply = _Reply(
        body, deployment.name, ContentBlocks(stream), messages, None if body.store is False else store
    )
    if body.stream:
        return event_response(reply.events())
    await reply.blocks.complete()
    return json_response(reply.finish())


@router.get("/v1/responses/{response_id}")
async def retrieve(response_id: str, http: Request) -> Response:
    return json_response(_stored(http, response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete(response_id: str, http: Request) -> Response:
    _stored(http, response_id)
    http.app.state.responses.remove(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _stored(http: Request, response_id: str) -> Stored:
    store: ResponseStore = http.app.state.responses
    if stored := store.get(response_id):
        return stored
    raise HTTPException(404, f"There is no such response. {_GONE}")


class _Reply:
    """A _Reply builds one response, whole or as events, and stores it when it is finished."""

    def __init__(
        self,
        body: ResponsesBody,
        model: str,
        blocks: ContentBlocks,
        messages: list[Json],
        store: ResponseStore | None,
    ) -> None:
        self.blocks, self._messages, self._store = blocks, messages, store
        extra = body.model_extra or {}
        self._start: Json = {
            "id": f"resp_{uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(
                include={"instructions", "previous_response_id", "max_output_tokens", "reasoning"}
            ),
            **{name: extra.get(name) for name in ("temperature", "top_p")},
            "metadata": body.metadata or {},
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": body.text or {"format": {"type": "text"}},
            "store": store is not None,
        }

    def finish(self) -> Json:
        finished = self.blocks.finished
        assert finished
        output = [_item(block, "completed") for block in self.blocks.all]
        is_cut = finished.reason == "length"
        response = self._start | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": _usage(finished.usage),
        }
        if self._store:
            self._store.put(response, [*self._messages, *to_chat(output or [{"role": "assistant"}])])
        return response

    async def events(self) -> AsyncIterator[bytes]:
        number = 0
        async for kind, fields in self._events():
            yield event({"type": f"response.{kind}", "sequence_number": number, **fields}, is_named=True)
            number += 1

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        yield "created", {"response": self._start}
        yield "in_progress", {"response": self._start}
        try:
            async for change in self.blocks.changes():
                for payload in _block_events(*change):
                    yield payload
            response = self.finish()
        except WorkbenchError as error:
            problem = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
            response = self._start | {"status": "failed", "error": problem}
        yield response["status"], {"response": response}


def _item(block: ContentBlock, status: str) -> Json:
    head: Json = {"id": _item_id(block), "status": status}
    if block.call:
        call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
        return head | {"type": "function_call", **call}
    content = [_part(block)] if block.text else []
    if block.kind == "reasoning":
        return head | {"type": "reasoning", "summary": [], "content": content}
    return head | {"type": "message", "role": "assistant", "content": content}


def _item_id(block: ContentBlock) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _block_events(change: Change, block: ContentBlock, piece: str) -> Iterator[tuple[str, Json]]:
    """Yield the protocol's events for one change of a content block."""
    where: Json = {"item_id": _item_id(block), "output_index": block.index} | (
        {} if block.call else {"content_index": 0}
    )
    subject = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}[
        block.kind
    ]
    more: Json = {"logprobs": []} if block.kind == "text" else {}
    if change == "open":
        yield "output_item.added", {"output_index": block.index, "item": _item(block, "in_progress")}
        if not block.call:
            yield "content_part.added", where | {"part": _part(block)}
    elif change == "grow":
        yield f"{subject}.delta", where | more | {"delta": piece}
    else:
        whole = {"name": block.call.name, "arguments": block.text} if block.call else {"text": block.text}
        yield f"{subject}.done", where | more | whole
        if not block.call:
            yield "content_part.done", where | {"part": _part(block)}
        yield "output_item.done", {"output_index": block.index, "item": _item(block, "completed")}


def _usage(usage: Usage) -> Json | None:
    if usage.total_tokens is None:
        return None
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.total_tokens,
    }
