"""Explicit 512-bit vectors for numba kernels. LLVM lowers them to AVX-512, AVX2, SSE or NEON.

These functions can be called only from compiled code. A vector has 8 lanes of uint64, 16 of float32 or 32 of int16. A
scalar operand is cast to the element type and broadcast. Integer lanes wrap around. There are no bounds checks, and
arrays must be contiguous: an index is a flat element offset, whatever the shape.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

BITS = 512
intrinsic: Callable[[Any], Any] = extending.intrinsic  # mypy cannot know that callers omit the first parameter
_I32, _I64 = ir.IntType(32), ir.IntType(64)

Emitter = Callable[..., Any]
"""Writes LLVM instructions: (builder, the vectors' numba type, *operands) -> result."""


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = BITS // dtype.bitwidth
        self.real = isinstance(dtype, types.Float)
        self.suffix = f"v{self.lanes}{'f' if self.real else 'i'}{dtype.bitwidth}"
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _call_intrinsic(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _find_vector_type(*operands: Any) -> Vector | None:
    """Return the operands' single vector type, if all the other operands are scalars."""
    vectors = {operand for operand in operands if not isinstance(operand, types.Number)}
    only = vectors.pop() if len(vectors) == 1 else None
    return only if isinstance(only, Vector) else None


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if value_type == vector:
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, vector.dtype), _I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_I32, vector.lanes)(None))


