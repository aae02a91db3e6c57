"""Attention by ordinary ops: for short sequences with no kernel, and inside manual regions.

Queries have the shape (batch, rows, heads, width), and keys and values (batch, columns, their own
heads, width). A bias or mask has four dimensions that broadcast to (batch, heads, rows, columns).
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from keras_dist.backends.attention import AttentionOptions
from keras_dist.core.types import Tensor

BLOCK_ROWS = 128


def without_mesh(
    operands: Sequence[Tensor],
    changes: tuple[Tensor, Tensor, float],
    options: AttentionOptions,
    is_long: bool,
) -> Tensor:
    def for_scores(x: Tensor, dtype: object) -> Tensor:
        return x if x is None else x.astype(dtype).reshape((1,) * (4 - x.ndim) + x.shape)

    (query, key, value), (bias, mask, scale) = operands, changes
    bias, mask = for_scores(bias, query.dtype), for_scores(mask, bool)
    return (blockwise if is_long else plain)(query, key, value, bias, mask, scale, options)


def plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    scale: Tensor,
    options: AttentionOptions,
    start: Tensor = 0,
) -> Tensor:
    """`start` is the position of the first query."""
    batch, rows, heads, width = query.shape
    columns, groups = key.shape[1:3]
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    grouped = query.reshape(batch, rows, groups, heads // groups, width)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=dtype)
    scores = scores.reshape(batch, heads, rows, columns) * jnp.asarray(scale, dtype)
    if bias is not None:
        scores += bias
    if options.soft_cap is not None:
        scores = jnp.tanh(scores / options.soft_cap) * options.soft_cap
    mask = _with_causality(mask, rows, columns, start) if options.is_causal else mask
    if mask is not None:
        # A finite number, so that a row with no key to see averages them all.
        scores = jnp.where(mask, scores, -0.7 * float(jnp.finfo(dtype).max))
    weights = jax.nn.softmax(scores).astype(value.dtype)
    weights = weights.reshape(batch, groups, heads // groups, rows, columns)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(batch, rows, heads, -1)


def _with_causality(mask: Tensor, rows: int, columns: int, start: Tensor = 0) -> Tensor:
    earlier = (start + jnp.arange(rows)[:, None] >= jnp.arange(columns))[None, None]
    return earlier if mask is None else mask & earlier


def blockwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    scale: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """A few rows of scores at a time, which the backward pass computes again."""
    rows = query.shape[1]
    size = min(BLOCK_ROWS, rows)
    # The gradients of keys and values are summed over the blocks, which half precision would ruin.
    wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (key, value)]

    @functools.partial(jax.checkpoint, static_argnums=1)
    def block(start: Tensor, count: int) -> Tensor:
        def cut(x: Tensor, dim: int) -> Tensor:
            is_shared = x is None or x.shape[dim] != rows
            return x if is_shared else jax.lax.dynamic_slice_in_dim(x, start, count, dim)

        keys, values = (x.astype(key.dtype) for x in wide)
        return plain(cut(query, 1), keys, values, cut(bias, 2), cut(mask, 2), scale, options, start)

    full, rest = divmod(rows, size)
    blocks = jax.lax.map(lambda start: block(start, size), jnp.arange(full) * size)
    result = jnp.moveaxis(blocks, 0, 1).reshape(len(query), full * size, *blocks.shape[3:])
    return jnp.concatenate([result, block(full * size, rest)], 1) if rest else result
