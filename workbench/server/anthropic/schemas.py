"""Translate the body of Anthropic's /v1/messages into chat messages and options."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from workbench.server.openai.formats import Json
from workbench.server.openai.schemas import Common, constraint_of


class InputMessage(BaseModel):
    """This is one message of the conversation, with a text or a list of content blocks."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class ToolChoice(BaseModel):
    """This says whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesBody(Common):
    """This is a request to Anthropic's Messages API."""

    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[dict[str, Any]] | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        config, choice = self.output_config or {}, self.tool_choice
        own: dict[str, Any] = {
            "stop": self.stop_sequences or None,
            "tools": list(map(_tool, self.tools or ())),
        }
        if choice:
            own["tool_choice"] = {"any": "required", "tool": {"name": choice.name}}.get(
                choice.type, choice.type
            )
            own["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        if self.thinking or config.get("effort"):
            is_off = (self.thinking or {}).get("type") == "disabled"
            own["reasoning_effort"] = "none" if is_off else config.get("effort") or "medium"
        constraint = constraint_of(config.get("format") or self.output_format, "output_config.format")
        return self.common_options({"mcp_servers": [[]], "container": []}) | own | constraint

    def chat(self) -> list[Json]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *(message for turn in self.messages for message in _messages(turn))]


def _tool(tool: Json) -> Json:
    kind = "function" if tool.get("type") in (None, "custom") else tool["type"]
    return tool | {"type": kind, "parameters": tool.get("input_schema")}


def _part(block: object) -> object:
    """Convert an image block. Any other passes unchanged, to be accepted or refused as in any chat."""
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return {"type": "image_url", "image_url": url}
    return block


def _messages(turn: InputMessage) -> list[Json]:
    """Convert one message. Its tool results become messages of their own, ahead of it."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Json] = []
    own: Json = {"role": turn.role, "content": [], "tool_calls": []}
    for block in turn.content:
        kind = block.get("type")
        if kind == "tool_result":
            content = block.get("content") or ""
            content = list(map(_part, content)) if isinstance(content, list) else content
            if block.get("is_error") and isinstance(content, str | list):
                content = (
                    f"Error: {content}"
                    if isinstance(content, str)
                    else [{"type": "text", "text": "Error:"}, *content]
                )
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            own["tool_calls"].append({"id": block.get("id"), "function": function})
        elif kind == "thinking":
            own["reasoning"] = block.get("thinking")
        elif kind != "redacted_thinking":
            own["content"].append(_part(block))
    if own["content"] or own["tool_calls"] or not results:
        results.append(own)
    return results
