"""Multiply rows by a packed matrix, with the bias and any gated activation."""

from numpy import float32

from workbench.engines.runners.kernels.cpu import formats
from workbench.engines.runners.kernels.cpu.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    GROUP,
    INT8,
    ROUNDED_GROUP_BYTES,
)
from workbench.engines.runners.kernels.cpu.jobs import PLAIN, SILU
from workbench.engines.runners.kernels.cpu.source import tiles
from workbench.engines.runners.kernels.cpu.source.quantized_tiles import int4_tile, int8_tile
from workbench.engines.runners.kernels.cpu.source.simd import (
    LANES,
    PANEL,
    TILE_ROWS,
    Arguments,
    Floats,
    exp,
    floats,
    fma,
    highest,
    kernel,
    load,
    maximum,
    splat,
    store,
    store_int16,
    total,
)

GROUP_BYTES = tuple(formats.num_bytes(own, GROUP * PANEL) for own in range(len(formats.BITS)))
_DEPTH = 4 * GROUP  # this many rows of a panel stay in the nearest cache, while all tiles use them
_MAX_ROWS = 24 * TILE_ROWS  # of one task
TASKS_PER_THREAD = 6  # so that a slow thread leaves little to wait for
_AHEAD_BYTES = 4096
_SUM_STRIDE = 4 * PANEL
_TINY, _SMALLEST_STEP = float32(1e-30), float32(1 / 32767)


@kernel
def count_tasks(arguments: Arguments, num_rows: int, num_threads: int) -> int:
    num_runs = (
        arguments.num_panels
        if num_rows > TILE_ROWS
        else min(arguments.num_panels, TASKS_PER_THREAD * num_threads)
    )
    return -(-num_rows // _MAX_ROWS) * num_runs


@kernel
def run_task(arguments: Arguments, num_rows: int, task: int, num_tasks: int, scratch: int) -> None:
    """Compute one band of rows, for one run of adjacent panels."""
    num_bands = -(-num_rows // _MAX_ROWS)
    num_runs = num_tasks // num_bands
    band, run = task // num_runs, task % num_runs
    first, end = band * num_rows // num_bands, (band + 1) * num_rows // num_bands
    for panel in range(run * arguments.num_panels // num_runs, (run + 1) * arguments.num_panels // num_runs):
        _multiply(arguments, panel, first, end - first, scratch)
        for row in range(first, end):
            _finish_row(arguments, panel, row, floats(scratch + (row - first) * _SUM_STRIDE))


@kernel
def round_row(arguments: Arguments, row: int, scratch: int) -> None:
    """Round a row of inputs to 16 bits, with a scale for each group."""
    size, zero = arguments.num_inputs, splat(float32(0))
    for k in range(0, size, GROUP):
        values = floats(arguments.inputs + 4 * (row * size + k))
        if k + GROUP > size:
            for at in range(GROUP):
                floats(scratch)[at] = values[at] if k + at < size else float32(0)
            values = floats(scratch)
        top, poison = splat(_TINY), zero
        for at in range(0, GROUP, LANES):
            value = load(values, at)
            top, poison = maximum(maximum(value, zero - value), top), fma(value, zero, poison)
        scale = highest(top) * _SMALLEST_STEP + total(poison)  # an input that is not finite makes it NaN
        group = arguments.rounded + (row * -(-size // GROUP) + k // GROUP) * ROUNDED_GROUP_BYTES
        for at in range(0, GROUP, LANES):
            store_int16(group + 2 * at, load(values, at) * splat(float32(1) / scale))
        floats(group + 2 * GROUP)[0] = scale


@kernel
def _multiply(arguments: Arguments, panel: int, first_row: int, num_rows: int, sums: int) -> None:
    kind, size = arguments.format, arguments.num_inputs
    group_bytes, num_groups, num_tiles = GROUP_BYTES[kind], -(-size // GROUP), -(-num_rows // TILE_ROWS)
    rows, stride, input_bytes = arguments.inputs, 4 * size, 4 * GROUP
    if kind >= INT8:
        rows, stride, input_bytes = arguments.rounded, num_groups * ROUNDED_GROUP_BYTES, ROUNDED_GROUP_BYTES
    # Between them, the tiles prefetch the weights that come next.
    distance = _AHEAD_BYTES if num_tiles == 1 else _DEPTH // GROUP * group_bytes
    step = -(-group_bytes // (GROUP * num_tiles))
    for k in range(0, size, _DEPTH):
        count, row = min(_DEPTH, size - k), 0
        weights = arguments.weights + (panel * num_groups + k // GROUP) * group_bytes
        for tile in range(num_tiles):
            height = (num_rows - row + num_tiles - tile - 1) // (num_tiles - tile)
            inputs = rows + (first_row + row) * stride + k // GROUP * input_bytes
            ahead = weights + distance + tile * count * step
            _tile(kind, height, inputs, stride, count, sums + row * _SUM_STRIDE, k == 0, weights, ahead, step)
            row += height


@kernel
def _tile(
    kind: int,
    height: int,
    inputs: int,
    stride: int,
    count: int,
    sums: int,
    is_first: bool,
    weights: int,
    ahead: int,
    step: int,
) -> None:
    if kind == FLOAT32:
        tiles.float32_tile(height, inputs, stride, count, sums, _SUM_STRIDE, is_first, weights, ahead, step)
    elif kind == BFLOAT16:
        tiles.bfloat16_tile(height, inputs, stride, count, sums, _SUM_STRIDE, is_first, weights, ahead, step)
    elif kind == FLOAT16:
        tiles.float16_tile(height, inputs, stride, count, sums, _SUM_STRIDE, is_first, weights, ahead, step)
    elif kind == INT8:
        int8_tile(
            height, inputs, stride, -(-count // GROUP), sums, _SUM_STRIDE, is_first, weights, ahead, step
        )
    else:
        int4_tile(
            height, inputs, stride, -(-count // GROUP), sums, _SUM_STRIDE, is_first, weights, ahead, step
        )


@kernel
def _finish_row(arguments: Arguments, panel: int, row: int, sums: Floats) -> None:
    if arguments.bias:
        _add(sums, floats(arguments.bias + 4 * panel * PANEL))
    if arguments.addend:
        _add(sums, floats(arguments.addend + 4 * (row * arguments.num_panels + panel) * PANEL))
    width = PANEL
    if arguments.activation != PLAIN:
        width = PANEL // 2
        for at in range(0, width, LANES):
            gate = logit = load(sums, at)
            if arguments.activation != SILU:  # tanh(u) is 2 * sigmoid(2 * u) - 1
                logit = gate * fma(gate * gate, splat(float32(0.07135481627)), splat(float32(1.59576912161)))
            store(
                sums, at, gate / (splat(float32(1)) + exp(splat(float32(0)) - logit)) * load(sums, width + at)
            )
    outputs = floats(arguments.outputs + 4 * (row * arguments.num_outputs + panel * width))
    count = min(width, arguments.num_outputs - panel * width)
    for at in range(0, count - LANES + 1, LANES):
        store(outputs, at, load(sums, at))
    for at in range(count - count % LANES, count):
        outputs[at] = sums[at]


@kernel
def _add(sums: Floats, addend: Floats) -> None:
    for at in range(0, PANEL, LANES):
        store(sums, at, load(sums, at) + load(addend, at))
