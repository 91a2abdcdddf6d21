"""A LinearMethod packs a weight in one format, and a PackedMatrix applies it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.engines.runners.kernels.cpu import formats, jobs
from workbench.engines.runners.kernels.cpu.formats import BFLOAT16, FLOAT16, FLOAT32, GROUP, INT4, INT8
from workbench.engines.runners.kernels.cpu.pool import (
    Arguments,
    Array,
    Job,
    Program,
    ThreadPool,
    address,
)

# numpy has no bfloat16, so an array of uint16 stands for one.
_FORMAT_OF = {np.dtype(np.float32): FLOAT32, np.dtype(np.uint16): BFLOAT16, np.dtype(np.float16): FLOAT16}


def widened(weight: Array) -> Array:
    """Return stored weights as a new array of float32, exactly."""
    if weight.dtype == np.uint16:
        return (weight.astype(np.uint32) << 16).view(np.float32)
    return np.array(weight, np.float32)


def narrowed(weight: Array) -> Array:
    """Return float32 weights in 16 bits, if that changes none of them."""
    if weight.dtype != np.float32:
        return weight
    words = weight.view(np.uint16)
    if not words[:, ::2].any():
        return words[:, 1::2]
    with np.errstate(over="ignore"):
        # Most float32 weights show it in their first row.
        is_exact = all(np.array_equal(part.astype(np.float16), part) for part in (weight[0], weight))
    return weight.astype(np.float16) if is_exact else weight


@dataclass(frozen=True)
class LinearMethod:
    """A LinearMethod keeps weights exactly, in as few bits as that takes, or quantizes them."""

    pool: ThreadPool
    quantize: str | None = None

    @property
    def for_vocabulary(self) -> "LinearMethod":
        return LinearMethod(self.pool, formats.for_vocabulary(self.quantize))

    def pack(
        self, parts: Sequence[Array], biases: Sequence[Array | None] = (), activation: int = jobs.PLAIN
    ) -> "PackedMatrix":
        """Pack matrices that have a row for each output, as one.

        With an activation, the two parts are the gate and what it multiplies.
        """
        parts = list(map(np.ascontiguousarray, parts))
        parts = parts if self.quantize else list(map(narrowed, parts))
        if len({part.dtype for part in parts}) > 1:
            parts = list(map(widened, parts))
        parts = list(map(np.ascontiguousarray, parts))
        if len({part.shape[1:] for part in parts}) > 1 or (activation and parts[0].shape != parts[1].shape):
            raise ValueError("the shapes of its weights do not fit each other")
        source_format = _FORMAT_OF[parts[0].dtype]
        kind = formats.chosen(source_format, self.quantize)
        matrix = PackedMatrix(self.pool, kind, parts[0].shape[1], sum(map(len, parts)), activation)
        rows = np.concatenate([address(part) + np.arange(len(part)) * part[0].nbytes for part in parts])
        arguments = Arguments(
            jobs.PACK_ARGUMENTS,
            sources=matrix.in_packed_order(rows),
            source_format=source_format,
            **matrix.layout,
        )
        self.pool.run(Program([(jobs.PACK, arguments)]), 1)
        if any(bias is not None for bias in biases):
            whole = [
                np.zeros(len(part), np.float32) if bias is None else widened(bias)
                for part, bias in zip(parts, biases, strict=True)
            ]
            matrix.bias = matrix.in_packed_order(np.concatenate(whole))
        return matrix


class PackedMatrix:
    """A PackedMatrix holds weights in panels. `source.packing` describes those."""

    def __init__(
        self, pool: ThreadPool, weight_format: int, num_inputs: int, num_columns: int, activation: int
    ) -> None:
        self._pool, self._format, self._activation, self._panel = (
            pool,
            weight_format,
            activation,
            pool.target.panel,
        )
        self.num_inputs, self._num_columns = num_inputs, num_columns
        self.num_outputs = num_columns // 2 if activation else num_columns
        self._num_panels = -(-num_columns // self._panel)
        shape = (
            self._num_panels,
            -(-num_inputs // GROUP),
            formats.num_bytes(weight_format, GROUP * self._panel),
        )
        self._weights = pool.allocate(int(np.prod(shape))).reshape(shape)
        self.bias: Array | None = None
        self._own: tuple[Arguments, Program] | None = None

    @property
    def format_name(self) -> str:
        return formats.NAMES[self._format]

    @property
    def num_bytes(self) -> int:
        return self._weights.nbytes

    @property
    def width(self) -> int:
        """Return the number of columns in packed order, with their padding."""
        return self._num_panels * self._panel

    @property
    def layout(self) -> dict[str, object]:
        return {
            "weights": self._weights,
            "format": self._format,
            "num_inputs": self.num_inputs,
            "num_panels": self._num_panels,
        }

    def in_packed_order(self, values: Array) -> Array:
        """Reorder and pad the last axis, which has an entry for each row of the parts."""
        if values.shape[-1] != self._num_columns:
            raise ValueError("the shapes of its weights do not fit each other")
        places, half = np.arange(self.num_outputs), self._panel // 2
        if self._activation:
            gates = places // half * self._panel + places % half
            places = np.concatenate([gates, gates + half])
        packed = np.zeros((*values.shape[:-1], self._num_panels * self._panel), values.dtype)
        packed[..., places] = values
        return packed

    def jobs_for(self, inputs: Array, outputs: Array, room: Array, addend: Array | None = None) -> list[Job]:
        """Return the jobs that multiply the rows of one buffer into those of another.

        They may write `formats.rounded_row_bytes` of `room` for each row.
        """
        return self._jobs(self._arguments(inputs=inputs, outputs=outputs, rounded=room, addend=addend))

    def apply(self, rows: Array, addend: Array | None = None) -> Array:
        """Return the product for each row. A row of `addend` is added before any activation."""
        if rows.shape[1:] != (self.num_inputs,) or (addend is not None and len(addend) != len(rows)):
            raise ValueError(f"rows of the shape {rows.shape} do not fit {self.num_inputs} inputs")
        if self._own is None:
            self._own = (arguments := self._arguments()), Program(self._jobs(arguments))
        arguments, program = self._own
        rows = np.ascontiguousarray(rows, np.float32)
        outputs = np.empty((len(rows), self.num_outputs), np.float32)
        arguments.update(inputs=address(rows), outputs=address(outputs))
        if self._format >= INT8:
            room = np.empty((len(rows), formats.rounded_row_bytes(self.num_inputs)), np.uint8)
            arguments.update(rounded=address(room))
        addend = None if addend is None else self.in_packed_order(addend.astype(np.float32))
        arguments.update(addend=address(addend))
        self._pool.run(program, len(rows))
        return outputs

    def _arguments(self, **buffers: Array | None) -> Arguments:
        fields = {"num_outputs": self.num_outputs, "bias": self.bias, "activation": self._activation}
        return Arguments(jobs.LINEAR_ARGUMENTS, **self.layout, **fields, **buffers)

    def _jobs(self, arguments: Arguments) -> list[Job]:
        kinds = (jobs.ROUND, jobs.LINEAR) if self._format >= INT8 else (jobs.LINEAR,)
        return [(kind, arguments) for kind in kinds]

    def rows(self, indexes: Array) -> Array:
        """Return some rows of the matrix as float32, as an embedding looks them up. It has no activation."""
        if len(indexes) and not 0 <= indexes.min() <= indexes.max() < self.num_outputs:
            raise IndexError("a token id lies outside the embeddings")
        panel, half, kind = self._panel, self._panel // 2, self._format
        panels, columns = np.divmod(indexes, panel)
        if kind < INT8:
            stored = self._weights.view((np.float32, np.uint16, np.float16)[kind]).reshape(
                self._num_panels, -1, panel
            )
            places = columns % half * 2 + columns // half if kind == BFLOAT16 else columns
            return widened(stored[panels, : self.num_inputs, places])
        scales = self._weights[:, :, : 2 * panel].view(np.float16)[panels, :, columns]
        packed = self._weights[:, :, 2 * panel :].view(np.int8)
        packed = packed.reshape(*packed.shape[:2], GROUP // 2, -1, 2)
        whole = packed[panels, :, :, columns % packed.shape[3]].reshape(len(indexes), -1, GROUP)
        if kind == INT4:
            whole = np.where((columns < half)[:, None, None], whole << 4, whole) >> 4
        return (whole * widened(scales)[:, :, None]).reshape(len(indexes), -1)[:, : self.num_inputs]


def main_format(matrices: Iterable[PackedMatrix]) -> str:
    """Return the name of the format that most weights have, or "plain" if there are none."""
    counts: Counter[str] = Counter(plain=0)
    for matrix in matrices:
        counts[f"packed-{matrix.format_name}"] += matrix.num_inputs * matrix.num_outputs
    return counts.most_common(1)[0][0]
