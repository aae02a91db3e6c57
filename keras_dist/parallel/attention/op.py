"""`dot_product_attention` on a mesh: by a kernel where one applies, and otherwise blockwise."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_dist.backends.protocol import AttentionOptions, Kernel
from keras_dist.cluster.topology import platform_of
from keras_dist.core.scores import Tiling, tiling_for
from keras_dist.core.types import Tensor
from keras_dist.model.policy import Policy
from keras_dist.parallel.attention.formulas import (
    BATCH,
    COLUMNS,
    HEADS,
    ROWS,
    Builder,
    Cast,
    Formula,
    Slot,
)
from keras_dist.parallel.attention.online import Blockwise, RowMaxima
from keras_dist.parallel.attention.shards import on_shards


class Operands(NamedTuple):
    """Each is (batch, its own heads, tokens, width)."""

    query: Tensor
    key: Tensor
    value: Tensor


@dataclass(frozen=True)
class _ByKernel:
    tiling: Tiling
    kernel: Kernel
    mask: Formula | None

    def __call__(self, operands: list[Tensor]) -> Tensor:
        query, *others = (ops.squeeze(x, dim) for x, dim in zip(operands, (3, 2, 2), strict=False))
        key, value = (x[:, :, : self.tiling.shape[COLUMNS]] for x in others)
        leaves, mask = operands[3:], self.mask
        by_rows = [x.shape[ROWS] == self.tiling.local[ROWS] for x in leaves]
        query, key, value = (ops.swapaxes(x, 1, 2) for x in (query, key, value))
        return self.kernel(
            query,
            key,
            value,
            (lambda tile: mask(None, tile)[..., : self.tiling.shape[COLUMNS]]) if mask else None,
            list(zip(leaves, by_rows, strict=True)),
            self.tiling.row_tiles,
        ).swapaxes(1, 2)


def check(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor) -> None:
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


def dot_product_attention(
    policy: Policy,
    builder: Builder,
    operands: Operands,
    changes: tuple[Tensor, Tensor, float],
    options: AttentionOptions,
    kernel: Kernel | None,
) -> Tensor:
    """`changes` are the bias, the mask and the scale."""
    bias, mask, scale = changes
    wide = keras.backend.result_type(operands.query.dtype, "float32")
    sees = None if mask is None else builder.apply(Cast("bool"), builder.read(mask))
    own = _tiling(policy, builder, kernel.row_unit if kernel else 0)
    is_causal_by_kernel = kernel and sees is None and own.mesh.count(own.axes[ROWS]) == 1
    if options.is_causal and not is_causal_by_kernel:
        places = (builder.constant(0) if x is None else x for x in builder.axes[ROWS:])
        earlier = builder.apply(operator.ge, *places)
        sees = earlier if sees is None else builder.apply(ops.logical_and, sees, earlier)
    if kernel:
        function = _ByKernel(own, kernel, None if sees is None else builder.formula(sees))
        return on_shards(function, own, [*_like_leaves(operands, own), *builder.leaves])
    scores = builder.apply(operator.mul, builder.argument, builder.constant(scale, wide))
    if bias is not None:
        scores = builder.apply(operator.add, scores, builder.apply(Cast(wide), builder.read(bias)))
    if options.soft_cap is not None:
        cap = builder.constant(options.soft_cap, wide)
        capped = builder.apply(ops.tanh, builder.apply(operator.truediv, scores, cap))
        scores = builder.apply(operator.mul, capped, cap)
    if sees is not None:
        # A finite number, so that a row with no key to see averages them all.
        hidden = builder.constant(-0.7 * float(np.finfo(wide).max), wide)
        scores = builder.apply(ops.where, sees, scores, hidden)
    return blockwise(policy, builder, operands, scores)


def blockwise(
    policy: Policy,
    builder: Builder,
    operands: Operands,
    scores: Slot,
    weights: Slot | None = None,
    sink: Tensor = None,
) -> Tensor:
    """The result is (batch, heads, rows, width), and a sink is (batch, heads, rows)."""
    own, (batch, _, rows, columns) = _tiling(policy, builder), builder.shape
    function = Blockwise(
        own,
        builder.formula(scores),
        None if weights is None else builder.formula(weights),
        has_sink=sink is not None,
        may_skip=builder.has_pattern(scores),
    )
    sinks = ops.zeros((1,) * 5) if sink is None else ops.reshape(sink, (*sink.shape, 1, 1))
    real = ops.ones((batch, 1, rows, 1, 1), "bool"), ops.ones((1, 1, 1, columns, 1), "bool")
    return on_shards(function, own, [*_like_leaves(operands, own), sinks, *real, *builder.leaves])


def any_in_row(policy: Policy, builder: Builder, flags: Slot) -> Tensor:
    """Whether a formula is true anywhere in each row: (batch, heads, rows, 1)."""
    is_column = builder.read(ops.ones((builder.shape[COLUMNS],), "bool"))
    found = builder.apply(Cast("int32"), builder.apply(ops.logical_and, flags, is_column))
    own = _tiling(policy, builder)
    return on_shards(RowMaxima(own, builder.formula(found)), own, builder.leaves) > 0


def _tiling(policy: Policy, builder: Builder, kernel_rows: int = 0) -> Tiling:
    mesh, shape = policy.abstract_mesh, builder.shape
    axes = (*policy.attention_axes(shape[BATCH], shape[HEADS]), policy.roles.sequence)
    on_cpus = platform_of(mesh) == "cpu"
    return tiling_for(mesh, axes, shape, on_cpus=on_cpus, kernel_rows=kernel_rows)


def _like_leaves(operands: Operands, own: Tiling) -> list[Tensor]:
    # Where key-value heads are fewer than shards, each shard gets a copy of the one it needs.
    groups = math.lcm(*(x.shape[HEADS] for x in operands[1:]), own.mesh.count(own.axes[HEADS]))
    key, value = (
        x if x.shape[HEADS] == groups else _repeated(x, groups // x.shape[HEADS])
        for x in operands[1:]
    )
    return [
        ops.expand_dims(operands.query, COLUMNS),
        *(ops.expand_dims(x, ROWS) for x in (key, value)),
    ]


def _repeated(x: Tensor, copies: int) -> Tensor:
    batch, heads, *rest = x.shape
    spread = ops.broadcast_to(ops.expand_dims(x, 2), (batch, heads, copies, *rest))
    return ops.reshape(spread, (batch, heads * copies, *rest))
