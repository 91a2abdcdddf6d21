"""Lay a LoRA out for the kernel that applies it within the fused layers."""

import numpy as np

from workbench.engines.runners.fused.layers import PROJECTIONS, FusedLayers, PackedLayer, part_index
from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.pool import Array, address, zeros
from workbench.engines.runners.lora import Lora, check_shape, unfit

_MATRIX_OF = {part: name for name, parts in PROJECTIONS.items() for part in parts}


class PackedAdapter:
    """A PackedAdapter has a `jobs.LOW_RANK` record for each linear layer of the model, at `address`."""

    def __init__(self, lora: Lora, fused: FusedLayers) -> None:
        first, lanes = fused.layers[0], fused.pool.target.lanes
        for (layer, part), matrices in lora.items():
            if layer >= len(fused.layers) or part not in _MATRIX_OF:
                raise unfit(f"It changes {part} of layer {layer}, which this model lacks.")
            num_inputs = getattr(first, _MATRIX_OF[part]).num_inputs
            check_shape((layer, part), matrices, num_inputs, _sizes(first, _MATRIX_OF[part])[part])
        self.matrices = frozenset(_MATRIX_OF[part] for _, part in lora)
        self._columns = {part: _columns(first, part, lanes) for part in {part for _, part in lora}}
        self._table = np.zeros(part_index(len(fused.layers), PROJECTIONS["qkv"][0]), jobs.LOW_RANK)
        self.address = address(self._table)
        ranks = {key: len(down) + -len(down) % jobs.RANK_GROUP for key, (down, _) in lora.items()}
        sizes = {key: _aligned(ranks[key] * lora[key].down.shape[1]) for key in lora}
        total = sum(sizes[key] + _aligned(ranks[key] * self._columns[key[1]][1].size) for key in lora)
        self._weights = rest = zeros(total, is_dense=True)
        for key in sorted(lora, key=lambda key: part_index(*key)):  # the order in which they are read
            (down, up), rank, (columns, outputs) = lora[key], ranks[key], self._columns[key[1]]
            own_down, own_up = rest, rest[sizes[key] :]
            own_down[: down.size] = down.ravel()
            packed = own_up[: rank * outputs.size].reshape(len(columns), rank, lanes)
            packed[:, : len(down)] = np.vstack([up, np.zeros_like(up[:1])])[outputs].transpose(0, 2, 1)
            self._table[part_index(*key)] = (
                rank,
                address(own_down),
                address(own_up),
                address(columns),
                len(columns),
            )
            rest = own_up[_aligned(packed.size) :]


def _aligned(count: int) -> int:
    return count + -count % 16


def _sizes(layer: PackedLayer, name: str) -> dict[str, int]:
    """Return the number of outputs of each linear layer that a matrix is made of."""
    settings = layer.settings
    if name != "qkv":
        return dict.fromkeys(PROJECTIONS[name], getattr(layer, name).num_outputs)
    counts = (settings.num_heads, settings.num_kv_heads, settings.num_kv_heads)
    return {part: count * settings.head_size for part, count in zip(PROJECTIONS[name], counts, strict=True)}


def _columns(layer: PackedLayer, part: str, lanes: int) -> tuple[Array, Array]:
    """Return where each vector of a part lies in packed order, and which output each lane has, or -1."""
    sizes = _sizes(layer, name := _MATRIX_OF[part])
    numbers = [np.arange(1, size + 1) * (own == part) for own, size in sizes.items()]
    vectors = getattr(layer, name).in_packed_order(np.concatenate(numbers)).reshape(-1, lanes)
    used = np.flatnonzero(vectors.any(1))
    return used * lanes, vectors[used] - 1
