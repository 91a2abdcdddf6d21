"""Fit a conversation to a chat template. Templates differ in what they reject or silently drop."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Literal

from msgspec.structs import replace

from workbench.engines.text.calls import write_calls
from workbench.engines.text.tokenizer import Conversation, Tokenizer, Variables
from workbench.engines.text.tool_formats import THINK_TAGS, ToolFormat
from workbench.types.errors import InputError, innermost
from workbench.types.requests import ChatRequest, Message, Tool, ToolCall

CallForm = Literal["object", "string", "one by one", "content"]

_INSTRUCTION = """You can call these functions:
<tools>{tools}</tools>

To call {how_many}, answer in exactly this form:
{example}

When you have a function's result, or need no function, answer the user in plain words."""


@dataclass(frozen=True)
class ChatPrompt:
    """A ChatPrompt is a tokenized chat, with the state in which its template leaves the reasoning."""

    token_ids: list[int]
    reasoning_end_tag: str | None  # the template has opened a reasoning block, which this tag closes
    has_thought: bool  # it has closed one, which is how templates turn reasoning off
    conversation: Conversation  # the variant that was encoded
    variables: Variables


def encode_chat(tokenizer: Tokenizer, request: ChatRequest, form: ToolFormat, *, is_own: bool) -> ChatPrompt:
    """Encode the first variant of the request that the template renders without loss.

    Unless `form` is the model's own, the template is given no tools: we could not parse its kind of call.
    """
    messages, variables, objection = request.messages, _variables(request), None
    if tools := request.tools if request.tool_choice != "none" else ():
        if is_own and _shows_tools(tokenizer, tools, variables):
            variables["tools"] = list(map(tool_as_dict, tools))
        else:
            messages = _with_instruction(messages, request.callable_tools, form)
    calls = (call.arguments for message in messages for call in message.tool_calls)
    given = "\n".join([*(m.content + m.reasoning for m in messages), *calls, *(t.description for t in tools)])
    for conversation in _variants(messages, form, is_own or not tools):
        try:
            if _survives(messages, rendered := tokenizer.render_chat(conversation, variables), given):
                ending = rendered[-64:].rstrip()
                return ChatPrompt(
                    tokenizer.encode_chat(conversation, variables),
                    next((closer for opener, closer in THINK_TAGS if ending.endswith(opener)), None),
                    ending.endswith(tuple(closer for _, closer in THINK_TAGS)),
                    conversation,
                    variables,
                )
        except Exception as error:  # a template is a program, and can raise anything
            objection = objection or innermost(error)
    raise InputError(
        f"The model's chat template rejects these messages ({objection or 'it drops some of them'}).",
        "Check their roles and their order.",
        option="messages",
    )


def reply_prefix(tokenizer: Tokenizer) -> str:
    """Return the space that a reply starts with, if it belongs to the template, or else "".

    After "Assistant:" a model writes a space, which is the template's and no part of the reply.
    """
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    with suppress(Exception):
        if tokenizer.render_chat(turns, {}).startswith(f"{tokenizer.render_chat(turns[:1], {})} Hi"):
            return "" if tokenizer.adds_leading_space else " "  # that kind of tokenizer handles it
    return ""


def tool_as_dict(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}
    return {"type": "function", "function": function}


def _variables(request: ChatRequest) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := request.reasoning_effort:  # each family has its own word for it
        variables = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        variables["reasoning_effort"] = "low" if effort in ("none", "minimal") else effort
    return variables | dict(json.loads(request.chat_template_kwargs))


def _shows_tools(tokenizer: Tokenizer, tools: tuple[Tool, ...], variables: dict[str, Any]) -> bool:
    def render(more: dict[str, Any]) -> str:
        with suppress(Exception):  # some cannot describe every schema, and some cannot do without tools
            return tokenizer.render_chat([{"role": "user", "content": "Hi"}], variables | more)
        return ""

    rendered = render({"tools": list(map(tool_as_dict, tools))})
    return rendered != render({}) and all(tool.name in rendered for tool in tools)


def _with_instruction(messages: list[Message], tools: tuple[Tool, ...], form: ToolFormat) -> list[Message]:
    instruction = _INSTRUCTION.format(
        tools=json.dumps(list(map(tool_as_dict, tools)), ensure_ascii=False),
        how_many="one" if form.between is None else "one or more",
        example=write_calls(form, [ToolCall("", "function_name", '{"argument": "value"}')]),
    )
    if messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{instruction}"), *messages[1:]]
    return [Message("system", instruction), *messages]


