"""Multiply rows by a float32 matrix where it lies, since a trainer may change it at any step."""

from itertools import zip_longest
from typing import Any

from numba import types
from numba.core import cgutils

from workbench.engines.runners.kernels.cpu.source.linear import TASKS_PER_THREAD
from workbench.engines.runners.kernels.cpu.source.simd import (
    FLOATS,
    I64,
    INTEGERS,
    LANES,
    TILE_ROWS,
    Arguments,
    emit_fma,
    emit_load,
    emit_store,
    floats,
    kernel,
    operation,
)
from workbench.engines.runners.kernels.cpu.source.tiles import VECTORS, plus, prefetch

_HEIGHT, _WIDTH = VECTORS, TILE_ROWS  # the rows and outputs whose sums fill the registers
_MAX_ROWS = 64  # of one task, so that they stay in the cache
_LEAST_PRODUCTS = 2**18  # of a job that is worth sharing


@kernel
def count_tasks(arguments: Arguments, num_rows: int, num_threads: int) -> int:
    is_small = num_rows * arguments.num_inputs * arguments.num_outputs < _LEAST_PRODUCTS
    return -(-num_rows // _MAX_ROWS) * (1 if is_small else TASKS_PER_THREAD * num_threads)


@kernel
def run_task(arguments: Arguments, num_rows: int, task: int, num_tasks: int, scratch: int) -> None:
    """Compute one band of rows, for one run of adjacent outputs."""
    num_runs, num_groups = num_tasks // -(-num_rows // _MAX_ROWS), -(-arguments.num_outputs // _WIDTH)
    first, run, stride = task // num_runs * _MAX_ROWS, task % num_runs, 4 * arguments.num_inputs
    num_tiles = -(-min(_MAX_ROWS, num_rows - first) // _HEIGHT)
    step = -(-4 * LANES * _WIDTH // num_tiles)  # between them, the tiles prefetch the weights that come next
    for group in range(run * num_groups // num_runs, (run + 1) * num_groups // num_runs):
        column = group * _WIDTH
        weights, width = arguments.weights + column * stride, min(_WIDTH, arguments.num_outputs - column)
        for tile in range(num_tiles):
            row = first + tile * _HEIGHT
            ahead = weights + _WIDTH * stride + tile * _WIDTH * stride // num_tiles
            height = min(_HEIGHT, num_rows - row)
            _tile(arguments.inputs + row * stride, height, weights, width, stride, scratch, ahead, step)
            for r in range(height):
                outputs = floats(arguments.outputs + 4 * ((row + r) * arguments.num_outputs + column))
                for c in range(width):
                    outputs[c] = floats(scratch)[r * _WIDTH + c]
                    if arguments.bias:
                        outputs[c] += floats(arguments.bias)[column + c]


@operation(types.void, *[types.int64] * 8)
def _tile(
    builder: Any,
    inputs: Any,
    height: Any,
    weights: Any,
    width: Any,
    stride: Any,
    sums: Any,
    ahead: Any,
    step: Any,
) -> None:
    """Write the dot products of a full tile. A smaller one repeats its first row or output."""

    def starts(first: Any, count: Any, most: int) -> list[Any]:
        return [
            builder.select(builder.icmp_signed("<", I64(at), count), plus(builder, first, at, stride), first)
            for at in range(most)
        ]

    rows, columns = starts(inputs, height, _HEIGHT), starts(weights, width, _WIDTH)
    registers = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in columns] for _ in rows]
    with cgutils.for_range(builder, builder.udiv(stride, I64(4 * LANES))) as loop:
        prefetch(builder, plus(builder, ahead, loop.index, step), 2 * 4 * LANES)
        values = [emit_load(builder, plus(builder, row, loop.index, 4 * LANES), FLOATS) for row in rows]
        for c, column in enumerate(columns):
            weight = emit_load(builder, plus(builder, column, loop.index, 4 * LANES), FLOATS)
            for value, own in zip(values, registers, strict=True):
                builder.store(emit_fma(builder, value, weight, builder.load(own[c])), own[c])
    vectors = [builder.load(register) for own in registers for register in own]
    for at, totals in enumerate(_totals(builder, vectors)):
        emit_store(builder, plus(builder, sums, at, 4 * LANES), totals)


def _totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """Emit the sum of each vector's lanes, side by side. Each round adds up neighboring lanes."""
    evens, odds = (INTEGERS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    for _ in range(LANES.bit_length() - 1):
        vectors = [
            builder.fadd(builder.shuffle_vector(a, b, evens), builder.shuffle_vector(a, b, odds))
            for a, b in zip_longest(vectors[::2], vectors[1::2], fillvalue=FLOATS(None))
        ]
    return vectors
