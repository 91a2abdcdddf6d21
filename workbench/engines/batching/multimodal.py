"""What the batching engine needs of a model that takes images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from workbench.engines.text.tokenizer import Conversation, Variables
from workbench.types.media import Media


@dataclass(frozen=True)
class PlaceholderRange:
    """One image or video of a prompt."""

    media: Media
    key: bytes  # stands for its content, and for how it was processed
    positions: list[int]  # of the tokens that its features replace


@dataclass(eq=False)
class MultiModalInputs:
    """A prompt with images. The runner's own subclass holds their tensors."""

    token_ids: list[int]
    placeholders: list[PlaceholderRange]
    bidirectional_spans: list[range] = field(
        default_factory=list
    )  # tokens that attend to each other in both directions
    are_spans_windowed: bool = False  # they do so only in layers with a sliding window


class MultiModalEncoder(Protocol):
    """Neither `read` nor `encode` runs on the engine's thread: either may take many seconds."""

    def read(self, conversation: Conversation, variables: Variables, media: list[Media]) -> MultiModalInputs:
        """Each of `media` has its mark in the conversation."""

    def load_cached(self, mm_inputs: MultiModalInputs) -> bool:
        """Give it the features that were encoded before. Returns whether those are all."""

    def encode(self, mm_inputs: MultiModalInputs, on_progress: Callable[[], None]) -> None:
        """Give it the others. `on_progress` is called often, and raises to break the work off."""
