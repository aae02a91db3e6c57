"""An argmax over many classes that moves a few bytes for each row, however they are split."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend, backend_name
from keras_dist.compat.patching import Hooks
from keras_dist.cluster.topology import platform_of
from keras_dist.model.policy import active_policy

_MANY_CLASSES = 64


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.backend_numpy_module(), "argmax", _argmax)


def _argmax(original: Callable[..., Any], x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Partitioners gather an argmax's dimension, and reduce a maximum or minimum in place."""
    is_last = backend().is_traced(x) and axis is not None and axis in (-1, len(x.shape) - 1)
    classes = x.shape[-1] if is_last and len(x.shape) > 1 else None
    policy = active_policy()
    if policy is None or not isinstance(classes, int) or classes < _MANY_CLASSES:
        return original(x, axis, keepdims)
    if "float" not in ops.dtype(x):
        return original(x, axis, keepdims)
    x = ops.stop_gradient(x)
    if backend_name() != "jax" or platform_of(policy.grid) == "cpu":  # As Keras, rank -0 below 0.
        is_negative_zero = ops.logical_and(ops.equal(x, 0), ops.signbit(x))
        x = ops.cast(x, keras.backend.result_type(ops.dtype(x), "float32"))
        x = ops.where(is_negative_zero, -np.finfo("float32").tiny, x)
    # JAX takes the first NaN, and TensorFlow passes over it.
    x = x if backend_name() == "jax" else ops.where(ops.isnan(x), float("-inf"), x)
    is_largest = ops.logical_or(ops.equal(x, ops.max(x, -1, keepdims=True)), ops.isnan(x))
    indices = ops.where(is_largest, ops.arange(classes, dtype="int32"), classes)
    return ops.min(indices, -1, keepdims=keepdims)
