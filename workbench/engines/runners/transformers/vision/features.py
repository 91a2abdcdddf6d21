"""Hold the vision encoder's features, and place them in a packed row of tokens."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.engines.batching.multimodal import MultiModalInputs
from workbench.engines.batching.sequence import Sequence
from workbench.types.media import Media


@dataclass(frozen=True)
class Features:
    """Features holds the encoder's output for one image or video.

    It stays on the CPU, since no plan has room for it on a GPU.
    """

    modality: str
    layers: list[Tensor]  # a row for each token: its embedding, then what some models add in deeper layers
    kind: type  # of the library's output
    is_listed: bool  # there, the rows are a list of tensors and not one

    @classmethod
    def of(cls, modality: str, output: Any) -> "Features":
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        rows = [torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]).cpu() for layer in layers]
        return cls(modality, rows, type(output), not isinstance(output.pooler_output, Tensor))

    def output_with(self, layers: list[Tensor]) -> Any:
        """Wrap rows in the library's own output class."""
        first, *deeper = ([rows] if self.is_listed else rows[None] for rows in layers)
        return self.kind(pooler_output=first, **({"deepstack_features": deeper} if deeper else {}))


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


def placeholder_ids(config: Any) -> dict[str, int]:
    found = {modality: getattr(config, f"{modality}_token_id", None) for modality in ("image", "video")}
    return {modality: token_id for modality, token_id in found.items() if token_id is not None}


def row_inputs(model: Any, device: torch.device, pieces: list[Piece]) -> dict[str, Any]:
    """Return the model's keyword arguments for pieces that are packed into one row."""
    token_ids = [token_id for piece in pieces for token_id in piece.token_ids]
    inputs: dict[str, Any] = {"input_ids": torch.tensor([token_ids], device=device)}
    if not any(piece.sequence.mm_inputs for piece in pieces):
        positions = [piece.start + at for piece in pieces for at in range(len(piece.token_ids))]
        return inputs | {"position_ids": torch.tensor([positions], device=device)}
    by_piece = list(map(_positions, pieces))
    num_axes = max(map(len, by_piece))
    by_axis = torch.cat([own.expand(num_axes, -1) for own in by_piece], dim=1).to(device)
    inputs["position_ids"] = by_axis[:, None] if num_axes > 1 else by_axis
    outputs = {
        modality: output
        for modality, token_id in placeholder_ids(model.config).items()
        if (output := _gather(model, pieces, modality, token_id, token_ids))
    }
    return inputs | ({"mm_encoder_outputs": outputs} if outputs else {})


def _positions(piece: Piece) -> Tensor:
    plain = torch.arange(piece.start, piece.start + len(piece.token_ids), device="cpu")
    mm_inputs = piece.sequence.mm_inputs
    if not isinstance(mm_inputs, TensorInputs):
        return plain[None]
    within = plain.clamp(max=len(mm_inputs.token_ids) - 1)  # beyond the prompt, each axis counts on
    return mm_inputs.positions[:, within] + (plain - within)


def _gather(model: Any, pieces: list[Piece], modality: str, token_id: int, token_ids: list[int]) -> Any:
    """Return the encoder output of one modality for a packed row, or None if it has none.

    The model substitutes the given features for all placeholder tokens of the row, in order.
    """
    shares: list[tuple[int, Features, slice]] = []
    offset = 0
    for sequence, start, own in pieces:
        if isinstance(mm_inputs := sequence.mm_inputs, TensorInputs):
            for placeholder in mm_inputs.placeholders:
                low, high = (bisect_left(placeholder.positions, end) for end in (start, start + len(own)))
                if low < high and (features := mm_inputs.features[placeholder.key]).modality == modality:
                    shares.append((offset + placeholder.positions[low] - start, features, slice(low, high)))
        offset += len(own)
    if not shares:
        return None
    places, form = [at for at, other in enumerate(token_ids) if other == token_id], shares[0][1]
    layers = [rows.new_zeros((len(places), rows.shape[1])) for rows in form.layers]
    if sum(rows.stop - rows.start for *_, rows in shares) < len(places):
        # A model may write the placeholder itself, and a raw prompt may hold it. Then it is a token as any.
        layers[0][:] = model.get_input_embeddings()(torch.tensor(token_id, device=model.device)).cpu()
    for first, features, rows in shares:
        at = bisect_left(places, first)
        for layer, own_layer in zip(layers, features.layers, strict=True):
            layer[at : at + rows.stop - rows.start] = own_layer[rows]
    return form.output_with([layer.to(model.device) for layer in layers])
