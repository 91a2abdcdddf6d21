"""Build one response of /v1/responses, whole or as events."""

import json
import time
from collections.abc import AsyncIterator, Callable, Iterator

from workbench.server.content_blocks import Change, ContentBlock, ContentBlocks
from workbench.server.http.errors import describe
from workbench.server.http.routing import event
from workbench.server.openai.formats import Json
from workbench.server.openai.response_input import ResponsesBody
from workbench.server.openai.toolbox import Toolbox, custom_input, kind_of
from workbench.types.errors import WorkbenchError
from workbench.types.events import Usage
from workbench.types.requests import ToolCall

Events = Iterator[tuple[str, Json]]

_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
_STREAMED = {  # by item type: the subject of its delta events, and the field that they fill
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_SECRETS = ("authorization", "headers")  # of an MCP tool


class ResponseOutput:
    """A ResponseOutput turns content blocks into a response, and gives it to `on_finished`."""

    def __init__(
        self,
        body: ResponsesBody,
        response_id: str,
        model: str,
        toolbox: Toolbox,
        on_finished: Callable[[Json], None],
    ) -> None:
        self._toolbox, self._on_finished = toolbox, on_finished
        extra = body.model_extra or {}
        self._start: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(include={"instructions", "previous_response_id", "max_output_tokens"}),
            **{name: extra.get(name) for name in ("temperature", "top_p")},
            "reasoning": body.reasoning if isinstance(body.reasoning, dict) else None,
            "metadata": body.metadata or {},
            "tools": list(map(_echoed, body.tools or ())),
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": body.text or {"format": {"type": "text"}},
            "store": body.store is not False,
        }

    def finish(self, blocks: ContentBlocks) -> Json:
        self._on_finished(response := self.so_far(blocks))
        return response

    def so_far(self, blocks: ContentBlocks) -> Json:
        """Return the response that the blocks so far add up to."""
        is_cut = blocks.finished and blocks.finished.reason == "length"
        return self._start | {
            "status": "completed" if blocks.finished and not is_cut else "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, "completed") for block in blocks.all],
            "usage": _usage(blocks.finished.usage) if blocks.finished else None,
        }

    async def events(self, blocks: ContentBlocks) -> AsyncIterator[bytes]:
        number = 0
        async for kind, fields in self._events(blocks):
            yield event({"type": f"response.{kind}", "sequence_number": number, **fields}, is_named=True)
            number += 1

    async def _events(self, blocks: ContentBlocks) -> AsyncIterator[tuple[str, Json]]:
        yield "created", {"response": self._start}
        yield "in_progress", {"response": self._start}
        try:
            async for change in blocks.changes():
                for payload in self._block_events(*change):
                    yield payload
            response = self.finish(blocks)
        except WorkbenchError as error:
            status, body = describe(error, "/v1/responses")
            problem = {"code": _ERROR_CODES.get(status, "server_error"), "message": body["error"]["message"]}
            response = self._start | {"status": "failed", "error": problem}
        yield response["status"], {"response": response}

    def _item(self, block: ContentBlock, status: str) -> Json:
        head: Json = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
        if block.call:
            return head | self._call_fields(block.call) | {"id": head["id"], "call_id": block.call.id}
        content = [_part(block)] if block.text else []
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def _call_fields(self, call: ToolCall) -> Json:
        tool = self._toolbox.tool_of(call)
        if tool.built_in:
            return tool.built_in.item_fields(json.loads(call.arguments)) | {"type": tool.built_in.item_type}
        named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.kind == "custom":
            return named | {"type": "custom_tool_call", "input": custom_input(call)}
        return named | {"type": "function_call", "arguments": call.arguments}

    def _block_events(self, change: Change, block: ContentBlock, piece: str) -> Events:
        """Yield the protocol's events for one change of a block. A built-in tool's call has no deltas."""
        item = self._item(block, "completed" if change == "close" else "in_progress")
        subject, key = _STREAMED.get(item["type"], (None, ""))
        where: Json = {"item_id": item["id"], "output_index": block.index}
        where |= {} if block.call else {"content_index": 0}
        more: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "open":
            empty = {key: ""} if block.call and subject else {}
            yield "output_item.added", {"output_index": block.index, "item": item | empty}
            if not block.call:
                yield "content_part.added", where | {"part": _part(block)}
        elif change == "grow" and subject:
            yield f"{subject}.delta", where | more | {"delta": item[key] if block.call else piece}
        elif change == "close":
            if subject:
                whole = {"name": item["name"], key: item[key]} if block.call else {key: block.text}
                yield f"{subject}.done", where | more | whole
            if not block.call:
                yield "content_part.done", where | {"part": _part(block)}
            yield "output_item.done", {"output_index": block.index, "item": item}


def _echoed(tool: Json) -> Json:
    """Return a tool in this protocol's form, also if it came in a chat's."""
    kind = kind_of(tool)
    own = tool.get(kind, tool) if kind in ("function", "custom") else tool
    return {name: value for name, value in own.items() if name not in _SECRETS} | {"type": kind}


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> Json | None:
    if usage.total_tokens is None:
        return None
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.total_tokens,
    }
