"""RowResult is the outcome of one row."""

from typing import Any, NamedTuple


class RowResult(NamedTuple):
    """A RowResult holds one row's reply, or the error that it has instead."""

    text: str | None = None
    finish_reason: str | None = "error"
    probabilities: list[float] | None = None  # in the order of the choices
    num_tokens: int = 0  # the lowest token limit that is known to give this result
    error: str | None = None
    value: Any = None  # the text, parsed if there is a schema
    # No checkpoint holds these two.
    prompt_tokens: int | None = None
    token_ids: list[int] | None = None


NOT_RUN = RowResult(finish_reason=None, error="Not run.")
