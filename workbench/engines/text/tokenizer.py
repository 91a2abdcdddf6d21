"""What the engine needs of a tokenizer."""

from typing import Any, Protocol

Conversation = list[dict[str, Any]]
Variables = dict[str, Any]  # for the template: tools, and switches such as enable_thinking


class Tokenizer(Protocol):
    """Some threads encode while another asks for bytes."""

    vocab_size: int
    """Ids below this one are valid input."""

    end_ids: frozenset[int]
    control_ids: frozenset[int]

    template: str
    """The chat template's source. Empty if there is none."""

    adds_leading_space: bool
    """SentencePiece starts every text with a space that is no part of it."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt: control tokens in it count as such."""

    def render_chat(self, conversation: Conversation, variables: Variables) -> str:
        """The chat template's output. Raises whatever the template raises."""

    def encode_chat(self, conversation: Conversation, variables: Variables) -> list[int]:
        """Only the template writes control tokens: in a message they are ordinary text."""

    def find(self, spelling: str) -> int | None:
        """The token that the vocabulary spells so."""

    def token_bytes(self, token_id: int) -> bytes: ...


def spell(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """With its control tokens."""
    text = b"".join(map(tokenizer.token_bytes, token_ids)).decode(errors="replace")
    return text.removeprefix(" ") if tokenizer.adds_leading_space else text
