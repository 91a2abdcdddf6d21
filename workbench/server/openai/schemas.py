"""These are the bodies of chat completions and completions."""

from typing import Any, ClassVar

from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field

from workbench.api.inputs.requests import prepare_completion
from workbench.api.tasks.batch import draws
from workbench.server.body import ChatCommon, Common, apply_verbosity, constraint_of, is_strict
from workbench.server.chat import Chat
from workbench.server.openai.chat_input import is_partial, to_messages
from workbench.server.openai.toolbox import Toolbox
from workbench.types.errors import InputError
from workbench.types.requests import Request

MAX_CHOICES = 128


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
    prompt_logprobs: int | None = Field(None, ge=0, le=20)
    return_token_ids: bool | None = None

    @property
    def is_lenient(self) -> bool:
        return bool(constraint_of(self.response_format, "response_format")) and not is_strict(
            self.response_format
        )

    def options(self) -> dict[str, Any]:
        constraint = constraint_of(self.response_format, "response_format")
        if wanted := self.structured_outputs:
            if constraint:
                raise InputError(
                    "Give response_format or structured_outputs, not both.", option="response_format"
                )
            constraint = {"schema": wanted.json_schema, "choices": wanted.choice, "regex": wanted.regex}
        return self.common_options({}) | constraint


class ChatBody(Body, ChatCommon):
    """This is a request for a chat completion."""

    messages: list[Any]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: str | dict[str, Any] | None = None
    verbosity: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def has_old_functions(self) -> bool:
        """Return whether the client has the API before tools, whose replies hold one `function_call`."""
        return bool(self.functions and not self.tools)

    def chat(self) -> tuple[Chat, Toolbox]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", option="top_logprobs")
        options = self.options() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
        if self.max_completion_tokens:
            options["max_tokens"] = self.max_completion_tokens
        toolbox = Toolbox([*(self.tools or ()), *(self.functions or ())])
        options |= toolbox.options(self.tool_choice or self.function_call)
        options["parallel_tool_calls"] = False if self.has_old_functions else self.parallel_tool_calls
        chat = self.new_chat(to_messages(self.messages), options)
        chat.is_lenient, chat.left_out = self.is_lenient, toolbox.left_out
        if self._continues():
            chat.take_prefill("continue_final_message")
        apply_verbosity(chat, self.verbosity)
        return chat, toolbox

    def _continues(self) -> bool:
        continues = bool(self.continue_final_message or (self.messages and is_partial(self.messages[-1])))
        if self.add_generation_prompt is continues:
            raise InputError(
                "The reply either continues the final message or follows a generation prompt.",
                "Set continue_final_message to true and add_generation_prompt to false, or leave both out.",
                option="add_generation_prompt",
            )
        return continues


class CompletionBody(Body):
    """This is a request to continue a raw prompt: a text, token ids, or a list of either."""

    prompt: Any
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool | None = None

    def options(self) -> dict[str, Any]:
        return super().options() | {"suffix": self.suffix or None}  # some clients always send an empty one

    def requests(self) -> list[Request]:
        """Return a request for each choice. Those of one prompt are adjacent."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts, options = list(self.prompt) if several else [self.prompt], self.options()
        if (self.n or 1) * len(prompts) > MAX_CHOICES:
            raise InputError(f"One request may ask for at most {MAX_CHOICES} choices.", option="n")
        if self.echo and self.suffix:
            raise InputError("echo and suffix cannot be combined.", option="echo")
        generates = not (self.echo and options.get("max_tokens") == 0)
        if not generates:
            options["max_tokens"] = None
        requests: list[Request] = []
        for prompt in prompts:
            request = prepare_completion(prompt, options, origin="http").request
            request = replace(
                request,
                echo=bool(self.echo),
                generate=generates,
                add_special_tokens=self.add_special_tokens is not False,
                constraint=request.constraint and replace(request.constraint, is_lenient=self.is_lenient),
                cache_salt=self.cache_salt,
            )
            requests += draws(request, self.n or 1)
        return requests
