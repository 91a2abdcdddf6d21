"""Format replies as OpenAI's chat completions."""

from workbench.server.openai.formats import Json
from workbench.server.openai.toolbox import Toolbox, custom_input
from workbench.types.events import Round, Token
from workbench.types.requests import ToolCall, call_as_dict


class ChatFormat:
    """This is the format of /v1/chat/completions."""

    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_prompt_per_choice = False

    def __init__(self, toolbox: Toolbox, *, has_old_functions: bool) -> None:
        self._toolbox, self._has_old_functions = toolbox, has_old_functions
        self.calls_reason = "function_call" if has_old_functions else "tool_calls"

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}}

    def content(self, round_: Round, first_index: int, *, streaming: bool) -> Json:
        calls = [
            self._call(call, index if streaming else None)
            for index, call in enumerate(round_.calls, first_index)
        ]
        # Clients look for reasoning under either name.
        parts = {
            "content": round_.text,
            "reasoning_content": round_.reasoning,
            "reasoning": round_.reasoning,
            self.calls_reason: calls[0]["function"] if calls and self._has_old_functions else calls,
        }
        given = {name: value for name, value in parts.items() if value}
        if streaming:
            return {"delta": given}
        return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None} | given}

    def logprobs(self, tokens: list[Token], offset: int) -> Json:
        def entry(token: Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.utf8)}

        content = [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in tokens]
        return {"content": content, "refusal": None}

    def _call(self, call: ToolCall, index: int | None) -> Json:
        """Return a call, with its index if it is streamed."""
        place: Json = {} if index is None else {"index": index}
        if self._toolbox.tool_of(call).kind != "custom":
            return call_as_dict(call) | place
        custom = {"id": call.id, "custom": {"name": call.name, "input": custom_input(call)}}
        return custom | (place or {"type": "custom"})  # the SDK's chunks know no such type
