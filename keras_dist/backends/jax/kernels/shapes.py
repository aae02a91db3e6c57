"""Padding tensors to the sizes that kernels take."""

import jax.numpy as jnp

from keras_dist.core.types import Tensor


def padded(x: Tensor, sizes: dict[int, int], value: float = 0) -> Tensor:
    """Pads `x`, unless it is None, at the end of each dimension in `sizes`."""
    if x is None or all(x.shape[dim] == size for dim, size in sizes.items()):
        return x
    widths = [(0, sizes.get(dim, size) - size) for dim, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
