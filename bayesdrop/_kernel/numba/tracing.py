"""Writing the kernel's loops in Python, as LLVM instructions on SIMD vectors.

A `traced` function runs once, while numba compiles its caller. Its arguments are stand-ins, and
each operation on them records an instruction. So a Python ``for`` unrolls and a Python ``if``
specialises, while `loop`, `when` and `where` act on the data.

LLVM's loop vectoriser cannot keep the kernel's recurrences in registers, and numba's own passes
take ten times as long over this much code.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import starmap, zip_longest
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

# Doubles in a vector. One that needs two registers would leave too few for the recurrences.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
WIDTH = 8 if "+avx512f" in _FEATURES else 4

FLOAT, INTEGER, INDEX = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
LANES = ir.VectorType(FLOAT, WIDTH)
_NUMBA_TYPES = {FLOAT: types.float64, INTEGER: types.int64, INDEX: types.int32}

# For scalar code, which numba compiles and traced code can `call`.
scalar = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Where instructions go. numba compiles one function at a time, under a lock.
now = SimpleNamespace(context=None, builder=None)


def common(*operands: Any) -> list[Any]:
    """Numbers and values as LLVM values of one type: the widest of integer, float and vector."""
    found = [
        each.llvm
        if isinstance(each, Value)
        else (FLOAT if isinstance(each, float) else INTEGER)(each)
        for each in operands
    ]
    kinds = {each.type for each in found}
    if len(kinds) == 1:
        return found
    widest = next(kind for kind in (LANES, FLOAT, INTEGER) if kind in kinds)
    return [_widened(each, widest) for each in found]


def _widened(value: Any, kind: Any) -> Any:
    if value.type == ir.IntType(1):
        value = now.builder.zext(value, INTEGER)
    if value.type == INTEGER and kind != INTEGER:
        value = now.builder.sitofp(value, FLOAT)
    if value.type == FLOAT and kind == LANES:
        first = now.builder.insert_element(LANES(ir.Undefined), value, INDEX(0))
        value = now.builder.shuffle_vector(first, first, ir.VectorType(INDEX, WIDTH)(None))
    return value


def _operator(on_integers: str, on_floats: str = "", *, swapped: bool = False) -> Any:
    def apply(*operands: Any) -> "Value":
        a, b = common(*operands)[:: -1 if swapped else 1]
        name, *test = (on_floats if a.type in (FLOAT, LANES) else on_integers).split()
        return Value(getattr(now.builder, name)(*test, a, b))

    return apply


class Value:
    """An integer, a float, a vector of floats, or the outcome of comparing them.

    NaN counts as above everything, so that it is never mistaken for a small number.
    """

    def __init__(self, llvm: Any) -> None:
        self._llvm = llvm

    @property
    def llvm(self) -> Any:
        return self._llvm

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __rshift__ = _operator("sdiv"), _operator("lshr")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __gt__ = _operator("icmp_signed >", "fcmp_unordered >")
    __le__ = _operator("icmp_signed <=", "fcmp_ordered <=")
    equals = _operator("icmp_signed ==", "fcmp_ordered ==")

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return builtin("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known yet. Use `when` or `where`.")


class Cell(Value):
    """A variable that a `loop` or a `when` can change, by `set` or ``+=``."""

    def __init__(self, first: Any) -> None:
        self._home = cgutils.alloca_once(now.builder, common(first)[0].type)
        self.set(first)

    @property
    def llvm(self) -> Any:
        return now.builder.load(self._home)

    def get(self) -> Value:
        """What it holds now."""
        return Value(self.llvm)

    def set(self, value: Any) -> "Cell":
        now.builder.store(_widened(common(value)[0], self._home.allocated_type), self._home)
        return self

    def __iadd__(self, other: Any) -> "Cell":  # type: ignore[misc]
        return self.set(self + other)


class Pointer:
    """Memory, as elements of one `kind`. ``[slot, lane]`` is one lane of the slot-th vector."""

    def __init__(self, address: Any, kind: Any = FLOAT) -> None:
        """`address` is an LLVM pointer, or an integer `Value`."""
        self.kind, cast = kind, now.builder.bitcast
        if isinstance(address, Value):
            address, cast = address.llvm, now.builder.inttoptr
        self.llvm = cast(address, kind.as_pointer())

    @classmethod
    def on_stack(cls, kind: Any, count: int) -> "Pointer":
        return cls(cgutils.alloca_once(now.builder, kind, count), kind)

    def of(self, kind: Any) -> "Pointer":
        return Pointer(self.llvm, kind)

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(now.builder.gep(self.llvm, common(offset)), self.kind)

    def _at(self, index: Any) -> "Pointer":
        if not isinstance(index, tuple):
            return self + index
        return (self.of(FLOAT) if self.kind == LANES else self) + (index[0] * WIDTH + index[1])

    def __getitem__(self, index: Any) -> Value:
        at = self._at(index)
        found = now.builder.load(at.llvm, align=4, typ=at.kind)
        return Value(now.builder.sext(found, INTEGER) if at.kind == INDEX else found)

    def __setitem__(self, index: Any, value: Any) -> None:
        at = self._at(index)
        now.builder.store(_widened(common(value)[0], at.kind), at.llvm, align=4)


@contextmanager
def scratch(*counts: Any) -> Iterator[list[Pointer]]:
    """Runs of so many vectors each, aligned to the processor's cache lines."""
    memory = now.context.nrt.allocate(now.builder, *common(8 * WIDTH * sum(counts) + 64))
    start = Pointer((Value(now.builder.ptrtoint(memory, INTEGER)) + 63) & -64, LANES)
    yield [start + sum(counts[:k]) for k in range(len(counts))]
    now.context.nrt.free(now.builder, memory)


