"""`dot_product_attention` on a mesh, on JAX: each device attends for its own rows and heads."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.kernels.local_attention import (
    Options,
    blockwise,
    long_attention,
    plain,
    suits_cudnn,
)
from keras_dist.backends.jax.shardings import jax_mesh
from keras_dist.backends.protocol import AttentionOptions
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Device, Tensor

ATTENTION_OUTPUT = "attention output"
LONG_SCORES = 1024 * 1024
"""From this many scores for each head, attention is computed without keeping them."""


def is_long(rows: Any, columns: Any) -> bool:
    return isinstance(rows, int) and isinstance(columns, int) and rows * columns >= LONG_SCORES


def dot_product_attention(
    operands: Sequence[Tensor], options: AttentionOptions, mesh: Mesh, axes: tuple[Axes, Axes]
) -> Tensor:
    query, key, value, bias, mask, scale = operands
    device: Device = mesh.devices[0]
    options = Options(**vars(options), platform=device.platform, gpu=gpus.with_cudnn(device))
    _check(query, key, value)
    dtype = jnp.result_type(query, key, value)
    query, key, value = (x.astype(dtype) for x in (query, key, value))
    batch, rows, heads, width = query.shape
    full = (batch, heads, rows, key.shape[1])
    bias, mask = _for_scores(bias, "bias", dtype, full), _for_scores(mask, "mask", bool, full)
    scale = 1 / math.sqrt(width) if scale is None else scale
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    by_cudnn = suits_cudnn(query, key, value, bias, options, is_manual)
    if not is_long(rows, key.shape[1]) and not by_cudnn:
        return plain(query, key, value, bias, mask, scale, options)
    if is_manual:
        # A kernel cannot say along which axes its results differ, as a manual region requires.
        return blockwise(query, key, value, bias, mask, scale, options)
    if isinstance(scale, jax.Array):
        query, scale = (query * scale).astype(dtype), 1.0
    return _per_shard(query, key, value, bias, mask, float(scale), options, mesh, axes)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _per_shard(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    scale: float,
    options: Options,
    mesh: Mesh,
    axes: tuple[Axes, Axes],
) -> Tensor:
    (batch, _, heads, _), (batch_axes, head_axes) = query.shape, axes
    # Where key-value heads are fewer than shards, each shard gets a copy of the one it needs.
    copies = math.lcm(key.shape[2], mesh.count(head_axes)) // key.shape[2]
    key, value = (jnp.repeat(x, copies, 2) if copies > 1 else x for x in (key, value))

    def padded(x: Tensor) -> Tensor:
        """Examples do not see each other, so extra ones change nothing."""
        extra = -batch % mesh.count(batch_axes)
        is_shared = x is None or len(x) != batch
        return x if is_shared or not extra else jnp.pad(x, [(0, extra), *[(0, 0)] * 3])

    def like_scores(x: Tensor) -> Tensor:
        by_example = x is not None and len(x) == batch
        by_head = x is not None and x.shape[1] == heads
        return PartitionSpec(batch_axes if by_example else None, head_axes if by_head else None)

    spec = PartitionSpec(batch_axes, None, head_axes)
    sharded = jax.shard_map(
        functools.partial(long_attention, scale=scale, options=options),
        mesh=jax_mesh(mesh),
        in_specs=(spec, spec, spec, like_scores(bias), like_scores(mask)),
        out_specs=spec,
        check_vma=False,
    )
    result = sharded(*map(padded, (query, key, value, bias, mask)))[:batch]
    return checkpoint_name(result, ATTENTION_OUTPUT)


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    if (
        not query.ndim == key.ndim == value.ndim == 4
        or key.shape[:3] != value.shape[:3]
        or (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3])
        or query.shape[2] % key.shape[2]
    ):
        raise ValueError(
            "dot_product_attention needs a query of shape (batch, rows, heads, width), and a key "
            "and a value of shape (batch, columns, a divisor of heads, width), but got "
            f"{query.shape}, {key.shape} and {value.shape}."
        )


def _for_scores(x: Tensor, name: str, dtype: Any, full: tuple[int, ...]) -> Tensor:
    if x is None:
        return None
    x = jnp.asarray(x).astype(dtype)
    shape = (1,) * (4 - x.ndim) + x.shape
    if len(shape) > 4 or any(own not in (1, size) for own, size in zip(shape, full, strict=True)):
        raise ValueError(f"The {name} of shape {x.shape} does not broadcast to the scores' {full}.")
    return x.reshape(shape)
