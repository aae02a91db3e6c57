"""Attention for one new token, which reads the cache in whatever layout that has."""

import math

import keras
from keras import ops

from keras_dist.core.types import Tensor

_MASKED = -0.7 * 3.4028235e38
"""Keras's score for a masked key."""


def attend_to_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    scale: float | None,
    soft_cap: float | None,
) -> Tensor:
    """As `keras.ops.dot_product_attention`, but grouped heads share their keys without a copy."""
    (rows, tokens, heads, width), groups = ops.shape(query), key.shape[2]
    wide = keras.backend.result_type(ops.dtype(query), "float32")
    grouped = ops.reshape(query, (rows, tokens, groups, heads // groups, width))
    scores = ops.einsum("btkgh,bskh->bkgts", ops.cast(grouped, wide), ops.cast(key, wide))
    scores = ops.reshape(scores, (rows, heads, tokens, -1))
    scores *= ops.cast(1 / math.sqrt(width) if scale is None else scale, wide)
    scores = scores if bias is None else scores + ops.cast(bias, wide)
    scores = scores if soft_cap is None else ops.tanh(scores / soft_cap) * soft_cap
    scores = scores if mask is None else ops.where(ops.cast(mask, "bool"), scores, _MASKED)
    weights = ops.exp(scores - ops.max(scores, -1, keepdims=True))
    weights = ops.cast(weights / ops.sum(weights, -1, keepdims=True), value.dtype)
    weights = ops.reshape(weights, (rows, groups, heads // groups, tokens, -1))
    return ops.reshape(ops.einsum("bkgts,bskh->btkgh", weights, value), (rows, tokens, heads, -1))