def loop(start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
    """As `range`, with a positive step. If `stop` is a `Cell`, lowering it ends the loop sooner."""
    builder, index = now.builder, Cell(start)
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index + 1 <= stop).llvm, body, end)
    builder.position_at_end(body)
    yield index.get()
    index += step
    builder.branch(test).set_metadata("llvm.loop", _as_written(builder.module))
    builder.position_at_end(end)


def _as_written(module: Any) -> Any:
    """Tells LLVM not to unroll or vectorise a loop, which would only slow the compiling."""
    marker = ir.MDValue(module, [], name=str(len(module.metadata)))
    marker.operands = marker, module.add_metadata(["llvm.loop.disable_nonforced"])
    return marker


def when(condition: Value) -> Any:
    """A context whose instructions run if `condition` holds."""
    return now.builder.if_then(condition.llvm)


def where(condition: Value, then: Any, otherwise: Any) -> Value:
    by_lane = [Value(LANES(None))] if isinstance(condition.llvm.type, ir.VectorType) else []
    return Value(now.builder.select(condition.llvm, *common(then, otherwise, *by_lane)[:2]))


def builtin(name: str, *operands: Any, result: Any = None) -> Value:
    """One of LLVM's own functions of floats or vectors."""
    values = common(*operands)
    suffix = f"v{WIDTH}f64" if values[0].type == LANES else "f64"
    return external(f"llvm.{name}.{suffix}", result or values[0].type, *values)


def external(name: str, result: Any, *values: Any) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(now.builder.module, kind, name)
    return Value(now.builder.call(function, values))


def call(function: Any, *arguments: Any) -> Any:
    """Call a `scalar` function, which returns a number or a tuple of them."""
    context, builder = now.context, now.builder
    values = [each.llvm if isinstance(each, Pointer) else common(each)[0] for each in arguments]
    kinds = tuple(
        types.CPointer(_NUMBA_TYPES[each.kind])
        if isinstance(each, Pointer)
        else _NUMBA_TYPES[value.type]
        for each, value in zip(arguments, values, strict=True)
    )
    callee = types.Dispatcher(function)
    signature = callee.get_call_type(context.typing_context, kinds, {})
    found = context.get_function(callee, signature)(builder, values)
    if isinstance(signature.return_type, types.BaseTuple):
        return [Value(each) for each in cgutils.unpack_tuple(builder, found)]
    return Value(found)


def traced(function: Callable[..., Any]) -> Any:
    """Make `function` callable from numba code. It returns an integer, or nothing.

    It is given arrays as pointers, and arguments annotated ``int`` as the constants they must be.
    """
    annotations = [each.annotation for each in inspect.signature(function).parameters.values()]

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        outer, now.context, now.builder = (now.context, now.builder), context, builder
        given = zip_longest(annotations, signature.args[0], cgutils.unpack_tuple(builder, *packed))
        found = function(*starmap(_argument, given))
        result = INTEGER(0) if found is None else found.llvm
        now.context, now.builder = outer
        return result

    @intrinsic(prefer_literal=True)
    def typer(typing: Any, *arguments: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(arguments)), generate

    return typer


def _argument(annotation: Any, kind: Any, value: Any) -> Any:
    if annotation is int:
        return kind.literal_value
    if isinstance(kind, types.Array):
        data = now.context.make_array(kind)(now.context, now.builder, value).data
        return Pointer(data, now.context.get_data_type(kind.dtype))
    return Value(value)
