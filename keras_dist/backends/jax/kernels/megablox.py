"""The TPU kernel that multiplies consecutive groups of rows, each by its own matrix."""

import math

from keras_dist.core.types import Device, Function, Tensor

_LANES, _LARGEST_TILE = 128, 512


def choose(device: Device, dtype: str) -> Function | None:
    return grouped_matmul if device.platform == "tpu" and dtype in ("bfloat16", "float32") else None


def grouped_matmul(
    rows: Tensor, matrices: Tensor, sizes: Tensor, interpret: bool = False
) -> Tensor:
    """`sizes` has one more group than there are matrices, whose rows give zeros."""
    from jax.experimental.pallas.ops.tpu import megablox  # noqa: PLC0415  Pallas is slow to import.

    # The backward pass swaps the two widths, and keeps the tiling.
    side = min(_LARGEST_TILE, -(-min(matrices.shape[1:]) // _LANES) * _LANES)
    tiling = math.gcd(len(rows), _LARGEST_TILE), side, side
    return megablox.gmm(rows, matrices, sizes, rows.dtype, tiling, interpret=interpret)
