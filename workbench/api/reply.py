"""Reply is the finished result of a generation request."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workbench.api.records.captures import captured_in
from workbench.render.page import Bundle
from workbench.render.reply import reply_bundle
from workbench.types.errors import WorkbenchError
from workbench.types.events import Delta, Event, Finished, Round, rounds_of, tokens_per_second
from workbench.types.requests import call_as_dict
from workbench.types.token_texts import token_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Call:
    """A Call is a tool call that the model has made.

    Attributes:
        id: What a tool message gives as its `tool_call_id`.
        name: The tool's name.
        arguments: The arguments, parsed from JSON.
    """

    id: str
    name: str
    arguments: dict[str, Any]


class Reply:
    """A Reply is a model's finished answer. `str(reply)` is its text, and a notebook renders it as Markdown.

    After `run_tools`, `text`, `reasoning` and `tool_calls` are those of the last round, and `messages` has
    every round.

    Attributes:
        text: The answer, without reasoning, tool calls and any prefill.
        reasoning: What a reasoning model thought before it answered, or "".
        tool_calls: The calls that were not run, each with `id`, `name`, and `arguments` as a dict.
        finish_reason: "stop", "length", "tool_calls" or "cancelled".
        token_ids: The generated tokens, the end token included. None if a server does not report them.
        captured: For each point of `capture`, a float32 array with a row for each token of the prompt and
            the reply. A pattern is indexed by head, token, and the token that it attends to.
        usage: The counts `prompt_tokens`, `completion_tokens`, `cached_tokens`, `reasoning_tokens` and
            `total_tokens`. A count that a server does not report is None.
    """

    def __init__(
        self, events: list[Event], parse: Callable[[str], Any] | None = None, prefill: Round | None = None
    ) -> None:
        finished = events[-1]
        assert isinstance(finished, Finished)
        self._deltas = [event for event in events if isinstance(event, Delta)]
        self._rounds, self._parse = rounds_of(events, prefill), parse
        last = rounds_of(events)[-1]
        self.text, self.reasoning = last.text, last.reasoning
        self.tool_calls = [
            Call(c.id, c.name, json.loads(c.arguments)) for c in last.calls if c.id not in last.results
        ]
        ids = [token.id for delta in self._deltas for token in delta.tokens if token.id is not None]
        # Not every server reports token ids.
        self.token_ids = ids if len(ids) == finished.usage.completion_tokens else None
        self.captured = captured_in(events)
        self.finish_reason = finished.reason
        self.usage = finished.usage
        self._note = ""  # a magic's, on the variables in its prompt

    @cached_property
    def parsed(self) -> Any:
        """Return the value of a constrained reply.

        Returns:
            With `schema`, an instance of the class, or the JSON value. With `choices` or `regex`, the text.
            None if there was no constraint, or if the reply is a tool call.

        Raises:
            WorkbenchError: The reply was cut off or cancelled, or a validator of the class rejects it.
        """
        if self._parse is None or self.tool_calls:
            return None
        if self.finish_reason != "stop":
            how = "was cancelled" if self.finish_reason == "cancelled" else "was cut off at the token limit"
            raise WorkbenchError(
                f"The answer {how}, and cannot be parsed.", "Raise max_tokens, or bound its size."
            )
        try:
            return self._parse(self.text)
        except ValueError as error:  # such as a validator of the class, which no grammar knows
            problem = " ".join(str(error).split())[:300]
            raise WorkbenchError(
                "The answer does not pass.", "It is in reply.text.", detail=problem
            ) from None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Return the assistant and tool messages that this reply adds to a conversation, in OpenAI's form."""
        return messages_of(self._rounds)

    @property
    def tokens(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each generated token.

        Its columns are `token`, `logprob`, `alternatives` (pairs of a token and its log-probability), and
        `time` in seconds since the request. `logprob` and `alternatives` are filled in only if the request
        asked for `logprobs`.
        """
        import pandas as pd

        rows = token_rows([token for delta in self._deltas for token in delta.tokens])
        frame = pd.DataFrame(rows, columns=["token", "logprob", "alternatives"])
        frame["time"] = [delta.elapsed_s for delta in self._deltas for _ in delta.tokens]
        return frame.astype({"logprob": float, "time": float})

    def __str__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return format(self.text, spec)

    def __repr__(self) -> str:
        return f"Reply({self.text!r}, finish_reason={self.finish_reason!r})"

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return reply_bundle(self._rounds, summary(self), is_data=self._parse is not None)


def messages_of(rounds: list[Round]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for round_ in rounds:
        optional = {
            "reasoning_content": round_.reasoning,
            "tool_calls": list(map(call_as_dict, round_.calls)),
        }
        messages.append(
            {"role": "assistant", "content": round_.text} | {k: v for k, v in optional.items() if v}
        )
        messages += (
            {"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in round_.results.values()
        )
    return messages


def summary(reply: Reply, *, with_speed: bool = True) -> str:
    """Return the line below a reply: its token counts, its speed, and why it ended if that is unusual."""
    usage, is_loop = reply.usage, len(reply._rounds) > 1
    speed = None if is_loop or not with_speed else tokens_per_second(reply._deltas, usage)
    written, prompt, cached = usage.completion_tokens, usage.prompt_tokens, usage.cached_tokens
    parts = [
        "" if written is None else f"{written:,} token{'' if written == 1 else 's'}",
        f"{speed:.1f} tokens/s" if speed else "",
        f"first after {reply._deltas[0].elapsed_s:.2f} s" if reply._deltas else "",
        "" if prompt is None or cached is None else f"{cached:,} of {prompt:,} prompt tokens cached",
        {"length": "cut off at the token limit", "cancelled": "stopped"}.get(reply.finish_reason, ""),
        ("stopped at max_rounds" if is_loop else "the calls were not run") if reply.tool_calls else "",
        reply._note,
    ]
    return " · ".join(filter(None, parts))
