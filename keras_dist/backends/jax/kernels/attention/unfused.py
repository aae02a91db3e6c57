"""Attention by ordinary ops, for short sequences that no kernel takes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from keras_dist.backends.kernels import AttentionOptions
from keras_dist.core.types import Tensor


def plain(
    operands: Sequence[Tensor], bias: Tensor, mask: Tensor, scale: float, options: AttentionOptions
) -> Tensor:
    """Computes attention on a query, key and value of shape (batch, tokens, heads, width)."""
    query, key, value = operands
    (batch, rows, heads, width), (columns, groups) = query.shape, key.shape[1:3]
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    grouped = query.reshape(batch, rows, groups, heads // groups, width)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=dtype)
    scores = scores.reshape(batch, heads, rows, columns) * jnp.asarray(scale, dtype)
    if bias is not None:
        scores += bias.astype(query.dtype)
    if options.soft_cap is not None:
        scores = jnp.tanh(scores / options.soft_cap) * options.soft_cap
    if options.is_causal:
        earlier = jnp.arange(rows)[:, None] >= jnp.arange(columns)
        mask = earlier if mask is None else jnp.logical_and(mask, earlier)
    if mask is not None:
        # Finite, so that a fully masked row averages all values.
        scores = jnp.where(mask, scores, -0.7 * float(jnp.finfo(dtype).max))
    weights = jax.nn.softmax(scores).astype(value.dtype)
    weights = weights.reshape(batch, groups, heads // groups, rows, columns)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(batch, rows, heads, -1)
