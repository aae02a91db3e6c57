"""Megablox, the grouped matmul for TPUs."""

import math
from dataclasses import dataclass

from keras_dist.backends.jax.kernels.shapes import rounded_up
from keras_dist.core.types import Tensor

_LANES, _LARGEST_TILE = 128, 512


@dataclass(frozen=True)
class Megablox:
    interpret: bool = False
    """Whether to emulate the kernel, slowly and on any device, to check its results."""
    name = "Megablox"

    def __call__(self, rows: Tensor, matrices: Tensor, sizes: Tensor, share: float) -> Tensor:
        from jax.experimental.pallas.ops.tpu import megablox  # noqa: PLC0415  It is slow to import.

        # The backward pass swaps the two widths, and keeps the tiling.
        side = min(_LARGEST_TILE, rounded_up(min(matrices.shape[1:]), _LANES))
        tiling = math.gcd(len(rows), _LARGEST_TILE), side, side
        return megablox.gmm(rows, matrices, sizes, rows.dtype, tiling, interpret=self.interpret)
