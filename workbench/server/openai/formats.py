"""Format replies as OpenAI's text completions, and their usage. ChatFormat does the same for chats."""

from typing import Any, Protocol

from workbench.types.events import Round, Token, Usage

Json = dict[str, Any]


class ResponseFormat(Protocol):
    """A ResponseFormat supplies the parts of a response that differ between the two routes."""

    whole_object: str
    chunk_object: str
    calls_reason: str  # the finish reason of a reply that calls tools
    has_prompt_per_choice: bool  # or its details are fields of the response

    def opening(self) -> Json | None:
        """Return the content of a choice's first chunk, if one comes before its text."""

    def content(self, round_: Round, first_index: int, *, streaming: bool) -> Json:
        """Return a choice's content. `first_index` is the number of tool calls that were sent before."""

    def logprobs(self, tokens: list[Token], offset: int) -> Json:
        """Return a choice's log-probabilities. `offset` is the first token's position in the text."""


class CompletionFormat:
    """This is the format of /v1/completions."""

    whole_object = chunk_object = "text_completion"
    calls_reason = "stop"
    has_prompt_per_choice = True

    def opening(self) -> Json | None:
        return None

    def content(self, round_: Round, first_index: int, *, streaming: bool) -> Json:
        return {"text": round_.text}

    def logprobs(self, tokens: list[Token], offset: int) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(max(0, offset))
            offset += count_characters(token)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            # Parts of characters can share a spelling; the likeliest is written last, and stays.
            "top_logprobs": [
                None
                if token.logprob is None
                else {t.text: t.logprob for t in (token, *token.alternatives[::-1])}
                for token in tokens
            ],
            "text_offset": offsets,
        }


def count_characters(token: Token) -> int:
    """Count the characters that begin in this token."""
    return sum(byte & 0xC0 != 0x80 for byte in token.utf8)


def usage(usages: list[Usage], choices_per_prompt: int) -> Json | None:
    """Sum the choices' usage, counting each prompt once. What an attached server did not count is null."""
    prompts = usages[::choices_per_prompt]
    prompt_tokens = _total([item.prompt_tokens for item in prompts])
    completion_tokens = _total([item.completion_tokens for item in usages])
    cached_tokens = _total([item.cached_tokens for item in prompts])
    reasoning_tokens = _total([item.reasoning_tokens for item in usages])
    if prompt_tokens is None or completion_tokens is None:
        return None
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": None if cached_tokens is None else {"cached_tokens": cached_tokens},
        "completion_tokens_details": None
        if reasoning_tokens is None
        else {"reasoning_tokens": reasoning_tokens},
    }


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
