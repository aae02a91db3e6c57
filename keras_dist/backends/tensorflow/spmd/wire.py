"""Sending a tensor to a device of another process, as a broadcast in a group of two.

Every process writes the program of all devices, and keeps the nodes of its own. So all meet the
same transfers in the same order, and number them alike.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Builder, Ref, Writer
from keras_dist.core.types import Size

# Far from the keys that DTensor and tf.distribute count up from zero.
_instances = itertools.count(2**28)
_groups: dict[tuple[str, str], int] = {}

_SENDABLE = (tf.float32, tf.float64, tf.float16, tf.int64)
_SAME_BITS = {tf.bfloat16: tf.float16, tf.uint64: tf.int64, tf.complex64: tf.int64}


def send(builder: Builder, ref: Ref, device: str, shape: Sequence[Size]) -> Ref:
    if None in shape or builder.is_in_nested_loop:
        what = (
            "of unknown size"
            if None in shape
            else "inside a loop that another loop or a branch holds"
        )
        raise ValueError(
            f"At {builder.label!r}, a tensor {what} would have to go to another process, which "
            "the TensorFlow backend cannot do. Split only its batch across processes, or use JAX."
        )
    pair = (min(ref.device, device), max(ref.device, device))
    keys = 2, _groups.setdefault(pair, 2**28 + len(_groups)), next(_instances)
    source, target, dtype = builder.on(ref.device), builder.on(device), tf.as_dtype(ref.dtype)
    packed = _packed(source, ref, dtype)
    sent = source.op("CollectiveBcastSendV2", packed, *map(source.ints, keys))
    builder.must_run(sent.node)
    sizes = target.const(np.array([*shape, *[2] * (dtype == tf.complex128)], np.int64))
    received = target.op("CollectiveBcastRecvV2", *map(target.ints, keys), sizes, T=packed.dtype)
    # The sender waits until it is received, whether or not anything here needs it.
    builder.must_run(received.node)
    if dtype in _SENDABLE:
        return received
    if dtype in _SAME_BITS or dtype == tf.complex128:
        return target.op("Bitcast", received, type=dtype)
    return target.op("Cast", received, DstT=dtype)


def _packed(on: Writer, ref: Ref, dtype: Any) -> Ref:
    if dtype in _SENDABLE:
        return ref
    if dtype in _SAME_BITS or dtype == tf.complex128:
        return on.op("Bitcast", ref, type=_SAME_BITS.get(dtype, tf.float64))
    return on.op("Cast", ref, DstT=tf.float32 if dtype.is_floating else tf.int64)
