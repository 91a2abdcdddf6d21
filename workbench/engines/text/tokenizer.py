"""What the engine needs of a tokenizer."""

from typing import Any, Protocol

Conversation = list[dict[str, Any]]


class Tokenizer(Protocol):
    """One thread encodes while another asks for bytes."""

    vocab_size: int
    """Ids below this one are valid input."""

    end_ids: frozenset[int]
    control_ids: frozenset[int]

    has_template: bool

    adds_leading_space: bool
    """SentencePiece starts every text with a space that is no part of it."""

    def encode(self, text: str) -> list[int]:
        """A raw prompt: control tokens in it count as such."""

    def render_chat(self, conversation: Conversation) -> str:
        """The chat template's output. Raises whatever the template raises."""

    def encode_chat(self, conversation: Conversation) -> list[int]:
        """Only the template writes control tokens: in a message they are ordinary text."""

    def token_bytes(self, token_id: int) -> bytes: ...
