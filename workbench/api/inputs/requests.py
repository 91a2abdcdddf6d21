"""Turn a caller's prompt and options into a checked request."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from workbench.api.inputs.fetching import Hosts
from workbench.api.inputs.json_values import MAX_SCHEMA_CHARS, object_text
from workbench.api.inputs.prompts import to_messages, to_prompt, to_text, with_media
from workbench.api.inputs.steering import to_capture, to_steering_vectors
from workbench.api.inputs.tools import Function, to_tools
from workbench.engines.text.prefill import start_of_reply
from workbench.types.checking import check_options, describe, plain, refuse_unknown
from workbench.types.errors import InputError, innermost, suggest
from workbench.types.events import Round
from workbench.types.options import Sampling, ToolOptions
from workbench.types.requests import ChatRequest, CompletionRequest, Constraint, Tool

Parse = Callable[[str], Any]
_CONSTRAINTS = ("schema", "choices", "regex")
_CHAT = ("images", "videos", "tools", "tool_choice", "chat_template_kwargs", *describe(ToolOptions))
# These would be arguments of the renderer, not variables of the template. One would replace the template.
_RESERVED = {
    *("messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt", "self"),
    *("continue_final_message", "tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}


@dataclass(frozen=True)
class PreparedRequest:
    """A PreparedRequest is an engine's request, plus what stays in Python: a parser and tool functions."""

    request: ChatRequest | CompletionRequest
    parse: Parse | None = None
    functions: dict[str, Function] = field(default_factory=dict)  # the tools to run; empty without run_tools
    max_rounds: int = 0

    @property
    def prefill(self) -> Round:
        return start_of_reply(self.request.prefill if self.request.is_chat else "")


def prepare_chat(
    prompt: object, options: Mapping[str, object], *, origin: str, system: object = None, hosts: Hosts = ()
) -> PreparedRequest:
    """Check the arguments of `Model.ask`, and build its request. `origin` labels it in the records."""
    sampling, constraint, parse = _common(options, _CHAT)
    settings = check_options(
        ToolOptions, {name: options[name] for name in describe(ToolOptions) if options.get(name) is not None}
    )
    tools, functions = to_tools(options.get("tools"))
    if settings.run_tools and (not tools or len(functions) < len(tools)):
        raise InputError("run_tools needs tools, and each must be a Python function.", option="run_tools")
    if settings.run_tools and options.get("capture"):
        raise InputError(
            "capture covers one request, and run_tools makes several.",
            "Keep one of the two.",
            option="capture",
        )
    if settings.run_tools and settings.prefill and constraint:
        cause = f"With a prefill, a reply that fits the {constraint.kind} cannot start with a call."
        raise InputError(cause, "Leave out prefill or run_tools.", option="prefill")
    variables = options.get("chat_template_kwargs") or {}
    variables_text = object_text(variables, "chat_template_kwargs")
    if reserved := min(_RESERVED & json.loads(variables_text).keys(), default=None):
        raise InputError(f"chat_template_kwargs cannot set {reserved}.", option="chat_template_kwargs")
    request = ChatRequest(
        messages=with_media(to_messages(prompt, system, hosts), options.get("images"), options.get("videos")),
        sampling=sampling,
        origin=origin,
        constraint=constraint,
        tools=tools,
        parallel_tool_calls=settings.parallel_tool_calls,
        chat_template_kwargs=variables_text,
        reasoning_effort=settings.reasoning_effort,
        prefill=settings.prefill,
        **_interventions(options),
        **_tool_choice(options.get("tool_choice"), tools),
    )
    if parse and settings.prefill:
        parse = partial(_parse_after, start_of_reply(settings.prefill).text, parse)
    return PreparedRequest(request, parse, functions if settings.run_tools else {}, settings.max_rounds)


def prepare_completion(prompt: object, options: Mapping[str, object], *, origin: str) -> PreparedRequest:
    """Check the arguments of `Model.complete`, and build its request."""
    sampling, constraint, parse = _common(options, ("suffix",))
    suffix = None if options.get("suffix") is None else to_text(options["suffix"], "suffix")
    request = CompletionRequest(
        prompt=to_prompt(prompt),
        sampling=sampling,
        origin=origin,
        constraint=constraint,
        suffix=suffix,
        **_interventions(options),
    )
    return PreparedRequest(request, parse)


