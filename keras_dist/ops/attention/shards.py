"""Bringing attention's operands to the devices: each gets some rows, and all keys and values.

A device gets every n-th row. So whatever the mask, all have the same work, and skip the same tiles.
For a kernel, an all-to-all gives it all rows of fewer heads instead.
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
"""The mesh of a tiling for tensors that are one device's shards already."""


@dataclass(frozen=True)
class _OnStripes:
    function: Callable[[list[Tensor]], Tensor]

    def __call__(self, *shards: Tensor) -> Tensor:
        return ops.expand_dims(self.function([ops.squeeze(x, ROWS + 1) for x in shards]), ROWS + 1)


def on_shards(
    function: Callable[[list[Tensor]], Tensor], tiling: Tiling, operands: Sequence[Tensor]
) -> Tensor:
    """Operands are shaped like leaves. The result is (batch, heads, rows, width), here as there."""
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
    """Split along the tokens, so that a partitioner moves this tensor and not what makes it."""
    for_heads = tuple(name for name in tiling.axes[HEADS] if name not in tiling.context)
    spec = replace(pad((tiling.axes[BATCH], for_heads), len(x.shape)), tokens, tiling.context)
    return constrain(x, tiling.mesh, spec)


def _dealt(x: Tensor, tiling: Tiling) -> tuple[Tensor, Spec]:
    """With its rows as (turns, devices)."""
    mesh, (for_batch, for_heads, for_rows) = tiling.mesh, tiling.axes
    has = [x.shape[dim] == size for dim, size in enumerate(tiling.shape)]
    extra = [
        (new - old) * own for new, old, own in zip(tiling.padded, tiling.shape, has, strict=True)
    ]
    if any(extra):
        x = ops.pad(x, [(0, count) for count in (*extra, 0)])
    outer = (for_batch * has[BATCH], for_heads * (x.shape[HEADS] > 1))
    if tiling.context and has[BATCH] and x.shape[HEADS] > 1 and has[ROWS] != has[COLUMNS]:
        x = _as_outside(x, tiling, ROWS if has[ROWS] else COLUMNS)
    devices = mesh.count(for_rows * has[ROWS])
    is_large = (x.shape[-1] > 1) + has[ROWS] + has[COLUMNS] > 1 and mesh.count(for_rows) > 1
    if is_large:  # Or else a partitioner may compute it in the layout that it has in here.
        by_columns = for_rows * (not has[ROWS])
        x = constrain(x, mesh, (*outer, for_rows * has[ROWS], by_columns, ()))
    x = ops.reshape(x, (*x.shape[:ROWS], x.shape[ROWS] // devices, devices, *x.shape[COLUMNS:]))
    if is_large and has[ROWS]:
        x = constrain(x, mesh, (*outer, for_rows, (), (), ()))
    return x, (*outer, (), for_rows * has[ROWS], (), ())
