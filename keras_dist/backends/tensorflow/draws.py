"""Draws that are the later rows of larger ones, for a microbatch."""

import math
from typing import Any

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.rules.random import COUNTER_STEP, GROUP
from keras_dist.core.types import Function, Tensor
from keras_dist.runtime.trace import current_trace, tracing

OPS = {
    "stateless_random_uniform_v2": "StatelessRandomUniformV2",
    "stateless_random_normal_v2": "StatelessRandomNormalV2",
    "stateless_truncated_normal_v2": "StatelessTruncatedNormalV2",
}


def from_row(first: Tensor, draw: Function, seed: Tensor) -> Tensor:
    with tracing(first_row=first):
        return draw(seed)


def skip_rows(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Advances Philox's counter, of which each count gives a group of numbers."""
    if (first := current_trace().first_row) is None:
        return original(*args, **kwargs)
    given = dict(zip(("shape", "key", "counter"), args, strict=False)) | kwargs
    sizes = tf.get_static_value(given["shape"])
    shape = tf.unstack(tf.cast(given["shape"], tf.int64)) if sizes is None else sizes.tolist()
    group, row = GROUP * 4 // max(tf.as_dtype(given["dtype"]).size, 4), math.prod(shape[1:])
    skipped = tf.cast(first, tf.int64) * row
    counts = skipped // group * COUNTER_STEP[OPS[original.__name__]]
    words = tf.bitcast(given["counter"], tf.int64)
    given["counter"] = tf.bitcast(
        words + counts * tf.one_hot(0, words.shape[0], dtype=tf.int64), tf.uint64
    )
    if sizes is not None and row % group == 0:
        return original(**given)
    count = math.prod(shape)
    longer = original(**given | {"shape": tf.stack([count + group])})
    return tf.reshape(tf.gather(longer, skipped % group + tf.range(count, dtype=tf.int64)), shape)
