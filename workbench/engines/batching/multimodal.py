"""The batching engine handles a model's images and videos through these types."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from workbench.engines.text.tokenizer import Conversation, Variables
from workbench.types.media import Media


@dataclass(frozen=True)
class PlaceholderRange:
    """A PlaceholderRange locates one image or video in a prompt."""

    media: Media
    key: bytes  # stands for its content, and for how it was processed
    positions: list[int]  # of the tokens that its features replace


@dataclass(eq=False)
class MultiModalInputs:
    """MultiModalInputs is a tokenized prompt with images. The runner's own subclass holds their tensors."""

    token_ids: list[int]
    placeholders: list[PlaceholderRange]
    # The tokens of each span attend to each other in both directions.
    bidirectional_spans: list[range] = field(default_factory=list)
    are_spans_windowed: bool = False  # they do so only in layers with a sliding window


class MultiModalEncoder(Protocol):
    """A MultiModalEncoder tokenizes prompts with images, and computes the images' features.

    Neither `read` nor `encode` runs on the engine's thread: either may take many seconds.
    """

    def read(self, conversation: Conversation, variables: Variables, media: list[Media]) -> MultiModalInputs:
        """Run the model's processor on a conversation, which holds the mark of each of `media`."""

    def load_cached(self, mm_inputs: MultiModalInputs) -> bool:
        """Attach the cached features to `mm_inputs`. Return whether none is missing."""

    def encode(self, mm_inputs: MultiModalInputs, on_progress: Callable[[], None]) -> None:
        """Compute the missing features. `on_progress` is called often, and raises to abort the work."""
