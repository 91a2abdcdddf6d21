"""Request bodies. Ranges and messages are checked by the API, as for any other caller."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from workbench.types.errors import InputError
from workbench.types.options import Sampling

MAX_CHOICES = 128

# Fields that would change the answer, with the values that do not.
_UNSUPPORTED: dict[str, list[object]] = {
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "prompt_logprobs": [],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "add_generation_prompt": [True],
    "structured_outputs": [],
    "grammar": [],
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")

    model: str
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logit_bias: dict[int, float] | None = None

    def options(self) -> dict[str, Any]:
        """The sampling options. Other unknown fields are harmless, and pass."""
        extra = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        refused = [
            name for name, harmless in _UNSUPPORTED.items() if name in extra and extra[name] not in harmless
        ]
        if extra.get("tools") and extra.get("tool_choice") != "none":
            refused.insert(0, "tools")
        if refused:
            raise InputError(
                f"This server does not support {refused[0]}.", "Leave it out.", option=refused[0]
            )
        options = {name: extra[name] for name in Sampling.__struct_fields__ if name in extra}
        return options | {"logit_bias": self.logit_bias}


class ChatBody(Body):
    messages: list[Any]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", option="top_logprobs")
        options = super().options() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
        if self.max_completion_tokens:
            options["max_tokens"] = self.max_completion_tokens
        return options


class CompletionBody(Body):
    prompt: Any

    def prompts(self) -> list[object]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if several else [self.prompt]
