"""Explicit SIMD for numba kernels: a vector of 16 float32 lanes, and operations on it.

Loops of a dozen steps are too short for the compiler to vectorise, so kernels made of such loops
use this type instead. In Python, and so under NUMBA_DISABLE_JIT=1, lanes are a NumPy array and
bounds are checked. Compiled, they are an LLVM vector, which LLVM splits to suit the processor.
`+ - * /` work between lanes and numbers, and `lanes[k]` reads one lane.

numba's cache does not notice edits to this file: clear `__pycache__` after one.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import add, getitem, iadd, mul, sub, truediv
from typing import Any, TypeAlias, cast

import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.typing import NDArray

WIDTH = 16
Lanes: TypeAlias = NDArray[Any]

_EXP_LIMIT = 80.0  # keeps results normal numbers: denormals are slow
# 2^f on [-½, ½], highest power first, to a relative error of 2e-7.
_EXP2_COEFFICIENTS = (1.3276472e-3, 9.6755413e-3, 5.5507133e-2, 0.24022120, 0.69314697, 1.0000001)
_ROUGH_COEFFICIENTS = (5.517167e-2, 0.2426111, 0.693261, 0.9999281)


def zeros(*shape: int) -> NDArray[np.float32]:
    """Return an array that starts on a cache line, so that aligned lanes do not straddle two."""
    spare = np.zeros(math.prod(shape) + WIDTH, dtype=np.float32)
    return spare[-spare.ctypes.data // 4 % WIDTH :][: math.prod(shape)].reshape(shape)


def load(array: NDArray[Any], start: int) -> Lanes:
    """Return `array.flat[start : start + WIDTH]` of a C-contiguous float32 or signed array."""
    return _span(array, start).astype(np.float32)


def store(array: NDArray[Any], start: int, lanes: Lanes) -> None:
    """Into integers, lanes are rounded, and must fit."""
    _span(array, start)[:] = lanes if array.dtype == np.float32 else np.rint(lanes)


def prefetch(array: NDArray[Any], start: Any) -> None:
    """In compiled code, bring `array.flat[start]` into the cache. Any index is safe."""


def splat(value: float) -> Lanes:
    return np.full(WIDTH, value, dtype=np.float32)


def ramp() -> Lanes:
    """Return 0, 1, ..., WIDTH - 1."""
    return np.arange(WIDTH, dtype=np.float32)


def first(count: int) -> Lanes:
    """Return 1 in the first `count` lanes and 0 in the rest."""
    return (np.arange(WIDTH) < count).astype(np.float32)


def total(lanes: Lanes) -> float:
    return float(lanes.sum())


def peak(lanes: Lanes) -> float:
    return float(lanes.max())


def maximum(left: Lanes, right: Lanes) -> Lanes:
    return np.where(left > right, left, right)


def minimum(left: Lanes, right: Lanes) -> Lanes:
    return np.where(left < right, left, right)


def exp(lanes: Lanes) -> Lanes:
    """Return the exponential of `lanes`, which are first clipped to ±80."""
    return np.asarray(np.exp(np.clip(lanes, -_EXP_LIMIT, _EXP_LIMIT)))


def rough_exp2(lanes: Lanes) -> Lanes:
    """Return 2 to the power of `lanes`, which lie within ±120, to a relative error of 8e-5."""
    return np.asarray(np.exp2(lanes))


def _span(array: NDArray[Any], start: int) -> Lanes:
    if not 0 <= start <= array.size - WIDTH:
        raise IndexError(f"lanes at {start} leave an array of {array.size}")
    return array.ravel()[start : start + WIDTH]


# What follows tells numba how to compile the functions above. Its extension API has no types.

_numba: Any = extending
_types: Any = types
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)
# Adding this rounds to an integer, and leaves that in the low bits.
_ROUNDER = ir.Constant(_FLOATS, [1.5 * 2**23] * WIDTH)
_FUSE = ("contract",)
_INSTRUCTIONS = {add: "fadd", iadd: "fadd", sub: "fsub", mul: "fmul", truediv: "fdiv"}
_INDEX = _types.Integer
_PLACE = (_types.Array, _INDEX)


class _LanesType(_types.Type):  # type: ignore[misc]
    """What numba calls lanes."""


class _LanesModel(_numba.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_numba.register_model(_LanesType)(_LanesModel)
_LANES = _LanesType("Lanes")


def _compiles(function: Any, typer: Any, *parameters: Any) -> Callable[[Any], Any]:
    """Compile `function` of these types by the decorated emitter. `typer` gives its result type."""
    _numba.type_callable(function)(lambda context: typer)
    return cast("Callable[[Any], Any]", _numba.lower_builtin(function, *parameters))


def _constant(value: float, vector: Any = _FLOATS) -> Any:
    return ir.Constant(vector, [value] * WIDTH)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(_INTEGERS, order))


def _as_lanes(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _LANES:
        return value
    number = context.cast(builder, value, numba_type, _types.float32)
    single = builder.insert_element(_constant(0.0), number, ir.IntType(32)(0))
    return _shuffle(builder, single, [0] * WIDTH)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    start = context.cast(builder, arguments[1], signature.args[1], _types.intp)
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), WIDTH)
    return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer())


def _is_flat(array: Any) -> bool:
    return isinstance(array, _types.Array) and array.layout == "C" and array.dtype.bitwidth <= 32


@_compiles(load, lambda flat, start: _LANES if _is_flat(flat) else None, *_PLACE)
def _emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = _address(context, builder, signature, arguments)
    values = builder.load(address, align=1, typ=address.type.pointee)
    return values if values.type == _FLOATS else builder.sitofp(values, _FLOATS)


@_compiles(store, lambda flat, at, lanes: _types.none if _is_flat(flat) else None, *_PLACE, _LANES)
def _emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address, values = _address(context, builder, signature, arguments), arguments[2]
    if (vector := address.type.pointee) != _FLOATS:
        rounded = builder.fadd(values, _ROUNDER, flags=_FUSE)
        values = builder.trunc(builder.bitcast(rounded, _INTEGERS), vector)
    builder.store(values, address, align=1)
    return context.get_dummy_value()


@_compiles(prefetch, lambda flat, start: _types.none, *_PLACE)
def _emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # to read, in every cache, data
    address = _address(context, builder, signature, arguments)
    values = builder.bitcast(address, _FLOATS.as_pointer()), *flags
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), values)
    return context.get_dummy_value()


@_compiles(splat, lambda value: _LANES, _types.Number)
def _emit_splat(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _as_lanes(context, builder, arguments[0], signature.args[0])


@_compiles(ramp, lambda: _LANES)
def _emit_ramp(*_: Any) -> Any:
    return ir.Constant(_FLOATS, [float(lane) for lane in range(WIDTH)])


@_compiles(first, lambda count: _LANES, _INDEX)
def _emit_first(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    count = _emit_splat(context, builder, signature, arguments)
    below = builder.fcmp_ordered("<", _emit_ramp(), count)
    return builder.select(below, _constant(1.0), _constant(0.0))


def _choose(comparison: str, builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


def _emit_choice(comparison: str, context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return _choose(comparison, builder, *arguments)


def _emit_reduction(combine: Any, context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    lanes = arguments[0]
    for step in (8, 4, 2, 1):
        lanes = combine(builder, lanes, _shuffle(builder, lanes, [k ^ step for k in range(WIDTH)]))
    return builder.fpext(builder.extract_element(lanes, ir.IntType(32)(0)), ir.DoubleType())


for _function, _comparison in (maximum, ">"), (minimum, "<"):
    _compiles(_function, lambda a, b: _LANES, _LANES, _LANES)(partial(_emit_choice, _comparison))
for _reduction, _combine in (total, ir.IRBuilder.fadd), (peak, partial(_choose, ">")):
    _compiles(_reduction, lambda lanes: _types.float64, _LANES)(partial(_emit_reduction, _combine))


@_compiles(exp, lambda lanes: _LANES, _LANES)
def _emit_exp(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    x = _choose(">", builder, arguments[0], _constant(-_EXP_LIMIT))
    x = _choose("<", builder, x, _constant(_EXP_LIMIT))
    return _exp2(builder, builder.fmul(x, _constant(math.log2(math.e))), _EXP2_COEFFICIENTS)


@_compiles(rough_exp2, lambda lanes: _LANES, _LANES)
def _emit_rough_exp2(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _exp2(builder, arguments[0], _ROUGH_COEFFICIENTS)


def _exp2(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    shifted = builder.fadd(x, _ROUNDER)
    fraction = builder.fsub(x, builder.fsub(shifted, _ROUNDER))
    power = _constant(coefficients[0])
    for coefficient in coefficients[1:]:
        product = builder.fmul(power, fraction, flags=_FUSE)
        power = builder.fadd(product, _constant(coefficient), flags=_FUSE)
    exponent = builder.shl(builder.bitcast(shifted, _INTEGERS), _constant(23, _INTEGERS))
    return builder.bitcast(builder.add(builder.bitcast(power, _INTEGERS), exponent), _FLOATS)


@_compiles(getitem, lambda lanes, k: _types.float64 if lanes == _LANES else None, _LANES, _INDEX)
def _emit_lane(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.fpext(builder.extract_element(*arguments), ir.DoubleType())


def _type_arithmetic(left: Any, right: Any) -> Any:
    numeric = all(isinstance(side, _LanesType | _types.Number) for side in (left, right))
    return _LANES if numeric and _LANES in (left, right) else None


def _emit_arithmetic(name: str, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pairs = zip(arguments, signature.args, strict=True)
    left, right = (_as_lanes(context, builder, *pair) for pair in pairs)
    return getattr(builder, name)(left, right, flags=_FUSE)


for _operator, _instruction in _INSTRUCTIONS.items():
    _numba.type_callable(_operator)(lambda context: _type_arithmetic)
    for _sides in (_LANES, _LANES), (_LANES, _types.Number), (_types.Number, _LANES):
        _numba.lower_builtin(_operator, *_sides)(partial(_emit_arithmetic, _instruction))
