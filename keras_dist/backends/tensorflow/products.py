"""A matmul that keeps a sharded sequence dimension sharded, by not merging it with the batch."""

import string

import tensorflow as tf

from keras_dist.backends.scopes import active_roles
from keras_dist.core.types import Function, Tensor


def matmul(original: Function, x1: Tensor, x2: Tensor) -> Tensor:
    roles = active_roles()
    if not roles or not roles.sequence or not isinstance(x1, tf.Tensor) or not x1.dtype.is_floating:
        return original(x1, x2)
    if (x1.shape.rank or 0) < 3 or not tf.is_tensor(x2) or isinstance(x2, tf.SparseTensor):
        return original(x1, x2)
    kernel = tf.convert_to_tensor(x2)
    if kernel.shape.rank != 2 or kernel.dtype != x1.dtype:
        return original(x1, kernel)
    tokens = string.ascii_uppercase[: x1.shape.rank - 1]
    return tf.einsum(f"{tokens}i,ij->{tokens}j", x1, kernel)