def _register_binary(function: Any, emit: Emitter, typer: Any) -> None:
    """Define `function` on vectors. Direct lowering compiles much faster than an overload."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _find_vector_type(*signature.args)
        assert vector
        pairs = zip(values, signature.args, strict=True)
        return emit(
            builder, vector, *(_broadcast(context, builder, value, value_type, vector) for value, value_type in pairs)
        )

    type_callable(function)(lambda context: typer)
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(lower)


def _register_arithmetic(name: str, *functions: Any) -> None:
    def emit(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
        if vector.real:
            return getattr(builder, "f" + name)(a, b, flags=["contract", "nsz", "arcp"])
        return getattr(builder, "lshr" if name == "ashr" and not vector.dtype.signed else name)(a, b)

    for function in functions:
        _register_binary(function, emit, lambda a, b: _find_vector_type(a, b))


_register_arithmetic("add", operator.add, operator.iadd)
_register_arithmetic("sub", operator.sub, operator.isub)
_register_arithmetic("mul", operator.mul, operator.imul)
_register_arithmetic("div", operator.truediv)
_register_arithmetic("xor", operator.xor, operator.ixor)
_register_arithmetic("and_", operator.and_, operator.iand)
_register_arithmetic("or_", operator.or_, operator.ior)
_register_arithmetic("shl", operator.lshift)
_register_arithmetic("ashr", operator.rshift)


def _emit_less(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
    if vector.real:
        return builder.fcmp_ordered("<", a, b)
    return (builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned)("<", a, b)


def _emit_mask(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
    return builder.zext(builder.bitcast(_emit_less(builder, vector, a, b), ir.IntType(vector.lanes)), _I64)


def vmin(a: Any, b: Any) -> Any:
    """The lesser in each lane."""


def vmax(a: Any, b: Any) -> Any:
    """The greater in each lane."""


def mask_less(a: Any, b: Any) -> Any:
    """An int64 whose bit i is set where a < b in lane i."""


_register_binary(
    vmin,
    lambda builder, v, a, b: builder.select(_emit_less(builder, v, a, b), a, b),
    lambda a, b: _find_vector_type(a, b),
)
_register_binary(
    vmax,
    lambda builder, v, a, b: builder.select(_emit_less(builder, v, b, a), a, b),
    lambda a, b: _find_vector_type(a, b),
)
_register_binary(mask_less, _emit_mask, lambda a, b: _find_vector_type(a, b) and types.int64)


def _register_shuffle(function: Any, lanes: Callable[[int], list[int]]) -> None:
    def emit(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
        return _emit_shuffle(builder, a, b, lanes(vector.lanes))

    _register_binary(function, emit, lambda a, b: _find_vector_type(a, b))


def _emit_shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    """Select `lanes` from the concatenation of `a` and `b`."""
    indices = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(indices))(indices))


def unzip_even(a: Any, b: Any) -> Any:
    """a[0], a[2], ... then b[0], b[2], ..."""


def unzip_odd(a: Any, b: Any) -> Any:
    """a[1], a[3], ... then b[1], b[3], ..."""


def zip_low(a: Any, b: Any) -> Any:
    """a[0], b[0], a[1], b[1], ... up to the middle of each."""


def zip_high(a: Any, b: Any) -> Any:
    """The same from the middle of each on."""


_register_shuffle(unzip_even, lambda n: list(range(0, 2 * n, 2)))
_register_shuffle(unzip_odd, lambda n: list(range(1, 2 * n, 2)))
_register_shuffle(zip_low, lambda n: [i // 2 + i % 2 * n for i in range(n)])
_register_shuffle(zip_high, lambda n: [(n + i) // 2 + i % 2 * n for i in range(n)])


@intrinsic
def broadcast(typing: Any, number: Any) -> Any:
    """Broadcast a scalar to a vector of its type."""
    vector = Vector(types.unliteral(number))
    return vector(number), lambda context, builder, _, values: _broadcast(context, builder, values[0], number, vector)


@intrinsic
def select_less(typing: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    """`if_less` in the lanes where a < b, else `otherwise`."""
    operands = (a, b, if_less, otherwise)
    vector = _find_vector_type(*operands)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        assert vector
        x, y, *choices = (_broadcast(context, builder, *pair, vector) for pair in zip(values, operands, strict=True))
        return builder.select(_emit_less(builder, vector, x, y), *choices)

    return vector and (vector(*operands), lower)


def _make_unary(name: str) -> Any:
    @intrinsic
    def apply(typing: Any, vector: Any) -> Any:
        return vector(vector), lambda context, builder, signature, values: _call_intrinsic(
            builder, f"llvm.{name}.{vector.suffix}", values[0].type, values[0]
        )

    return apply


popcount = _make_unary("ctpop")
"""The number of set bits in each integer lane."""
vabs = _make_unary("fabs")
"""The magnitude of each real lane."""
vsqrt = _make_unary("sqrt")
"""The square root of each real lane."""


def _make_cast(instruction: str, dtype: Any) -> Any:
    @intrinsic
    def convert(typing: Any, vector: Any) -> Any:
        return Vector(dtype)(vector), lambda context, builder, signature, values: getattr(builder, instruction)(
            values[0], context.get_value_type(signature.return_type)
        )

    return convert


to_int = _make_cast("fptosi", types.int32)
"""float32 lanes to int32, rounded towards zero."""
to_float = _make_cast("sitofp", types.float32)
"""int32 lanes to float32."""
as_int16 = _make_cast("bitcast", types.int16)
"""The same bits as int16 lanes."""
as_uint32 = _make_cast("bitcast", types.uint32)
"""The same bits as uint32 lanes."""

_WIDE = ir.VectorType(_I32, 32)
_ROUNDING_MULTIPLIERS = (
    ("+avx512bw", "llvm.x86.avx512.pmul.hr.sw.512", 32),
    ("+avx2", "llvm.x86.avx2.pmul.hr.sw", 16),
    ("+neon", "llvm.aarch64.neon.sqrdmulh.v8i16", 8),
)


@intrinsic
def multiply_q15(typing: Any, a: Any, b: Any) -> Any:
    """Q15 product: round(a * b / 32768) in int16 lanes, identical on every CPU. `b` is non-negative."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        for feature, name, lanes in _ROUNDING_MULTIPLIERS:  # LLVM does not select these instructions itself
            if feature in features:
                pieces = (
                    [_emit_shuffle(builder, v, v, range(i, i + lanes)) for v in values] for i in range(0, 32, lanes)
                )
                parts = [_call_intrinsic(builder, name, x.type, x, y) for x, y in pieces]
                while len(parts) > 1:
                    pairs = zip(parts[::2], parts[1::2], strict=True)
                    parts = [_emit_shuffle(builder, x, y, range(2 * x.type.count)) for x, y in pairs]
                return parts[0]
        product = builder.mul(*(builder.sext(value, _WIDE) for value in values))
        return builder.trunc(
            builder.ashr(builder.add(product, _WIDE([1 << 14] * 32)), _WIDE([15] * 32)), values[0].type
        )

    return a(a, b), lower