def _common(
    options: Mapping[str, object], others: tuple[str, ...]
) -> tuple[Sampling, Constraint | None, Parse | None]:
    """Check the sampling and constraint options. Refuse any further option that is not in `others`."""
    refuse_unknown(options, (*describe(Sampling), *_CONSTRAINTS, "steer", "capture", *others))
    given = {
        name: value for name, value in options.items() if name in describe(Sampling) and value is not None
    }
    kinds = [name for name in _CONSTRAINTS if options.get(name) is not None]
    if len(kinds) > 1:
        raise InputError(f"{kinds[0]} and {kinds[1]} contradict each other.", "Keep one.", option=kinds[1])
    if kinds == ["choices"] and given.get("temperature") is None:
        given["temperature"] = 0
    constraint, parse = _constraint(kinds[0], options[kinds[0]]) if kinds else (None, None)
    sampling = check_options(Sampling, given)
    if sampling.min_tokens > (sampling.max_tokens or math.inf):
        cause = (
            f"min_tokens is {sampling.min_tokens}, which is above the max_tokens of {sampling.max_tokens}."
        )
        raise InputError(cause, "Lower the one, or raise the other.", option="min_tokens")
    return replace(sampling, stop_token_ids=sampling.stop_ids or None), constraint, parse


def _interventions(options: Mapping[str, object]) -> dict[str, Any]:
    return {
        "steering": to_steering_vectors(options.get("steer")),
        "capture": to_capture(options.get("capture")),
    }


def _parse_after(prefill: str, parse: Parse, text: str) -> Any:
    return parse(prefill + text)


def _constraint(kind: str, value: object) -> tuple[Constraint, Parse]:
    if kind == "schema":
        return _schema(value)
    items = plain(value) if kind == "choices" else [getattr(value, "pattern", value)]
    if not isinstance(items, list) or not items or not all(isinstance(item, str) and item for item in items):
        expected = "a list of texts, none empty" if kind == "choices" else "a pattern as a text"
        raise InputError(f"{kind} must be {expected}, not {reprlib.repr(value)}.", option=kind)
    if getattr(value, "flags", 32) != 32:
        raise InputError(
            "A compiled pattern's flags would be lost.", "Write them into it, as (?i).", option=kind
        )
    if sum(map(len, items)) > MAX_SCHEMA_CHARS:
        raise InputError(f"{kind} may have at most {MAX_SCHEMA_CHARS} characters.", option=kind)
    texts = tuple(to_text(item, kind) for item in items)
    return Constraint("choices" if kind == "choices" else "regex", texts), str


def _schema(value: Any) -> tuple[Constraint, Parse]:
    if isinstance(value, dict | str | list | int | float):
        return Constraint("schema", (object_text(value, "schema"),)), json.loads
    import pydantic

    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(value)
        schema = adapter.json_schema()
    except Exception as error:
        raise InputError(
            "schema must be a JSON Schema, or a type that pydantic can describe.",
            detail=innermost(error),
            option="schema",
        ) from None
    return Constraint("schema", (object_text(schema, "schema"),)), adapter.validate_json


def _tool_choice(choice: Any, tools: tuple[Tool, ...]) -> dict[str, Any]:
    """Return the request's `tool_choice` and `tool_name` fields for any spelling of the option."""
    if choice is None or choice in ("auto", "none"):
        return {"tool_choice": choice or "auto"}
    if not tools:
        raise InputError("tool_choice needs tools.", option="tool_choice")
    if choice == "required":
        return {"tool_choice": choice}
    if isinstance(choice, Mapping) and choice.get("type", "function") != "function":
        cause = f"A tool_choice of type {reprlib.repr(choice['type'])} is not supported."
        raise InputError(cause, "Send only the tools that may be called.", option="tool_choice")
    name, names = getattr(choice, "__name__", choice), [tool.name for tool in tools]
    with suppress(TypeError, KeyError, AttributeError):
        name = choice.get("function", choice)["name"]
    if name not in names:
        remedy = suggest(str(name), ["auto", "none", "required", *names])
        raise InputError(f"tool_choice names no tool: {reprlib.repr(name)}.", remedy, option="tool_choice")
    return {"tool_choice": "required", "tool_name": name}
