"""An argmax over sharded classes that communicates only a few bytes for each row."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_dist.backends import backend
from keras_dist.cluster.topology import platform_of
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import active_policy

_MANY_CLASSES = 64


def argmax(original: Function, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Computes argmax from a max and a min, which partitioners reduce without an all-gather."""
    is_last = backend().arrays.is_traced(x) and axis is not None and axis in (-1, len(x.shape) - 1)
    classes = x.shape[-1] if is_last and len(x.shape) > 1 else None
    policy, has_many = active_policy(), isinstance(classes, int) and classes >= _MANY_CLASSES
    if policy is None or not has_many or "float" not in ops.dtype(x):
        return original(x, axis, keepdims)
    x = ops.stop_gradient(x)
    traits = backend().traits
    if platform_of(policy.abstract_mesh) in traits.argmax_signs_zero_on:
        is_negative_zero = ops.logical_and(ops.equal(x, 0), ops.signbit(x))
        x = ops.cast(x, keras.backend.result_type(ops.dtype(x), "float32"))
        x = ops.where(is_negative_zero, -np.finfo("float32").tiny, x)
    x = x if traits.argmax_takes_nan else ops.where(ops.isnan(x), float("-inf"), x)
    is_largest = ops.logical_or(ops.equal(x, ops.max(x, -1, keepdims=True)), ops.isnan(x))
    indices = ops.where(is_largest, ops.arange(classes, dtype="int32"), classes)
    return ops.min(indices, -1, keepdims=keepdims)
