"""Explicit vectors and raw pointers for Numba, at the host's register width.

A vector supports `+`, `-` and `*` with another vector or a scalar; products and sums fuse. A
*narrow* vector fills one register. A *wide* one fills as many as leave room for four wide
accumulators. Loads and stores convert between float32 and float64.
"""

import math
import operator
import platform
from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = codegen.get_host_cpu_features()
_ARM = platform.machine().lower() in ("aarch64", "arm64")
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
# AVX-512 and NEON have 32 registers; AVX2 and SSE have 16.
WIDE_BYTES = REGISTER_BYTES * (4 if "+avx512f" in _FEATURES or _ARM else 2)

STRIP_BYTES = 16

Pointer = Any
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(
    error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)

# By bit width: exp returns 0 below this, so that products with it are not denormal.
_SMALLEST_EXPONENT = {32: -60.0, 64: -600.0}
_MANTISSA_BITS = {32: 23, 64: 52}
# In parts, so that its product with an exponent is exact.
_LOG_2 = 0.693359375, -2.1219444005469057e-4
_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes, self.bits = dtype, lanes, dtype.bitwidth
        super().__init__(f"Vector({dtype}, {lanes})")

    @property
    def ir(self) -> Any:
        return ir.VectorType(ir.FloatType() if self.bits == 32 else ir.DoubleType(), self.lanes)

    @property
    def integers(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.lanes)

    def constant(self, value: float) -> Any:
        return ir.Constant(self.ir, [value] * self.lanes)

    def integer(self, value: int) -> Any:
        return ir.Constant(self.integers, [value] * self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.ir)


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INDEX, len(order)), order))


