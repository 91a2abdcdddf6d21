"""These are the request bodies. The API checks ranges and messages, as it does for any other caller."""

from typing import Any, ClassVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field

from workbench.types.errors import InputError
from workbench.types.options import Sampling

MAX_CHOICES = 128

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
    "best_of": [1],
    "prompt_logprobs": [],
    "min_tokens": [0],
    "stop_token_ids": [[]],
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


class StreamOptions(BaseModel):
    """These options apply to a streamed response."""

    include_usage: bool | None = None


class StructuredOutputs(BaseModel):
    """This constrains the reply in vLLM's spelling, which covers what OpenAI's protocol lacks."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    choice: list[str] | None = None
    regex: str | None = None


class Body(Common):
    """These fields are common to chat completions and completions."""

    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None

    def options(self) -> dict[str, Any]:
        constraint = constraint_of(self.response_format, "response_format")
        if wanted := self.structured_outputs:
            if constraint:
                raise InputError(
                    "Give response_format or structured_outputs, not both.", option="response_format"
                )
            constraint = {"schema": wanted.json_schema, "choices": wanted.choice, "regex": wanted.regex}
        return self.common_options({}) | constraint


class ChatBody(Body):
    """This is a request for a chat completion."""

    messages: list[Any]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", option="top_logprobs")
        options = super().options() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
        if self.max_completion_tokens:
            options["max_tokens"] = self.max_completion_tokens
        names = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
        return options | {name: getattr(self, name) for name in names}


class CompletionBody(Body):
    """This is a request to continue a raw prompt: a text, token ids, or a list of either."""

    prompt: Any
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool | None = None

    def options(self) -> dict[str, Any]:
        return super().options() | {"suffix": self.suffix or None}  # some clients always send an empty one

    def prompts(self) -> list[object]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if several else [self.prompt]
