"""A numba type for `WIDTH` doubles in SIMD registers, one row of the data in each lane.

LLVM's loop vectoriser cannot keep the kernel's recurrences in registers, and is slow to compile.
Explicit vectors do both well, and LLVM lowers them to whatever the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 8

# For the reader: inside compiled code these are SIMD vectors and raw pointers.
type Lanes = Any
type Pointer = Any

inline = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
stage = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _vector(builder: Any, items: list[Any]) -> Any:
    vector = ir.Constant(_VECTOR, ir.Undefined)
    for lane, item in enumerate(items):
        vector = builder.insert_element(vector, item, _INT32(lane))
    return vector


def _lanewise(emit: Callable[..., Any], result: Any = _lanes) -> Any:
    """An intrinsic that broadcasts its scalar arguments and hands the vectors to `emit`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value
            if kind is _lanes
            else _vector(builder, [context.cast(builder, value, kind, types.float64)] * WIDTH)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    typers = (
        lambda typing, a: (result(a), generate),
        lambda typing, a, b: (result(a, b), generate),
        lambda typing, a, b, c: (result(a, b, c), generate),
        lambda typing, a, b, c, d: (result(a, b, c, d), generate),
    )
    return intrinsic(typers[emit.__code__.co_argcount - 2])


def _llvm(builder: Any, name: str, *args: Any, result: Any = _VECTOR) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, args)


def _where_above(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_unordered(">", a, b), then, otherwise)


def _lanes_above(builder: Any, a: Any, b: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_unordered(">", a, b), ir.IntType(WIDTH))
    return builder.zext(bits, ir.IntType(64))


def _low_bits_to_exponent(builder: Any, a: Any) -> Any:
    shifted = builder.shl(builder.bitcast(a, _INTEGERS), ir.Constant(_INTEGERS, [52] * WIDTH))
    return builder.bitcast(shifted, _VECTOR)


splat = _lanewise(lambda builder, a: a)
absolute = _lanewise(lambda builder, a: _llvm(builder, "fabs", a))
sqrt = _lanewise(lambda builder, a: _llvm(builder, "sqrt", a))
nearest = _lanewise(lambda builder, a: _llvm(builder, "rint", a))
fma = _lanewise(lambda builder, a, b, c: _llvm(builder, "fmuladd", a, b, c))
# NaN counts as above, so that it is never mistaken for a small number.
where_above = _lanewise(_where_above)
lanes_above = _lanewise(_lanes_above, types.int64)
maximum = _lanewise(lambda builder, a, b: _where_above(builder, a, b, a, b))
minimum = _lanewise(lambda builder, a, b: _where_above(builder, a, b, b, a))
largest = _lanewise(
    lambda builder, a: _llvm(builder, "vector.reduce.fmax", a, result=ir.DoubleType()),
    types.float64,
)
_as_exponent = _lanewise(_low_bits_to_exponent)


def _define(operators: tuple[Any, ...], instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for function in operators:
        overload(function, jit_options={"forceinline": True, "no_cpython_wrapper": True})(
            lambda a, b: (lambda a, b: apply(a, b)) if _lanes in (a, b) else None
        )


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv,), "fdiv")


def _slot(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(pointer, _VECTOR.as_pointer()), [index])


@intrinsic
def load(typing: Any, pointer: Any, slot: Any) -> Any:
    """The `slot`-th vector at `pointer`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_slot(builder, *values), align=8, typ=_VECTOR)

    return _lanes(pointer, types.int64), generate


@intrinsic
def store(typing: Any, pointer: Any, slot: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _slot(builder, *values[:2]), align=8)

    return types.void(pointer, types.int64, _lanes), generate


def _load_each(builder: Any, base: Any, steps: Any) -> Any:
    return _vector(builder, [builder.load(builder.gep(base, [step])) for step in steps])


@intrinsic
def gather(typing: Any, pointer: Any, indices: Any, offset: Any) -> Any:
    """``pointer[indices[lane] + offset]`` in each lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, indices, offset = values
        steps = (builder.load(builder.gep(indices, [_INT32(lane)])) for lane in range(WIDTH))
        return _load_each(builder, builder.gep(pointer, [offset]), steps)

    return _lanes(pointer, indices, types.int64), generate


@intrinsic
def strided(typing: Any, pointer: Any, first: Any, stride: Any) -> Any:
    """``pointer[first + lane · stride]`` in each lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, first, stride = values
        steps = (builder.mul(stride, stride.type(lane)) for lane in range(WIDTH))
        return _load_each(builder, builder.gep(pointer, [first]), steps)

    return _lanes(pointer, types.int64, types.int64), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any) -> Any:
    """Start to load ``pointer[index]``, which need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(pointer, types.int64), generate


@intrinsic
def pointer_to(typing: Any, address: Any, dtype: Any) -> Any:
    """An address as a typed pointer. Unlike an array, it costs no reference counting."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.uintp, dtype), generate


# Twelve Taylor coefficients each, which reach 1e-14 or better on the reduced ranges.
_EXP = tuple(1 / math.factorial(k) for k in range(12))
_SIN = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(12))
_COS = tuple((-1) ** k * math.pi ** (2 * k) / math.factorial(2 * k) for k in range(12))


@inline
def _polynomial(c: tuple[float, ...], x: Lanes) -> Lanes:
    """By Estrin's scheme, since in Horner's each step would wait for the last."""
    x2 = x * x
    x4 = x2 * x2
    low = fma(fma(c[3], x, c[2]), x2, fma(c[1], x, c[0]))
    middle = fma(fma(c[7], x, c[6]), x2, fma(c[5], x, c[4]))
    high = fma(fma(c[11], x, c[10]), x2, fma(c[9], x, c[8]))
    return fma(fma(high, x4, middle), x4, low)


@inline
def exp(x: Lanes) -> Lanes:
    """eˣ for x ≤ 0, never below e⁻¹⁰⁰ so that products stay clear of subnormal numbers."""
    x = maximum(x, -100.0)
    twos = nearest(x * (1 / math.log(2)))
    return _polynomial(_EXP, fma(twos, -math.log(2), x)) * _as_exponent(twos + (2.0**52 + 1023))


@inline
def cos_sin(turns: Lanes) -> tuple[Lanes, Lanes]:
    """Cosine and sine of 2π · `turns`, from those of half the angle."""
    turns = turns - nearest(turns)
    square = turns * turns
    cos, sin = _polynomial(_COS, square), _polynomial(_SIN, square) * turns
    return (cos - sin) * (cos + sin), (sin + sin) * cos