@intrinsic
def dot_pairs(typing: Any, a: Any, b: Any) -> Any:
    """From int16 lanes, the int32 lanes a[0] * b[0] + a[1] * b[1], a[2] * b[2] + a[3] * b[3], ..."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.mul(*(builder.sext(value, _WIDE) for value in values))
        return builder.add(*(_emit_shuffle(builder, product, product, range(first, 32, 2)) for first in (0, 1)))

    return Vector(types.int32)(a, b), lower


def _emit_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The address of array[index], for a signature that starts with those two."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(data, [context.cast(builder, values[1], signature.args[1], types.intp)])


def _emit_load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The vector that starts at array[index]."""
    vector = Vector(array.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_load(builder, _emit_pointer(context, builder, signature, values), context.get_value_type(vector))

    return vector(array, index), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector from array[index] on."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _emit_pointer(context, builder, signature, values)
        builder.store(values[2], builder.bitcast(pointer, values[2].type.as_pointer()), align=1)

    return (types.void(array, index, vector), lower) if array.mutable and vector == Vector(array.dtype) else None


@intrinsic
def load_pair(typing: Any, array: Any, index: Any) -> Any:
    """Two neighbours from an int16 array as one int32, with array[index] in the low half."""
    return types.int32(array, index), lambda context, builder, signature, values: _emit_load(
        builder, _emit_pointer(context, builder, signature, values), _I32
    )


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, in their own type."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = values[0].type.element
        if not vector.real:
            return _call_intrinsic(builder, f"llvm.vector.reduce.add.{vector.suffix}", element, values[0])
        result = _call_intrinsic(builder, f"llvm.vector.reduce.fadd.{vector.suffix}", element, element(0), values[0])
        result.fastmath.add("reassoc")
        result.fastmath.add("nsz")
        return result

    return vector.dtype(vector), lower


@intrinsic
def reduce_min(typing: Any, vector: Any) -> Any:
    """The minimum of the unsigned lanes."""
    return vector.dtype(vector), lambda context, builder, signature, values: _call_intrinsic(
        builder, f"llvm.vector.reduce.umin.{vector.suffix}", values[0].type.element, values[0]
    )


@intrinsic
def find_lowest_bit(typing: Any, word: Any) -> Any:
    """The index of the lowest set bit of a non-zero integer, as an int64."""
    return types.int64(word), lambda context, builder, signature, values: builder.zext(
        builder.cttz(values[0], cgutils.true_bit), _I64
    )


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    """The number of set bits in an integer, as an int64."""
    return types.int64(word), lambda context, builder, signature, values: builder.zext(builder.ctpop(values[0]), _I64)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Prefetch the cache line at `address`, which need not be valid."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for_reading, keep_in_every_cache, data = _I32(0), _I32(3), _I32(1)
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, keep_in_every_cache, data)

    return types.void(address), lower


@intrinsic
def wrap_address(typing: Any, address: Any, count: Any, dtype: Any) -> Any:
    """A non-owning 1-D array at `address`. `dtype` is like `np.uint64` or `array.dtype`."""
    kind = types.Array(dtype.dtype, 1, "C")

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        from numba.np.arrayobj import populate_array  # It is slow to import, and only compiling needs it.

        array = context.make_array(kind)(context, builder)
        size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        shape = [context.cast(builder, values[1], count, types.intp)]
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(address, count, dtype), lower


@intrinsic
def borrow(typing: Any, array: Any) -> Any:
    """A view without a reference count, valid while the caller keeps `array` alive.

    Calls between kernels update reference counts atomically, which can dominate the cost of a short call.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array), lower
