"""A finished answer."""

from typing import TYPE_CHECKING

from workbench.render.markdown import reply_bundle
from workbench.render.page import Bundle
from workbench.types.events import Delta, Finished, tokens_per_second

if TYPE_CHECKING:
    import pandas as pd


class Reply:
    """`str(reply)` is its text. `finish_reason` is "stop", "length" or "cancelled"."""

    def __init__(self, deltas: list[Delta], finished: Finished) -> None:
        self.text = "".join(delta.text for delta in deltas)
        ids = [token.id for delta in deltas for token in delta.tokens if token.id is not None]
        # Not every server tells them.
        self.token_ids = ids if len(ids) == finished.usage.completion_tokens else None
        self.finish_reason = finished.reason
        self.usage = finished.usage
        self._deltas = deltas

    @property
    def tokens(self) -> "pd.DataFrame":
        """A row for each token: token, logprob, alternatives, and time in seconds since the request.

        `logprob` and `alternatives` are filled in if the request asked for `logprobs`.
        """
        import pandas as pd

        rows = [
            (
                token.text,
                token.logprob,
                [(other.text, other.logprob) for other in token.alternatives],
                delta.elapsed_s,
            )
            for delta in self._deltas
            for token in delta.tokens
        ]
        frame = pd.DataFrame(rows, columns=["token", "logprob", "alternatives", "time"])
        return frame.astype({"logprob": float, "time": float})

    def __str__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return format(self.text, spec)

    def __repr__(self) -> str:
        return f"Reply({self.text!r}, finish_reason={self.finish_reason!r})"

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return reply_bundle(self.text, summary(self))


def summary(reply: Reply) -> str:
    usage, speed = reply.usage, tokens_per_second(reply._deltas, reply.usage)
    written, prompt, cached = usage.completion_tokens, usage.prompt_tokens, usage.cached_tokens
    parts = [
        "" if written is None else f"{written:,} token{'s' * (written != 1)}",
        f"{speed:.1f} tokens/s" if speed else "",
        f"first after {reply._deltas[0].elapsed_s:.2f} s" if reply._deltas else "",
        "" if prompt is None or cached is None else f"{cached:,} of {prompt:,} prompt tokens cached",
        {"length": "cut off at the token limit", "cancelled": "stopped"}.get(reply.finish_reason, ""),
    ]
    return " · ".join(filter(None, parts))
