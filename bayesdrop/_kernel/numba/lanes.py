"""Functions of vectors, which hold one row of the data in each of their `WIDTH` lanes."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from bayesdrop._kernel.numba.tracing import (
    FLOAT,
    INDEX,
    INTEGER,
    LANES,
    WIDTH,
    Pointer,
    Value,
    builtin,
    common,
    external,
    now,
    where,
)


def splat(number: Any) -> Value:
    return Value(common(number, Value(LANES(None)))[0])


def vector(numbers: Sequence[Value]) -> Value:
    found = LANES(ir.Undefined)
    for lane, number in enumerate(numbers):
        found = now.builder.insert_element(found, common(number, 0.0)[0], INDEX(lane))
    return Value(found)


def lane_of(lanes: Value, lane: int) -> Value:
    return Value(now.builder.extract_element(lanes.llvm, INDEX(lane)))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of numbers, by swapping ever larger blocks across its diagonal."""
    found, size = [row.llvm for row in rows], 1
    while size < WIDTH:
        low = [WIDTH + k - size if k & size else k for k in range(WIDTH)]
        orders = [ir.VectorType(INDEX, WIDTH)([k + shift for k in low]) for shift in (0, size)]
        found = [
            now.builder.shuffle_vector(found[k & ~size], found[k | size], orders[k & size > 0])
            for k in range(WIDTH)
        ]
        size *= 2
    return [Value(column) for column in found]


def prefetch(pointer: Pointer) -> None:
    """Start to load what is there, which need not exist."""
    address = pointer.of(ir.IntType(8)).llvm
    external("llvm.prefetch.p0", ir.VoidType(), address, INDEX(0), INDEX(3), INDEX(1))


def bits(test: Value) -> Value:
    """The lanes in which a comparison holds, as the bits of an integer."""
    return Value(now.builder.zext(now.builder.bitcast(test.llvm, ir.IntType(WIDTH)), INTEGER))


def in_any(test: Value) -> Value:
    return bits(test) > 0


def largest(lanes: Value) -> Value:
    return builtin("vector.reduce.fmax", lanes, result=FLOAT)


def maximum(a: Value, b: Any) -> Value:
    return where(a > b, a, b)


def minimum(a: Value, b: Any) -> Value:
    return where(a > b, b, a)


def fma(a: Any, b: Any, c: Any) -> Value:
    return builtin("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return builtin("sqrt", x)


def whole(x: Value) -> Value:
    """A float's whole part, as an integer."""
    return Value(now.builder.fptosi(x.llvm, INTEGER))


def libm(name: str, x: Value) -> Value:
    """A function of one float, from the C library."""
    return external(name, FLOAT, x.llvm)


def product(a: Sequence[Value], b: Sequence[Value]) -> tuple[Value, Value]:
    """Of two complex numbers, each given as its real and imaginary parts."""
    return fma(a[0], b[0], -(a[1] * b[1])), fma(a[0], b[1], a[1] * b[0])


def polynomial(coefficients: Sequence[Any], x: Value) -> Value:
    """By Estrin's scheme, since in Horner's each step would wait for the last."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [fma(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


# Taylor coefficients, which reach 1e-14 or better on the reduced ranges.
_EXP = [1 / math.factorial(k) for k in range(12)]
_SIN = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10)]
_COS = [(-1) ** k * math.pi ** (2 * k) / math.factorial(2 * k) for k in range(11)]


def exp(x: Value) -> Value:
    """eˣ for x ≤ 0, never below e⁻¹⁰⁰ so that products stay clear of subnormal numbers."""
    x = maximum(x, -100.0)
    twos = builtin("rint", x * (1 / math.log(2)))
    # Adding 2⁵² leaves a whole number in the low bits, from where it moves to the exponent.
    integers = ir.VectorType(INTEGER, WIDTH)
    low = now.builder.bitcast((twos + (2.0**52 + 1023)).llvm, integers)
    power = now.builder.bitcast(now.builder.shl(low, integers([52] * WIDTH)), LANES)
    return polynomial(_EXP, fma(twos, -math.log(2), x)) * Value(power)


def cos_sin(turns: Value) -> tuple[Value, Value]:
    """Cosine and sine of 2π · `turns`, from those of half the angle."""
    turns = turns - builtin("rint", turns)
    square = turns * turns
    cos, sin = polynomial(_COS, square), polynomial(_SIN, square) * turns
    return (cos - sin) * (cos + sin), (sin + sin) * cos
