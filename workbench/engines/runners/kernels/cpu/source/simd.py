"""These intrinsics give numba explicit vectors, raw pointers and atomics."""

import operator
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from workbench.engines.runners.kernels.cpu.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])
Vector = Any
Floats = Any  # a pointer
Arguments = Any  # a record of `jobs`

TARGET = msgspec.json.decode(os.environ["WORKBENCH_KERNEL_TARGET"], type=Target)
LANES, PANEL, TILE_ROWS = TARGET.lanes, TARGET.panel, TARGET.tile_rows

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_ROUNDING = 1.5 * 2**23  # adding it leaves a float's nearest whole number in its low bits

# This is the only instruction that is named. It does twice the work of a fused multiply-add.
_PAIR_PRODUCTS = None
if LANES == 16 and "+avx512bw" in TARGET.features:
    _PAIR_PRODUCTS = "llvm.x86.avx512.pmaddw.d.512"
elif LANES == 8 and "+avx2" in TARGET.features:
    _PAIR_PRODUCTS = "llvm.x86.avx2.pmadd.wd"


def kernel(function: Function) -> Function:
    """Compile a function that allocates nothing and raises nothing."""
    return cast(
        Function,
        numba.njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function),
    )


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits LLVM, given a builder and its operands, callable in a kernel."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, operands: Any) -> Any:
            value = emit(builder, *operands)
            return context.get_dummy_value() if result == types.void else value

        typing = {
            1: lambda _, a: (result(*parameters), lower),
            2: lambda _, a, b: (result(*parameters), lower),
            3: lambda _, a, b, c: (result(*parameters), lower),
            4: lambda _, a, b, c, d: (result(*parameters), lower),
            8: lambda _, a, b, c, d, e, f, g, h: (result(*parameters), lower),
            10: lambda _, a, b, c, d, e, f, g, h, i, j: (result(*parameters), lower),
        }
        return intrinsic(typing[len(parameters)])  # numba reads the number of operands off the function

    return decorate


def call(builder: Any, name: str, result: Any, *operands: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands, **options)


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, INTEGERS(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


def emit_dot_pairs(builder: Any, pairs: Any, factors: Any, sums: Any) -> Any:
    """Emit `sums` plus each pair of 16-bit numbers in `pairs`, times the pair in the 32 bits of `factors`."""
    if _PAIR_PRODUCTS:
        spread = builder.bitcast(emit_splat(builder, factors), pairs.type)
        return builder.add(sums, call(builder, _PAIR_PRODUCTS, INTEGERS, pairs, spread))
    for first, factor in enumerate(
        (builder.sext(builder.trunc(factors, I16), I32), builder.ashr(factors, I32(16)))
    ):
        own = builder.shuffle_vector(pairs, pairs, INTEGERS(list(range(first, 2 * LANES, 2))))
        sums = builder.add(sums, builder.mul(builder.sext(own, INTEGERS), emit_splat(builder, factor)))
    return sums


def emit_widen_half(builder: Any, halves: Any) -> Any:
    return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)


def _all(value: float) -> Any:
    return FLOATS([value] * LANES)


def _pointer_to(kind: Any, llvm_kind: Any) -> Any:
    return operation(types.CPointer(kind), types.int64)(
        lambda builder, address: builder.inttoptr(address, llvm_kind.as_pointer())
    )


def record_at(dtype: Any) -> Any:
    """Return a function that reads an address as a record of `dtype`."""
    pointer = ir.ArrayType(I8, dtype.itemsize).as_pointer()
    return operation(numba.from_dtype(dtype), types.int64)(
        lambda builder, address: builder.inttoptr(address, pointer)
    )


floats, integers = _pointer_to(types.float32, F32), _pointer_to(types.int64, I64)
halves, octets = _pointer_to(types.uint16, I16), _pointer_to(types.uint8, I8)
_FLOAT_POINTER = types.CPointer(types.float32)

splat = operation(vector, types.float32)(emit_splat)
fma = operation(vector, vector, vector, vector)(emit_fma)


