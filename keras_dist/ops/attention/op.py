"""Sharded `dot_product_attention`, by a fused kernel if one applies, and otherwise in tiles."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_dist.backends import backend
from keras_dist.backends.kernels import AttentionOptions, FusedAttention, Problem
from keras_dist.cluster.topology import platform_of
from keras_dist.core.mesh import Mesh
from keras_dist.core.scores import Tiling, is_long, tiling_for, tiling_for_kernel
from keras_dist.core.spec import Axes
from keras_dist.core.types import Tensor
from keras_dist.ops.attention.formulas import COLUMNS, HEADS, ROWS, Builder, Cast, Slot
from keras_dist.ops.attention.parts import UnknownStepError, take_apart
from keras_dist.ops.attention.shards import ONE_DEVICE, on_shards
from keras_dist.ops.attention.tiled import Blockwise, RowMaxima
from keras_dist.ops.kernel_trials import trusts_on

_FEWEST_KERNEL_TOKENS = 16
"""With fewer tokens, as in decoding, the scores are smaller than the keys and need no kernel."""


class Split(NamedTuple):
    """How attention is sharded over a mesh."""

    mesh: Mesh
    axes: tuple[Axes, Axes, Axes] | None
    """The mesh axes of the batch, the heads and the rows. None for per-device tensors."""
    strict: bool = False
    """Whether a kernel that fails its trial is an error."""


class Operands(NamedTuple):
    """Attention's inputs, each of shape (batch, its own heads, tokens, width)."""

    query: Tensor
    key: Tensor
    value: Tensor


class Formulas(NamedTuple):
    """What a layer does to its scores before and after the softmax, as steps of a `Builder`."""

    scores: Slot
    """Computes the softmax's input from the matmul of queries and keys."""
    weights: Slot | None = None
    """Computes the attention weights from the softmax's output."""
    sink: Tensor = None
    """The attention sink's logits, of shape (batch, heads, rows)."""


@dataclass(frozen=True)
class _ByKernel:
    tiling: Tiling
    kernel: FusedAttention
    has_sink: bool

    def __call__(self, operands: list[Tensor]) -> Tensor:
        columns, padded = self.tiling.shape[COLUMNS], self.tiling.padded[COLUMNS]
        query, key, value, sink, *leaves = (
            x[:, :, :, :columns] if x.shape[COLUMNS] == padded != columns else x for x in operands
        )
        query, key, value = (
            ops.swapaxes(ops.squeeze(x, dim), 1, 2) for x, dim in ((query, 3), (key, 2), (value, 2))
        )
        sink = sink[..., 0, 0] if self.has_sink else None
        return ops.swapaxes(self.kernel(query, key, value, sink, leaves), 1, 2)


def dot_product_attention(
    operands: Sequence[Tensor],
    bias: Tensor,
    mask: Tensor,
    scale: Tensor,
    options: AttentionOptions,
    split: Split,
) -> tuple[Tensor, str, Builder | None]:
    """Computes `keras.ops.dot_product_attention` of `operands`: the query, key and value.

    Also returns which implementation ran and why, and the builder that read the bias and mask.
    """
    (query, key, value), kernels = operands, backend().kernels
    _check(query, key, value, bias, mask)
    batch, rows, heads, width = query.shape
    scale = 1 / math.sqrt(width) if scale is None else scale
    if backend().arrays.is_tensor(scale):
        query, scale = ops.cast(query * ops.cast(scale, query.dtype), query.dtype), 1.0
    builder = Builder((batch, heads, rows, key.shape[1]))
    by_head = Operands(*(ops.swapaxes(x, 1, 2) for x in (query, key, value)))
    formulas = _formulas_of(builder, ops.dtype(query), (bias, mask, float(scale)), options)
    result, path = attend(split, builder, by_head, formulas, options.use_kernels)
    if result is None and kernels:
        return kernels.plain((query, key, value), bias, mask, float(scale), options), path, None
    result = _in_tiles(split, builder, by_head, formulas) if result is None else result
    return ops.swapaxes(result, 1, 2), path, builder


