"""Take an image's features at the decoder's input, and put them back there in a packed row of tokens.

How a model passes features from its encoder differs by family and by version of transformers. What its
decoder is given does not.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.engines.batching.multimodal import MultiModalInputs
from workbench.engines.batching.sequence import Sequence
from workbench.types.media import Media

# Each has a row for each token: the embedding, then what some models add in deeper layers.
# They stay on the CPU, since no plan has room for them on a GPU.
Features = list[Tensor]
DecoderInputs = dict[str, Any]

_EMBEDDINGS, _DEEPER, _DEEPER_PLACES = "inputs_embeds", "deepstack_visual_embeds", "visual_pos_masks"
# The encoder's thread and the engine's run the same model.
_visitor: ContextVar[Callable[[DecoderInputs], None] | None] = ContextVar("decoder visitor", default=None)


@dataclass(eq=False, kw_only=True)
class TensorInputs(MultiModalInputs):
    """TensorInputs adds a prompt's position ids and image features."""

    positions: Tensor  # by axis and token
    remake: Callable[[Media], dict[str, Any]] | None = None  # the encoder's inputs, if they were not kept
    features: dict[bytes, Features] = field(default_factory=dict)


class Piece(NamedTuple):
    """A Piece is a run of consecutive tokens of one sequence."""

    sequence: Sequence
    start: int
    token_ids: list[int]


class _EncodedError(Exception):
    """This ends a forward pass once the features have reached the decoder."""


def placeholder_ids(config: Any) -> set[int]:
    found = (getattr(config, f"{modality}_token_id", None) for modality in ("image", "video"))
    return {token_id for token_id in found if token_id is not None}


def hook_decoder(model: Any) -> None:
    """Let `encode` and `run_row` reach the inputs of the model's decoder."""

    def hook(_module: nn.Module, _args: object, inputs: DecoderInputs) -> None:
        if visit := _visitor.get():
            visit(inputs)

    model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True)


def encode(model: Any, inputs: dict[str, Any], *, with_logits: bool = False) -> tuple[Features, Any]:
    """Run the library's own pass on a processor's inputs, and return the features of its placeholders.

    The pass ends before the decoder, unless its logits are wanted too.
    """
    token_ids, features = inputs["input_ids"], Features()
    is_placeholder = torch.isin(token_ids, token_ids.new_tensor(list(placeholder_ids(model.config))))

    def take(given: DecoderInputs) -> None:
        embeddings = given[_EMBEDDINGS][is_placeholder.to(given[_EMBEDDINGS].device)]
        features.extend(rows.cpu() for rows in (embeddings, *(given.get(_DEEPER) or ())))
        if not with_logits:
            raise _EncodedError

    with _visiting(take), suppress(_EncodedError):
        return features, model(**inputs, use_cache=False).logits[0]
    return features, None


def run_row(model: Any, device: torch.device, pieces: list[Piece], **arguments: Any) -> Any:
    """Run the model on pieces that are packed into one row. `arguments` may replace the position ids."""
    token_ids = [token_id for piece in pieces for token_id in piece.token_ids]
    inputs = {
        "input_ids": torch.tensor([token_ids], device=device),
        "position_ids": _positions(pieces, device),
    }
    places, shares = _features_in(pieces)

    def put(given: DecoderInputs) -> None:
        embeddings = given[_EMBEDDINGS]
        first, *deeper = (torch.cat(layer).to(embeddings) for layer in zip(*shares, strict=True))
        embeddings[0, places] = first
        if deeper:
            given[_DEEPER], given[_DEEPER_PLACES] = (
                deeper,
                torch.zeros_like(embeddings[..., 0], dtype=torch.bool),
            )
            given[_DEEPER_PLACES][0, places] = True

    with _visiting(put if places else None):
        return model(**{name: value for name, value in (inputs | arguments).items() if value is not None})


@contextmanager
def _visiting(visit: Callable[[DecoderInputs], None] | None) -> Iterator[None]:
    token = _visitor.set(visit)
    try:
        yield
    finally:
        _visitor.reset(token)


def _positions(pieces: list[Piece], device: torch.device) -> Tensor:
    if not any(piece.sequence.mm_inputs for piece in pieces):
        positions = [piece.start + at for piece in pieces for at in range(len(piece.token_ids))]
        return torch.tensor([positions], device=device)
    by_piece = list(map(_positions_by_axis, pieces))
    num_axes = max(map(len, by_piece))
    by_axis = torch.cat([own.expand(num_axes, -1) for own in by_piece], dim=1).to(device)
    return by_axis[:, None] if num_axes > 1 else by_axis


def _positions_by_axis(piece: Piece) -> Tensor:
    plain = torch.arange(piece.start, piece.start + len(piece.token_ids), device="cpu")
    mm_inputs = piece.sequence.mm_inputs
    if not isinstance(mm_inputs, TensorInputs):
        return plain[None]
    within = plain.clamp(max=len(mm_inputs.token_ids) - 1)  # beyond the prompt, each axis counts on
    return mm_inputs.positions[:, within] + (plain - within)


def _features_in(pieces: list[Piece]) -> tuple[list[int], list[Features]]:
    """Return the places of a row's image tokens, and each image's features for them.

    A placeholder that the model wrote itself, or that a raw prompt holds, stays a token as any other.
    """
    places: list[int] = []
    shares: list[Features] = []
    offset = 0
    for sequence, start, own in pieces:
        if isinstance(mm_inputs := sequence.mm_inputs, TensorInputs):
            for placeholder in mm_inputs.placeholders:
                low, high = (bisect_left(placeholder.positions, end) for end in (start, start + len(own)))
                if low < high:
                    places += (offset + position - start for position in placeholder.positions[low:high])
                    shares.append([rows[low:high] for rows in mm_inputs.features[placeholder.key]])
        offset += len(own)
    return places, shares