@operation(vector, _FLOAT_POINTER, types.int64)
def load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer()), align=4)


@operation(types.void, _FLOAT_POINTER, types.int64, vector)
def store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer()), align=4)


@operation(vector, vector, vector, vector, vector)
def where_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@operation(vector, types.float32)
def counting_from(builder: Any, start: Any) -> Any:
    return builder.fadd(emit_splat(builder, start), FLOATS([float(lane) for lane in range(LANES)]))


@operation(vector, vector)
def rounded(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, value)


@operation(types.float32, types.float32)
def square_root(builder: Any, value: Any) -> Any:
    return call(builder, "llvm.sqrt.f32", F32, value)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        distance = LANES // 2
        while distance:
            order = INTEGERS([lane ^ distance for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, order))
            distance //= 2
        return builder.extract_element(value, I32(0))

    return operation(types.float32, vector)(emit)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


maximum = operation(vector, vector, vector)(_emit_maximum)
highest, total = _reduction(_emit_maximum), _reduction(lambda builder, a, b: builder.fadd(a, b))


@operation(vector, vector)
def exp(builder: Any, x: Any) -> Any:
    """This is within two units in the last place. It is 0 below -87, and NaN for NaN."""
    is_tiny = builder.fcmp_ordered("<", x, _all(-87))
    x = builder.select(is_tiny, _all(0), builder.select(builder.fcmp_ordered(">", x, _all(88)), _all(88), x))
    shifted = emit_fma(builder, x, _all(1.44269504), _all(_ROUNDING))
    power = builder.fsub(shifted, _all(_ROUNDING))
    rest = emit_fma(builder, power, _all(2.12194440e-4), emit_fma(builder, power, _all(-0.693359375), x))
    series = _all(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = emit_fma(builder, series, rest, _all(coefficient))
    exponent = builder.add(builder.bitcast(shifted, INTEGERS), INTEGERS([127] * LANES))
    factor = builder.bitcast(builder.shl(exponent, INTEGERS([23] * LANES)), FLOATS)
    return builder.select(is_tiny, _all(0), builder.fmul(series, factor))


@operation(types.float32, types.uint16)
def from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)


@operation(types.float32, types.uint16)
def from_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), F32)


@operation(vector, types.int64, vector)
def store_float16(builder: Any, address: Any, value: Any) -> Any:
    """This also returns the values as they were rounded."""
    narrow = builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES))
    emit_store(builder, address, narrow)
    return builder.fpext(narrow, FLOATS)


@operation(types.void, types.int64, vector)
def store_int16(builder: Any, address: Any, value: Any) -> None:
    whole = builder.bitcast(builder.fadd(value, _all(_ROUNDING)), INTEGERS)
    emit_store(builder, address, builder.trunc(whole, ir.VectorType(I16, LANES)))


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@operation(types.int64, types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_counter(builder, address), "acquire", 8)


@operation(types.void, types.int64, types.int64)
def atomic_store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _counter(builder, address), "release", 8)


@operation(types.void, types.int64)
def atomic_increment(builder: Any, address: Any) -> None:
    builder.atomic_rmw("add", _counter(builder, address), I64(1), "acq_rel")


@operation(types.boolean, types.int64, types.int64, types.int64)
def compare_and_swap(builder: Any, address: Any, old: Any, new: Any) -> Any:
    return builder.extract_value(
        builder.cmpxchg(_counter(builder, address), old, new, "acq_rel", "acquire"), 1
    )


@operation(types.void, types.int64)
def call_function(builder: Any, address: Any) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(I32, []).as_pointer()), [])


def _overload_arithmetic(function: Any, instruction: str) -> None:
    compute = operation(vector, vector, vector)(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(function, jit_options={"_nrt": False})
    def _for_vectors(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        return (lambda a, b: compute(a, b)) if a == b == vector else None


for _function, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _overload_arithmetic(getattr(operator, _function), _instruction)