def _coerce(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """A scalar or a vector as a vector of the target's type."""
    if not isinstance(source, Vector):
        scalar = context.cast(builder, value, source, target.dtype)
        first = builder.insert_element(ir.Constant(target.ir, None), scalar, _INDEX(0))
        return _shuffle(builder, first, first, [0] * target.lanes)
    if source.bits == target.bits:
        return value
    return (builder.fpext if source.bits < target.bits else builder.fptrunc)(value, target.ir)


def _define_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer(_: Any) -> Any:
        return lambda a, b: a if isinstance(a, Vector) else None

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        right = _coerce(context, builder, args[1], signature.args[1], signature.return_type)
        return getattr(builder, instruction)(args[0], right, flags=["contract"])


for _name in ("add", "sub", "mul", "truediv"):
    for _function in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _define_arithmetic(_function, "f" + _name[-3:])


@type_callable(operator.add)
def _infer_offset(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


def _primitive(returns: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(context, builder, argument_types, *values)` callable from compiled code.

    `returns` maps the argument types to the result's type.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def call(*args: Any) -> Any:
            raise TypeError(f"{emit.__name__} runs only in compiled code")

        call.__name__, call.__doc__ = emit.__name__, emit.__doc__
        type_callable(call)(lambda _: returns)

        @lower_builtin(call, types.VarArg(types.Any))
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = emit(context, builder, signature.args, *args)
            return context.get_dummy_value() if result is None else result

        return call

    return decorate


def _filling(size: int, address: Any) -> Vector:
    return Vector(address.dtype, size * 8 // address.dtype.bitwidth)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The address of an array's first element."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@_primitive(lambda address: _filling(WIDE_BYTES, address))
def wide_zero(context: Any, builder: Any, kinds: Any, address: Any) -> Any:
    """A wide vector of zeros of the pointer's element type."""
    return _filling(WIDE_BYTES, kinds[0]).constant(0.0)


@_primitive(lambda address: _filling(REGISTER_BYTES, address))
def narrow_zero(context: Any, builder: Any, kinds: Any, address: Any) -> Any:
    """A narrow vector of zeros of the pointer's element type."""
    return _filling(REGISTER_BYTES, kinds[0]).constant(0.0)


@_primitive(lambda vector: types.intp)
def lanes(context: Any, builder: Any, kinds: Any, vector: Any) -> Any:
    return context.get_constant(types.intp, kinds[0].lanes)


@_primitive(lambda address, like: like)
def load(context: Any, builder: Any, kinds: Any, address: Any, like: Any) -> Any:
    """Read a vector of the same type as `like`."""
    stored = Vector(kinds[0].dtype, kinds[1].lanes)
    value = builder.load(builder.bitcast(address, stored.ir.as_pointer()), align=4)
    return _coerce(context, builder, value, stored, kinds[1])


@_primitive(lambda address, vector: types.void)
def store(context: Any, builder: Any, kinds: Any, address: Any, vector: Any) -> None:
    stored = Vector(kinds[0].dtype, kinds[1].lanes)
    value = _coerce(context, builder, vector, kinds[1], stored)
    builder.store(value, builder.bitcast(address, stored.ir.as_pointer()), align=4)


@_primitive(lambda address, vector: types.void)
def store_whole(context: Any, builder: Any, kinds: Any, address: Any, vector: Any) -> None:
    """Write small whole numbers as int64."""
    narrow, wide = (ir.VectorType(ir.IntType(bits), kinds[1].lanes) for bits in (32, 64))
    numbers = builder.sext(builder.fptosi(vector, narrow), wide)
    builder.store(numbers, builder.bitcast(address, wide.as_pointer()), align=4)


@_primitive(lambda address, vector: types.void)
def add_to(context: Any, builder: Any, kinds: Any, address: Any, vector: Any) -> None:
    """Add a vector to memory, at the memory's precision."""
    stored = Vector(kinds[0].dtype, kinds[1].lanes)
    target = builder.bitcast(address, stored.ir.as_pointer())
    value = _coerce(context, builder, vector, kinds[1], stored)
    builder.store(builder.fadd(builder.load(target, align=4), value), target, align=4)


@_primitive(lambda vector: Vector(types.float64, vector.lanes))
def widen(context: Any, builder: Any, kinds: Any, vector: Any) -> Any:
    return _coerce(context, builder, vector, kinds[0], Vector(types.float64, kinds[0].lanes))


def _fold(builder: Any, count: int, vector: Any, join: Callable[[Any, Any], Any]) -> Any:
    while count > 1:
        count //= 2
        halves = [list(range(start, start + count)) for start in (0, count)]
        vector = join(*(_shuffle(builder, vector, vector, half) for half in halves))
    return builder.extract_element(vector, _INDEX(0))


@_primitive(lambda vector: vector.dtype)
def total(context: Any, builder: Any, kinds: Any, vector: Any) -> Any:
    """The pairwise sum of the lanes."""
    return _fold(builder, kinds[0].lanes, vector, builder.fadd)


@_primitive(lambda vector: vector.dtype)
def largest(context: Any, builder: Any, kinds: Any, vector: Any) -> Any:
    def greater(a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    return _fold(builder, kinds[0].lanes, vector, greater)


@_primitive(lambda a, b, if_greater, otherwise: a)
def where_greater(context: Any, builder: Any, kinds: Any, *args: Any) -> Any:
    """`if_greater` in the lanes where `a > b`, and `otherwise` in the rest."""
    a, b, yes, no = (_coerce(context, builder, *pair, kinds[0]) for pair in zip(args, kinds))
    return builder.select(builder.fcmp_ordered(">", a, b), yes, no)


@_primitive(lambda vector: vector)
def magnitude(context: Any, builder: Any, kinds: Any, vector: Any) -> Any:
    kind = kinds[0]
    unsigned = kind.integer((1 << kind.bits - 1) - 1)
    return builder.bitcast(builder.and_(builder.bitcast(vector, kind.integers), unsigned), kind.ir)


@_primitive(lambda vector, threshold: types.int64)
def lanes_above(context: Any, builder: Any, kinds: Any, vector: Any, threshold: Any) -> Any:
    """A bit for each lane that exceeds the threshold."""
    limit = _coerce(context, builder, threshold, kinds[1], kinds[0])
    bits = builder.bitcast(builder.fcmp_ordered(">", vector, limit), ir.IntType(kinds[0].lanes))
    return builder.zext(bits, ir.IntType(64))


@_primitive(lambda bits: types.int64)
def lowest_bit(context: Any, builder: Any, kinds: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@_primitive(lambda bits: types.int64)
def count_bits(context: Any, builder: Any, kinds: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@_primitive(lambda source, source_stride, target, target_stride: types.void)
def transpose(context: Any, builder: Any, kinds: Any, *args: Any) -> None:
    """Transpose STRIP_BYTES from each of a narrow vector's worth of rows.

    The loads put rows in different parts of a register, so no shuffle has to cross between those.
    """
    kind, piece = _filling(REGISTER_BYTES, kinds[0]), _filling(STRIP_BYTES, kinds[0])
    size, half = piece.lanes, piece.lanes // 2

    def line(start: Any, stride: Any, index: int, vector: Vector) -> Any:
        address = builder.gep(start, [builder.mul(stride, stride.type(index))])
        return builder.bitcast(address, vector.ir.as_pointer())

    rows = [builder.load(line(args[0], args[1], i, piece), align=4) for i in range(kind.lanes)]
    while len(rows) > size:
        order = list(range(2 * rows[0].type.count))
        pairs = (i for i in range(len(rows)) if not i // size % 2)
        rows = [_shuffle(builder, rows[i], rows[i + size], order) for i in pairs]
    orders = [
        [i // size * size + base + i % size // 2 + i % 2 * kind.lanes for i in range(kind.lanes)]
        for base in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        rows = [
            _shuffle(builder, a, b, order) for a, b in zip(rows, rows[half:]) for order in orders
        ]
    for index, value in enumerate(rows):
        builder.store(value, line(args[2], args[3], index, kind), align=4)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _polynomial(builder: Any, kind: Vector, x: Any, coefficients: list[float]) -> Any:
    """After the first two terms, the even and the odd ones do not wait for each other."""

    def horner(z: Any, terms: list[Any]) -> Any:
        return reduce(lambda value, term: _multiply_add(builder, value, z, term), terms[::-1])

    terms, square = list(map(kind.constant, coefficients)), builder.fmul(x, x)
    even, odd = horner(square, terms[2::2]), horner(square, terms[3::2])
    return horner(x, [*terms[:2], even, odd])


def _rounder(kind: Vector) -> Any:
    """Adding this rounds to a whole number and leaves it in the low bits."""
    return kind.constant(1.5 * 2.0 ** _MANTISSA_BITS[kind.bits])


@_primitive(lambda vector: vector)
def nearest_whole(context: Any, builder: Any, kinds: Any, x: Any) -> Any:
    return builder.fsub(builder.fadd(x, _rounder(kinds[0])), _rounder(kinds[0]))


def _power_of_two(builder: Any, kind: Vector, exponent: Any) -> Any:
    shifted = builder.shl(exponent, kind.integer(_MANTISSA_BITS[kind.bits]))
    one = builder.bitcast(kind.constant(1.0), kind.integers)
    return builder.bitcast(builder.add(shifted, one), kind.ir)


@_primitive(lambda vector: vector)
def exp(context: Any, builder: Any, kinds: Any, x: Any) -> Any:
    """exp of values that do not overflow, as 2ⁿ times a Taylor series. NaN stays NaN."""
    kind = kinds[0]
    smallest = kind.constant(_SMALLEST_EXPONENT[kind.bits])
    vanishes = builder.fcmp_ordered("<", x, smallest)
    x = builder.select(vanishes, smallest, x)
    rounder = _rounder(kind)
    rounded = _multiply_add(builder, x, kind.constant(1 / math.log(2)), rounder)
    n = builder.fsub(rounded, rounder)
    for part in _LOG_2:
        x = _multiply_add(builder, n, kind.constant(-part), x)
    terms = [1 / math.factorial(i) for i in range(8 if kind.bits == 32 else 14)]
    scale = _power_of_two(builder, kind, builder.bitcast(rounded, kind.integers))
    value = builder.fmul(_polynomial(builder, kind, x, terms), scale)
    return builder.select(vanishes, kind.constant(0.0), value)


@_primitive(lambda vector: vector)
def log(context: Any, builder: Any, kinds: Any, x: Any) -> Any:
    """log of positive normal values, as n log 2 plus an atanh series. NaN stays NaN."""
    kind = kinds[0]
    one, digits = kind.constant(1.0), _MANTISSA_BITS[kind.bits]
    bias = (1 << kind.bits - digits - 2) - 1
    bits = builder.bitcast(builder.fmul(x, kind.constant(math.sqrt(2))), kind.integers)
    biased = builder.lshr(bits, kind.integer(digits))
    x = builder.fmul(x, _power_of_two(builder, kind, builder.sub(kind.integer(bias), biased)))
    # As the low bits of a large number, since AVX2 cannot convert 64-bit integers.
    large = builder.bitcast(kind.constant(2.0**digits), kind.integers)
    n = builder.bitcast(builder.or_(biased, large), kind.ir)
    n = builder.fsub(n, kind.constant(2.0**digits + bias))
    z = builder.fdiv(builder.fsub(x, one), builder.fadd(x, one))
    terms = [2 / (2 * i + 1) for i in range(5 if kind.bits == 32 else 11)]
    series = builder.fmul(z, _polynomial(builder, kind, builder.fmul(z, z), terms))
    for part in _LOG_2[::-1]:
        series = _multiply_add(builder, n, kind.constant(part), series)
    return series


@_primitive(lambda vector: vector)
def sine(context: Any, builder: Any, kinds: Any, x: Any) -> Any:
    """sin of values from -π/2 to π/2, as a Taylor series."""
    terms = [(-1) ** i / math.factorial(2 * i + 1) for i in range(7 if kinds[0].bits == 32 else 11)]
    return builder.fmul(x, _polynomial(builder, kinds[0], builder.fmul(x, x), terms))


@_primitive(lambda vector: vector)
def cosine(context: Any, builder: Any, kinds: Any, x: Any) -> Any:
    """As `sine`."""
    terms = [(-1) ** i / math.factorial(2 * i) for i in range(8 if kinds[0].bits == 32 else 12)]
    return _polynomial(builder, kinds[0], builder.fmul(x, x), terms)


@_primitive(lambda vector: vector)
def sqrt(context: Any, builder: Any, kinds: Any, x: Any) -> Any:
    kind = kinds[0]
    name, signature = f"llvm.sqrt.v{kind.lanes}f{kind.bits}", ir.FunctionType(kind.ir, [kind.ir])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [x])