def _check(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor) -> None:
    if (
        len(value.shape) != 4
        or key.shape[:3] != value.shape[:3]
        or (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3])
        or query.shape[2] % key.shape[2]
    ):
        raise ValueError(
            "dot_product_attention needs a query of shape (batch, rows, heads, width), and a key "
            "and a value of shape (batch, columns, a divisor of heads, width), but got "
            f"{query.shape}, {key.shape} and {value.shape}."
        )
    full = (query.shape[0], query.shape[2], query.shape[1], key.shape[1])
    for name, x in (("bias", bias), ("mask", mask)):
        sizes = () if x is None else tuple(x.shape)[::-1]
        if len(sizes) > 4 or any(a not in (1, b) for a, b in zip(sizes, full[::-1], strict=False)):
            raise ValueError(
                f"The {name} of shape {x.shape} does not broadcast to the scores' {full}."
            )


def _formulas_of(
    builder: Builder, dtype: str, changes: tuple[Tensor, Tensor, float], options: AttentionOptions
) -> Formulas:
    """Returns the formulas of Keras's op. `changes` holds its bias, mask and scale."""
    (bias, mask, scale), apply = changes, builder.apply
    wide = keras.backend.result_type(dtype, "float32")
    sees = None if mask is None else apply(Cast("bool"), builder.read(mask))
    if options.is_causal:
        places = (builder.constant(0) if x is None else x for x in builder.axes[ROWS:])
        earlier = apply(operator.ge, *places)
        sees = earlier if sees is None else apply(ops.logical_and, sees, earlier)
    scores = apply(operator.mul, builder.argument, builder.constant(scale, wide), kind="multiply")
    if bias is not None:
        scores = apply(operator.add, scores, apply(Cast(wide), builder.read(bias)), kind="add")
    if options.soft_cap is not None:
        cap = builder.constant(options.soft_cap, wide)
        capped = apply(ops.tanh, apply(operator.truediv, scores, cap, kind="divide"), kind="tanh")
        scores = apply(operator.mul, capped, cap, kind="multiply")
    if sees is not None:
        # A finite number, so that a fully masked row averages all values.
        hidden = builder.constant(-0.7 * float(np.finfo(wide).max), wide)
        scores = apply(_select, sees, hidden, scores, kind="select")
    return Formulas(scores)


def _select(flags: Tensor, if_false: Tensor, if_true: Tensor) -> Tensor:
    return ops.where(flags, if_true, if_false)


def attend(
    split: Split, builder: Builder, operands: Operands, formulas: Formulas, use_kernels: bool
) -> tuple[Tensor | None, str]:
    """Returns attention's output, or None if plain ops are best, and the implementation chosen."""
    result, why = _fused(split, builder, operands, formulas, use_kernels)
    if result is not None:
        return result, why
    if is_long(*builder.shape[ROWS:]):
        return _in_tiles(split, builder, operands, formulas), f"a loop over tiles, because {why}"
    return None, f"the plain formula, because {why}"


