"""Compute what each row's own LoRA adds to a linear layer."""

from numpy import float32

from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.jobs import RANK_GROUP
from workbench.engines.runners.kernels.cpu.source.simd import (
    LANES,
    Arguments,
    Floats,
    floats,
    fma,
    integers,
    kernel,
    load,
    record_at,
    splat,
    store,
    total,
)

ROWS_PER_TASK = 2
_PART_BYTES = jobs.LOW_RANK.itemsize
_part_at = record_at(jobs.LOW_RANK)


@kernel
def run_task(arguments: Arguments, num_rows: int, task: int, scratch: int) -> None:
    for at in range(task * ROWS_PER_TASK, min(num_rows, (task + 1) * ROWS_PER_TASK)):
        row = integers(arguments.order)[at]
        inputs = floats(arguments.inputs + 4 * row * arguments.num_inputs)
        addend, table = floats(arguments.addend + 4 * row * arguments.width), integers(arguments.tables)[row]
        for column in range(0, arguments.width, LANES):
            store(addend, column, splat(float32(0)))
        for index in range(arguments.num_parts if table else 0):
            part = _part_at(table + (arguments.first_part + index) * _PART_BYTES)
            _shrink(part, inputs, arguments.num_inputs, floats(scratch))
            _expand(part, floats(scratch), addend)


@kernel
def _shrink(part: Arguments, inputs: Floats, size: int, shrunk: Floats) -> None:
    for rank in range(0, part.rank, RANK_GROUP):
        down = floats(part.down + 4 * rank * size)
        a = b = c = d = splat(float32(0))
        for at in range(0, size - LANES + 1, LANES):
            values = load(inputs, at)
            a, b = fma(load(down, at), values, a), fma(load(down, size + at), values, b)
            c, d = fma(load(down, 2 * size + at), values, c), fma(load(down, 3 * size + at), values, d)
        shrunk[rank], shrunk[rank + 1], shrunk[rank + 2], shrunk[rank + 3] = (
            total(a),
            total(b),
            total(c),
            total(d),
        )
        for at in range(size - size % LANES, size):
            for offset in range(RANK_GROUP):
                shrunk[rank + offset] += down[offset * size + at] * inputs[at]


@kernel
def _expand(part: Arguments, shrunk: Floats, addend: Floats) -> None:
    for index in range(part.num_vectors):
        up, column = floats(part.up + 4 * index * part.rank * LANES), integers(part.columns)[index]
        even, odd = load(addend, column), splat(float32(0))
        for rank in range(0, part.rank, 2):
            even = fma(load(up, rank * LANES), splat(shrunk[rank]), even)
            odd = fma(load(up, (rank + 1) * LANES), splat(shrunk[rank + 1]), odd)
        store(addend, column, even + odd)
