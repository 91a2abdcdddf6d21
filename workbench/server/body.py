"""These fields are common to the bodies of all protocols. The API checks their ranges, as for any caller."""

from typing import Any, ClassVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field

from workbench.server.chat import Chat
from workbench.types.errors import InputError
from workbench.types.options import Sampling

# Fields that would change the answer, with the values that do not.
_UNSUPPORTED: dict[str, list[object]] = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "tools": [[]],  # this and the next few, on a route that does not have them
    "echo": [False],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "structured_outputs": [],
    "n": [1],
    "modalities": [["text"]],
    "audio": [],
    "images": [[]],  # Ollama's own spelling
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "web_search_options": [],
    "moderation": [],
    "prefill": [""],  # our spelling in Python
    "return_token_ids": [False],
    "best_of": [1],
    "prompt_logprobs": [],
    "use_beam_search": [False],
    "chat_template": [],
    "continue_final_message": [False],
    "add_generation_prompt": [True],
    "grammar": [],
    "json_schema": [],
    "regex": [],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "documents": [[]],
    "truncate_prompt_tokens": [],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "repeat_penalty": [1],
    "typical_p": [1],
    "mirostat": [0],
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
}


_ON = ("true", "1", "on", "enabled", "auto", "adaptive", "between_tools")
_OFF = ("false", "0", "off", "disabled", "none")
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_VERBOSITY = {"low": "Keep your answer short.", "high": "Answer in detail."}


def constraint_of(wanted: object, field: str) -> dict[str, Any]:
    """Return the `schema` option for a response format, in any protocol's spelling."""
    match wanted:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's spelling
            return {"schema": schema}
        case {"type": "json_object"}:
            return {"schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return {"schema": schema}
    raise InputError(
        f"{field} must have the type text or json_object, or json_schema and a schema.", option=field
    )


def _document_sampling(schema: dict[str, Any]) -> None:
    """Add the sampling options to a body's OpenAPI schema. They are extra fields, which the API checks."""
    known = msgspec.json.schema(Sampling)["$defs"]["Sampling"]["properties"]
    schema["properties"] = known | schema["properties"]


class Common(BaseModel):
    """These fields are common to all requests that generate text."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow", json_schema_extra=_document_sampling)

    model: str
    stream: bool | None = None
    logit_bias: dict[int, float] | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def common_options(self, unsupported: dict[str, list[object]]) -> dict[str, Any]:
        """Return the sampling options. Refuse unsupported fields, and ignore other unknown ones.

        `unsupported` adds to _UNSUPPORTED, and maps each field to its harmless values.
        """
        extra = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        for name, harmless in (_UNSUPPORTED | unsupported).items():
            if name in extra and extra[name] not in harmless:
                raise InputError(f"This route does not support {name}.", "Leave it out.", option=name)
        options = {
            name: extra[name]
            for name in (*Sampling.__struct_fields__, "chat_template_kwargs")
            if name in extra
        }
        return options | {"logit_bias": self.logit_bias}


class ChatCommon(Common):
    """These fields switch reasoning in a chat. Each maker's API has its own, and clients send any of them."""

    enable_thinking: Any = None
    think: Any = None
    thinking: Any = None
    reasoning: Any = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    thinking_budget: int | None = None
    refuse_unreadable: bool | None = None

    def new_chat(self, messages: list[Any], options: dict[str, Any], effort: object = None) -> Chat:
        """Return a chat with the reasoning that this body asks for. `effort` is its protocol's own."""
        thinking = self.thinking if isinstance(self.thinking, dict) else {"type": self.thinking}
        reasoning = self.reasoning if isinstance(self.reasoning, dict) else {"enabled": self.reasoning}
        switches = {
            "effort": effort,
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": reasoning.get("effort"),
            "reasoning": reasoning.get("enabled", bool(reasoning.get("max_tokens")) or None),
            "enable_thinking": self.enable_thinking,
            "think": self.think,
            "thinking": thinking.get("type"),
        }
        budgets = {
            "thinking.budget_tokens": thinking.get("budget_tokens"),
            "reasoning.max_tokens": reasoning.get("max_tokens"),
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget": self.thinking_budget,
        }
        options = options | {"reasoning_effort": _effort(switches)}
        return Chat(
            messages,
            options,
            reasoning_budget=_budget(budgets),
            cache_salt=self.cache_salt,
            refuses_unreadable=bool(self.refuse_unreadable),
        )


def _effort(switches: dict[str, object]) -> str | None:
    """Return the effort that the switches ask for. Off wins, and then the first that names an effort."""
    words = {name: str(value).lower() for name, value in switches.items() if value not in (None, "")}
    for name, word in words.items():
        if word not in (*_ON, *_OFF, *_EFFORTS):
            raise InputError(f"{name} must be true, false, none, {', '.join(_EFFORTS)}.", option=name)
    if any(word in _OFF for word in words.values()):
        return "none"
    return next((word for word in words.values() if word in _EFFORTS), "medium" if words else None)


def _budget(budgets: dict[str, Any]) -> int | None:
    """Return the lowest of the budgets. A negative one is no limit."""
    for name, budget in budgets.items():
        if not isinstance(budget, int | None):
            raise InputError(f"{name} must be a whole number.", option=name)
    return min(
        (min(int(budget), 2**31) for budget in budgets.values() if budget is not None and budget >= 0),
        default=None,
    )


def apply_format(chat: Chat, wanted: object, field: str) -> None:
    """Constrain a chat's reply to one of OpenAI's response formats."""
    if constraint := constraint_of(wanted, field):
        chat.options |= constraint
        chat.is_lenient = not is_strict(wanted)


def is_strict(response_format: object) -> bool:
    match response_format:
        case {"strict": True} | {"json_schema": {"strict": True}}:
            return True
    return False


def apply_verbosity(chat: Chat, verbosity: object) -> None:
    """Tell the model in words, since no open model has a setting for it."""
    if instruction := _VERBOSITY.get(str(verbosity)):
        chat.instruct(instruction)
