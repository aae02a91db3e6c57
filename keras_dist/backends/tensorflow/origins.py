"""Describing the op that made a symbolic tensor, so that any tile of it can be recomputed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dist.backends.origins import (
    Concatenated,
    Elementwise,
    Lookup,
    Opaque,
    Origin,
    Reshaped,
    View,
    along,
    same_as,
)
from keras_dist.backends.tensorflow import philox
from keras_dist.backends.tensorflow.spmd.rules.elementwise import BINARY, UNARY
from keras_dist.core.types import Tensor
from keras_dist.runtime.trace import UnknownSizeError, current_trace

_KINDS: dict[str, Any] = {"Cast": "cast", "SelectV2": "select"}
_KINDS |= {"Mul": "multiply", "RealDiv": "divide", "Sub": "subtract"}
_ELEMENTWISE = {*UNARY, *BINARY, "SelectV2", "ClipByValue", "StopGradient"}
_FILLED = {"ZerosLike": 0, "OnesLike": 1}
_FROM_OUTSIDE = ("Placeholder", "IdentityN", "ReadVariableOp")


@dataclass(frozen=True)
class _RawOp:
    name: str
    arguments: tuple[str, ...]
    settings: tuple[tuple[str, object], ...]

    def __call__(self, *operands: Tensor) -> Tensor:
        given = dict(zip(self.arguments, operands, strict=True))
        return getattr(tf.raw_ops, self.name)(**given, **dict(self.settings))


def origin_of(x: Tensor) -> Origin | None:
    if not tf.is_symbolic_tensor(x) or x.op.type in _FROM_OUTSIDE:
        is_mask = tf.is_symbolic_tensor(x) and x.op.type == "IdentityN" and not x.dtype.is_floating
        return same_as(x.op.inputs[x.value_index]) if is_mask else None
    op, operands = x.op, list(x.op.inputs)
    if not all(operand.shape.is_fully_defined() for operand in operands):
        return Opaque(op.type)
    if op.type in _FILLED:
        return View(tf.cast(_FILLED[op.type], x.dtype), [])
    if op.type in _ELEMENTWISE:
        inferred = {argument.type_attr for argument in op.op_def.input_arg}
        names = (attr.name for attr in op.op_def.attr if attr.name not in inferred)
        arguments = tuple(argument.name for argument in op.op_def.input_arg)
        function = _RawOp(op.type, arguments, tuple((name, op.get_attr(name)) for name in names))
        return Elementwise(function, operands, _KINDS.get(op.type))
    return _rearranged(op, operands, x) or _made(op, operands, x) or Opaque(op.type)


def _rearranged(op: tf.Operation, operands: list[Tensor], x: Tensor) -> Origin | None:
    name, rank = op.type, len(x.shape)
    if name in ("Identity", "EnsureShape", "BroadcastTo", "Tile"):
        sizes = zip(operands[0].shape[::-1], x.shape[::-1], strict=False)
        is_broadcast = all(own in (1, size) for own, size in sizes)
        dims = range(rank - len(operands[0].shape), rank)
        return View(operands[0], dims) if is_broadcast else None
    if name in ("Reshape", "ExpandDims", "Squeeze"):
        return Reshaped(operands[0])
    if name == "Slice":
        pairs = enumerate(zip(operands[0].shape, x.shape, strict=True))
        return View(operands[0], range(rank), [a - b and operands[1][d] for d, (a, b) in pairs])
    if name == "StridedSlice":
        return _strided_slice(op)
    if name not in ("Transpose", "ConcatV2", "GatherV2"):
        return None
    if (setting := tf.get_static_value(operands[-1])) is None:
        return None
    if name == "Transpose":
        return View(operands[0], np.argsort(setting).tolist())
    if name == "ConcatV2":
        return Concatenated(operands[:-1], int(setting) % rank)
    return _lookup(operands[0], operands[1], int(setting), op.get_attr("batch_dims"), rank)


def _made(op: tf.Operation, operands: list[Tensor], x: Tensor) -> Origin | None:
    shape = tuple(x.shape)

    def places(dim: int) -> Tensor:
        return tf.reshape(tf.range(shape[dim]), along(dim % len(shape), shape))

    if op.type == "Fill":
        return View(operands[1], [])
    if op.type == "MatrixBandPart":
        below, above = (tf.cast(n, tf.int32) for n in operands[1:])
        distance = places(-2) - places(-1)
        inside = ((below < 0) | (distance <= below)) & ((above < 0) | (-distance <= above))
        return same_as(tf.where(inside, operands[0], tf.zeros((), x.dtype)))
    if op.type == "Cumsum" and not op.get_attr("reverse") and not op.get_attr("exclusive"):
        dim, source = tf.get_static_value(operands[1]), operands[0].op
        if dim is not None and source.type == "Fill":
            counts = tf.cast(tf.range(1, shape[dim] + 1), x.dtype)
            return View(counts * source.inputs[1], [int(dim) % len(shape)])
    if op.type == "StatelessRandomUniformV2" and philox.draws(op):
        words = tf.unstack(tf.bitcast(tf.concat(operands[1:3], 0), tf.int64))
        indices = map(places, range(len(shape)))
        return Elementwise(philox.Uniform(shape, x.dtype), [*words, *indices])
    return None


def _strided_slice(op: tf.Operation) -> View | None:
    operand, *bounds = op.inputs
    begins, ends, strides = map(tf.get_static_value, bounds)
    if begins is None or ends is None or strides is None or (strides != 1).any():
        return None

    def has(flag: str, place: int) -> bool:
        return bool(op.get_attr(f"{flag}_mask") >> place & 1)

    named = sum(not has("new_axis", i) and not has("ellipsis", i) for i in range(len(begins)))
    dims, starts, result_dim = list[int | None](), list[int](), 0

    def keep(count: int) -> int:
        dims.extend(range(result_dim, result_dim + count))
        starts.extend([0] * count)
        return count

    for place, begin in enumerate(begins.tolist()):
        if has("ellipsis", place):
            result_dim += keep(len(operand.shape) - named)
        elif has("new_axis", place):
            result_dim += 1
        else:
            start = 0 if has("begin", place) and not has("shrink_axis", place) else begin
            starts.append(slice(start, None).indices(operand.shape[len(dims)])[0])
            dims.append(None if has("shrink_axis", place) else result_dim)
            result_dim += not has("shrink_axis", place)
    keep(len(operand.shape) - len(dims))
    return View(operand, dims, starts)


def _lookup(table: Tensor, indices: Tensor, dim: int, shared: int, rank: int) -> Lookup | None:
    dim %= len(table.shape)
    if shared < 0:
        return None
    after = len(table.shape) - dim - 1
    shape = [*indices.shape[:shared], *[1] * (dim - shared), *indices.shape[shared:], *[1] * after]
    return Lookup(table, [*range(dim), tf.reshape(indices, shape), *range(rank - after, rank)])


def constant_of(x: Tensor) -> float | None:
    value = tf.get_static_value(x)
    return None if value is None else np.asarray(value).item()


def readable(function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    return function(*tensors)


def can_read() -> bool:
    return not tf.executing_eagerly()


def require_sizes(is_long: bool) -> None:
    if current_trace().may_be_long or (is_long and current_trace().may_be_long is not None):
        raise UnknownSizeError("Long attention and experts need the batch's sizes.")