def _variants(messages: list[Message], form: ToolFormat, is_own: bool) -> Iterator[Conversation]:
    """Yield variants of the conversation for the template to try, the most faithful first."""
    arrangements = [messages]
    if any(message.role == "system" for message in messages):
        arrangements += [_one_system_message(messages), _no_system_message(messages)]
    ways: list[CallForm] = ["object"]
    if any(message.tool_calls or message.role == "tool" for message in messages):
        ways = ["object", "string", "one by one", "content"] if is_own else ["content"]
    for way, arranged in product(ways, arrangements):
        if way in ("one by one", "content"):
            arranged = _as_text(arranged, form) if way == "content" else _one_by_one(arranged)
        yield [_as_dict(message, way, form) for message in arranged]


def _survives(messages: list[Message], rendered: str, given: str) -> bool:
    """Return whether the rendered prompt kept the system messages, tool results and tool calls.

    `given` is all the text that the template was given.
    """
    for message in messages:
        # Templates act on switches such as /no_think and remove them, so single words may be missing.
        words = [word for word in message.content.split() if word.isalnum() and word.isascii()]
        is_lost = message.role in ("system", "tool") and not _in_order(words, rendered)
        if is_lost or not all(_call_survives(call, rendered, given) for call in message.tool_calls):
            return False
    return True


def _call_survives(call: ToolCall, rendered: str, given: str) -> bool:
    """Return whether a call was neither dropped, nor printed as a Python dict, nor quoted a second time."""
    arguments = _arguments(call)
    if not (arguments and isinstance(arguments, dict)):
        return call.name in rendered
    words = [
        value
        for value in arguments.values()
        if isinstance(value, str) and value.isalnum() and value.isascii()
    ]
    garbled = {str(arguments), json.dumps(call.arguments, ensure_ascii=False)} - {call.arguments}
    return all(text in rendered for text in (call.name, *words)) and all(
        rendered.count(text) <= given.count(text)
        for text in garbled  # an error message may quote them so
    )


def _in_order(words: list[str], text: str) -> bool:
    position = 0
    for word in words:
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return True


def _one_system_message(messages: list[Message]) -> list[Message]:
    instructions = "\n\n".join(message.content for message in messages if message.role == "system")
    return [Message("system", instructions), *(message for message in messages if message.role != "system")]


def _no_system_message(messages: list[Message]) -> list[Message]:
    system, *rest = _one_system_message(messages)
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=f"{system.content}\n\n{rest[0].content}"), *rest[1:]]
    return [Message("user", system.content), *rest]


def _one_by_one(messages: list[Message]) -> list[Message]:
    """Give each call its own turn, followed by its result, for templates that take one call per turn."""
    rest, spread = list(messages), []
    while rest:
        message = rest.pop(0)
        if not message.tool_calls:
            spread.append(message)
        for index, call in enumerate(message.tool_calls):
            spread.append(
                Message("assistant", "", tool_calls=(call,))
                if index
                else replace(message, tool_calls=(call,))
            )
            if result := next((other for other in rest if other.tool_call_id == call.id), None):
                rest.remove(result)
                spread.append(result)
    return spread


def _as_text(messages: list[Message], form: ToolFormat) -> list[Message]:
    """Rewrite tool calls as the model's own text and results as user turns, for templates without tools."""
    written = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
            written.append(Message("user", "\n".join(results)))
            continue
        for message in group:
            calls = write_calls(form, message.tool_calls) if message.tool_calls else ""
            written.append(
                replace(message, content="\n".join(filter(None, (message.content, calls))), tool_calls=())
            )
    return written


def _arguments(call: ToolCall) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(call.arguments)
    return call.arguments


def _as_dict(message: Message, way: CallForm, form: ToolFormat) -> dict[str, Any]:
    def template_id(call_id: str) -> str:
        is_refused = form.vllm == "mistral" and len(call_id) != 9
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if is_refused else call_id

    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.name is not None:
        fields["name"] = message.name
    if message.tool_call_id is not None:
        fields["tool_call_id"] = template_id(message.tool_call_id)
    if message.reasoning and not (form.has_channels and message.content):  # that template refuses both
        fields["thinking" if form.has_channels else "reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "id": template_id(call.id),
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if way == "string" else _arguments(call),
                },
            }
            for call in message.tool_calls
        ]
    return fields
