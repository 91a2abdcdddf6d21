"""Translate the body of /v1/responses into chat messages and options."""

from typing import Any

from pydantic import Field

from workbench.server.openai.formats import Json
from workbench.server.openai.schemas import Common, constraint_of
from workbench.types.errors import InputError


class ResponsesBody(Common):
    """This is a request to OpenAI's Responses API."""

    input: str | list[dict[str, Any]] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None

    def options(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise InputError("This route gives no logprobs.", "Use /v1/chat/completions.", option="include")
        own = {
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        given = {name: value for name, value in own.items() if value is not None}
        refused: dict[str, list[object]] = {
            "top_logprobs": [0],
            "background": [False],
            "conversation": [],
            "prompt": [],
        }
        return (
            self.common_options(refused)
            | given
            | constraint_of((self.text or {}).get("format"), "text.format")
        )

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input


def to_chat(items: list[Json]) -> list[Json]:
    """Convert items to messages. Consecutive reasoning, text and calls become one assistant message."""
    messages: list[Json] = []
    for index, item in enumerate(items):
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": _content(item.get("output"))}
            )
        elif kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
            if kind == "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                messages[-1]["tool_calls"].append({"id": item.get("call_id"), "function": function})
            else:
                messages[-1]["content" if kind == "message" else "reasoning"] += _text(
                    item.get("content") or ""
                )
        else:
            remedy = "Send messages, reasoning, function calls and their outputs."
            raise InputError(f"input[{index}] has the unsupported type {kind!r}.", remedy, option="input")
    return messages


def _content(content: object) -> str | list[Json]:
    if not isinstance(content, list):
        return _text(content)
    return [
        {"type": "image_url", "image_url": part.get("image_url")}
        if isinstance(part, dict) and part.get("type") == "input_image"
        else {"type": "text", "text": _text([part])}
        for part in content
    ]


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind, text = (
            (part.get("type"), part.get("text")) if isinstance(part, dict) else (type(part).__name__, None)
        )
        if kind not in ("input_text", "output_text", "reasoning_text", "text") or not isinstance(text, str):
            raise InputError(
                f"input has content of type {kind!r}.",
                "Only text and input_image are supported.",
                option="input",
            )
        texts.append(text)
    return "\n".join(texts)