def _fused(
    split: Split, builder: Builder, operands: Operands, formulas: Formulas, use_kernels: bool
) -> tuple[Tensor | None, str]:
    """Returns a fused kernel's output and description, or None and why no kernel applies."""
    kernels, mesh, shape = backend().kernels, split.mesh, builder.shape
    if split.axes is None:
        return None, "it is inside a manual region"
    if kernels is None or not kernels.exist_for(mesh):
        return None, "no kernel runs here"
    if not use_kernels:
        return None, "flash attention is turned off"
    if min(shape[ROWS:]) < _FEWEST_KERNEL_TOKENS or 0 in shape:
        return None, "the tokens are few"
    try:
        constant = functools.partial(kernels.constant, leaves=builder.leaves)
        parts = take_apart(builder, *formulas[:2], formulas.sink is not None, constant)
    except UnknownStepError as error:
        return None, str(error)
    # A mask that comes with the batch is large, and every device would need all of it.
    shapes = (leaf.shape for leaf in builder.leaves)
    is_dense = any(x[HEADS] == 1 and min(x[ROWS], x[COLUMNS]) > 1 for x in shapes)
    own = tiling_for_kernel(mesh, split.axes, shape, keeps_rows_split=is_dense)
    query, key, value = operands
    dtype = keras.backend.result_type(*map(ops.dtype, operands))
    problem = Problem(
        parts.scores,
        builder.leaves,
        shape,
        dtype,
        (key.shape[-1], value.shape[-1]),
        is_grouped=key.shape[HEADS] < shape[HEADS],
        has_whole_rows=mesh.count(own.axes[ROWS]) == 1,
        head_axes=own.axes[HEADS],
    )
    if isinstance(kernel := kernels.choose(problem, mesh, trusts_on(mesh, split.strict)), str):
        return None, kernel
    for factor in parts.query_factors:
        query = query * factor(None, builder.leaves)
    cast = Operands(*(ops.cast(x, dtype) for x in (query, key, value)))
    given = [*_like_leaves(cast, formulas.sink, own), *builder.leaves]
    result = on_shards(_ByKernel(own, kernel, formulas.sink is not None), own, given)
    return result if parts.output_factor == 1 else result * parts.output_factor, kernel.description


def _in_tiles(split: Split, builder: Builder, operands: Operands, formulas: Formulas) -> Tensor:
    """Returns attention's output, (batch, heads, rows, width), from a loop over tiles."""
    scores, weights, sink = formulas
    own, (batch, _, rows, columns) = _tiling(split, builder), builder.shape
    function = Blockwise(
        own,
        builder.formula(scores),
        None if weights is None else builder.formula(weights),
        has_sink=sink is not None,
        may_skip=builder.has_pattern(scores),
    )
    real = ops.ones((batch, 1, rows, 1, 1), "bool"), ops.ones((1, 1, 1, columns, 1), "bool")
    return on_shards(function, own, [*_like_leaves(operands, sink, own), *real, *builder.leaves])


def any_in_row(split: Split, builder: Builder, flags: Slot) -> Tensor:
    """Returns whether `flags` is true anywhere in each row, as (batch, heads, rows, 1)."""
    is_column = builder.read(ops.ones((builder.shape[COLUMNS],), "bool"))
    found = builder.apply(Cast("int32"), builder.apply(ops.logical_and, flags, is_column))
    own, kernels = _tiling(split, builder), backend().kernels
    if kernels and kernels.exist_for(split.mesh):  # Their compilers fuse the whole reduction.
        own = dataclasses.replace(own, row_tiles=1, column_tiles=1)
    return on_shards(RowMaxima(own, builder.formula(found)), own, builder.leaves) > 0


def _tiling(split: Split, builder: Builder) -> Tiling:
    mesh, axes = (split.mesh, split.axes) if split.axes else (ONE_DEVICE, ((), (), ()))
    return tiling_for(mesh, axes, builder.shape, on_cpus=platform_of(split.mesh) == "cpu")


def _like_leaves(operands: Operands, sink: Tensor, own: Tiling) -> list[Tensor]:
    """Returns the query, key, value and sink as (batch, heads, rows, columns, width)."""
    # Where key-value heads are fewer than shards, each shard gets a copy of the one it needs.
    groups = math.lcm(*(x.shape[HEADS] for x in operands[1:]), own.mesh.count(own.axes[HEADS]))
    groups = groups if own.padded[HEADS] == own.shape[HEADS] else own.shape[HEADS]
    key, value = (ops.expand_dims(_with_heads(x, groups), ROWS) for x in operands[1:])
    sink = ops.zeros((1,) * 5) if sink is None else ops.reshape(sink, (*sink.shape, 1, 1))
    return [ops.expand_dims(operands.query, COLUMNS), key, value, sink]


def _with_heads(x: Tensor, count: int) -> Tensor:
    batch, heads, *rest = x.shape
    if heads == count:
        return x
    spread = ops.broadcast_to(ops.expand_dims(x, 2), (batch, heads, count // heads, *rest))
    return ops.reshape(spread, (batch, count, *rest))
