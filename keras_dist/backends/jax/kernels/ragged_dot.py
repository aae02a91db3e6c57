"""tokamax's grouped matmul and its gradients, for NVIDIA GPUs from Hopper on."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.autodiff import add_at, counted
from keras_dist.backends.jax.flops import expecting, noting_flops, priced
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.grouped_gradient import ROWS_AT_ONCE, grouped_gradient
from keras_dist.backends.jax.kernels.shapes import padded, rounded_up
from keras_dist.core.types import Device, Nested, Tensor

_WIDTH_UNIT = 128
_TILES_PER_GROUP = 4
_TILE_ROWS = {1024: 192, 96: 128, 0: 64}
"""The height of a tile on Hopper, by the least mean size of a group. Measured on an H100."""


@dataclass(frozen=True)
class RaggedDot:
    device: Device
    implementation: str = "mosaic"
    name = "tokamax"

    def __call__(self, rows: Tensor, matrices: Tensor, sizes: Tensor, share: float) -> Tensor:
        inner, outer = (rounded_up(size, _WIDTH_UNIT) for size in matrices.shape[1:])
        tall = padded(rows, {0: rounded_up(len(rows), ROWS_AT_ONCE), 1: inner})
        given = tall, padded(matrices, {1: inner, 2: outer})
        flops = 2.0 * len(rows) * matrices[0].size
        return _multiply(self, flops, share, *given, sizes[:-1])[: len(rows), : matrices.shape[2]]

    def by_rows(self, rows: Tensor, matrices: Tensor, sizes: Tensor, flops: float) -> Tensor:
        label = "by_" + "x".join(map(str, matrices.shape))
        with counted(0), priced(flops, label):
            result = self._product(rows, matrices, sizes)
        # The kernel does not write the rows that belong to no group.
        return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), result, 0)

    def over_rows(self, rows: Tensor, upstream: Tensor, sizes: Tensor, flops: float) -> Tensor:
        """Returns each group's `rows.T @ upstream`, the gradient of its matrix."""
        with counted(0):
            if not self._is_on_hopper:
                return in_tiles(rows, upstream, sizes, flops)
            with priced(flops, f"over_{rows.shape[1]}"):
                return grouped_gradient(rows, upstream, sizes)

    @property
    def _is_on_hopper(self) -> bool:
        return self.implementation == "mosaic" and gpus.capability_of(self.device)[0] == 9

    @functools.partial(jax.jit, static_argnums=0, inline=True)  # Like layers lower it once.
    def _product(self, rows: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
        library = tokamax_library.internal("ops.ragged_dot.api")
        chosen: Any = self.implementation
        if self._is_on_hopper:  # tokamax's own tiles of 64 by 64 reach half the speed.
            height = next(x for least, x in _TILE_ROWS.items() if len(rows) >= least * len(sizes))
            op = library.IMPLEMENTATIONS["mosaic_gpu"]
            tiles = {"block_m": height, "block_n": 128, "block_k": 64, "num_stages": 4}
            config = op.config_cls(**tiles, split_k=1, persistent=False, grid_minor_dim=0)
            chosen = [op.replace(config=config)]
        with tokamax_library.tracing_for(self.device):
            return library.ragged_dot(rows, matrices, sizes, implementation=chosen)


def in_tiles(rows: Tensor, upstream: Tensor, sizes: Tensor, flops: float) -> Tensor:
    """Computes each group's `rows.T @ upstream` by ordinary matmuls over tiles of rows.

    Each tile stays within one group.
    """
    height = min(rounded_up(len(rows) // (_TILES_PER_GROUP * len(sizes)) or 1, 16), len(rows))
    counts, ends = -(-sizes // height), jnp.cumsum(sizes)

    def one_tile(index: Tensor, sums: Tensor) -> Tensor:
        group = jnp.sum(index >= jnp.cumsum(counts))
        first = (ends - sizes)[group] + (index - (jnp.cumsum(counts) - counts)[group]) * height
        start = jnp.minimum(first, len(rows) - height)
        places = start + jnp.arange(height)[:, None]
        left, right = (jax.lax.dynamic_slice_in_dim(x, start, height) for x in (rows, upstream))
        left = jnp.where((places >= first) & (places < ends[group]), left, 0)
        return add_at(sums, [group], jnp.matmul(left.T, right, preferred_element_type="float32"))

    sums = jnp.zeros((len(sizes), rows.shape[1], upstream.shape[1]), "float32")
    with expecting(round(flops / (2 * height * sums[0].size) + len(sizes) / 2)):
        return jax.lax.fori_loop(0, counts.sum(), one_tile, sums).astype(rows.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _multiply(
    kernel: RaggedDot, flops: float, share: float, rows: Tensor, matrices: Tensor, sizes: Tensor
) -> Tensor:
    return noting_flops(kernel.by_rows(rows, matrices, sizes, flops * share), flops)


def _forward(kernel: RaggedDot, flops: float, share: float, *operands: Tensor) -> Nested:
    return _multiply(kernel, flops, share, *operands), operands


def _backward(
    kernel: RaggedDot, flops: float, share: float, saved: Nested, upstream: Tensor
) -> Nested:
    """Replaces tokamax's gradient rule, which is traced too late to be told the device."""
    rows, matrices, sizes = saved
    return (
        noting_flops(kernel.by_rows(upstream, matrices.mT, sizes, flops * share), flops),
        noting_flops(kernel.over_rows(rows, upstream, sizes, flops * share), flops),
        None,
    )


_multiply.defvjp(_forward, _backward)
