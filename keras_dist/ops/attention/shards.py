"""Shards attention's operands, so that each device gets some query rows and all keys and values.

Of n devices, each gets every n-th row, so under any mask all do equal work and skip the same tiles.
For a fused kernel, an all-to-all gives each device all rows of fewer heads instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.mesh import Mesh
from keras_dist.core.scores import Tiling
from keras_dist.core.spec import Spec, pad, replace
from keras_dist.core.types import Tensor
from keras_dist.ops.attention.formulas import BATCH, COLUMNS, HEADS, ROWS
from keras_dist.sharding.tensor_layout import constrain

SCOPE = "sharded_attention"
ONE_DEVICE = Mesh((1,), ("device",), (None,))
"""The mesh of a tiling whose tensors are already one device's shards."""


@dataclass(frozen=True)
class _OnStripes:
    function: Callable[[list[Tensor]], Tensor]

    def __call__(self, *shards: Tensor) -> Tensor:
        return ops.expand_dims(self.function([ops.squeeze(x, ROWS + 1) for x in shards]), ROWS + 1)


def on_shards(
    function: Callable[[list[Tensor]], Tensor], tiling: Tiling, operands: Sequence[Tensor]
) -> Tensor:
    """Runs `function` per device, from 5-D operands to a (batch, heads, rows, width) result."""
    mesh, (batch, heads, rows, _) = tiling.mesh, tiling.shape
    spec = (*tiling.axes, ())
    with keras.name_scope(SCOPE), backend().tracer.labelled(SCOPE):
        dealt, specs = zip(*(_dealt(x, tiling) for x in operands), strict=True)
        stripes = (*spec[:ROWS], (), *spec[ROWS:])
        if mesh is ONE_DEVICE:
            result = _OnStripes(function)(*backend().manual.vary_alike(dealt))
        else:
            result = backend().manual.map_shards(_OnStripes(function), mesh, dealt, specs, stripes)
        if mesh.count(spec[ROWS]) > 1:
            result = constrain(result, mesh, (*spec, ()))
        result = ops.reshape(result, (*tiling.padded[:COLUMNS], -1))
        result = _as_outside(result, tiling, ROWS) if tiling.context else result
        is_padded = tiling.padded[:COLUMNS] != tiling.shape[:COLUMNS]
        return result[:batch, :heads, :rows] if is_padded else result


def _as_outside(x: Tensor, tiling: Tiling, tokens: int) -> Tensor:
    """Shards `x` along its tokens, so that the partitioner reshards `x` and not its inputs."""
    for_heads = tuple(name for name in tiling.axes[HEADS] if name not in tiling.context)
    spec = replace(pad((tiling.axes[BATCH], for_heads), len(x.shape)), tokens, tiling.context)
    return constrain(x, tiling.mesh, spec)


def _dealt(x: Tensor, tiling: Tiling) -> tuple[Tensor, Spec]:
    """Returns `x` padded and with its rows reshaped to (rows per device, devices), and its spec."""
    mesh, (for_batch, for_heads, for_rows) = tiling.mesh, tiling.axes
    has = [x.shape[dim] == size for dim, size in enumerate(tiling.shape)]
    extra = [(tiling.padded[dim] - size) * has[dim] for dim, size in enumerate(tiling.shape)]
    if any(extra):
        x = ops.pad(x, [(0, count) for count in (*extra, 0)])
    outer = (for_batch * has[BATCH], for_heads * (x.shape[HEADS] > 1))
    if tiling.context and has[BATCH] and x.shape[HEADS] > 1 and has[ROWS] != has[COLUMNS]:
        x = _as_outside(x, tiling, ROWS if has[ROWS] else COLUMNS)
    devices = mesh.count(for_rows * has[ROWS])
    is_large = (x.shape[-1] > 1) + has[ROWS] + has[COLUMNS] > 1 and mesh.count(for_rows) > 1
    if is_large:  # Otherwise the partitioner may compute `x` in attention's own layout.
        by_columns = for_rows * (not has[ROWS])
        x = constrain(x, mesh, (*outer, for_rows * has[ROWS], by_columns, ()))
    x = ops.reshape(x, (*x.shape[:ROWS], x.shape[ROWS] // devices, devices, *x.shape[COLUMNS:]))
    if is_large and has[ROWS]:
        x = constrain(x, mesh, (*outer, for_rows, (), (), ()))
    return x, (*outer, (), for_rows * has[ROWS], (), ())
