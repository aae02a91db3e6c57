"""How much memory a variable takes."""

import math

import keras
import ml_dtypes
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import Axes
from keras_dist.sharding.tensor_layout import placement_of


def item_bytes(variable: keras.Variable) -> int:
    name = variable.dtype
    return 0 if name == "string" else np.dtype(getattr(ml_dtypes, name, name)).itemsize


def variable_bytes(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * item_bytes(variable)


def is_offloaded(variable: keras.Variable) -> bool:
    return backend().arrays.is_on_host(compat.stored_value(variable))


def bytes_per_device(variable: keras.Variable) -> int:
    """Whether in the device's own memory, or offloaded."""
    placement = placement_of(variable)
    return shard_bytes(variable, placement) if placement else variable_bytes(variable)


def shard_bytes(variable: keras.Variable, placement: Placement) -> int:
    shape = placement.mesh.shard_shape(variable.shape, placement.spec)
    return math.prod(shape) * item_bytes(variable)


def padded_axes(layer: keras.Layer, size: int) -> Axes:
    """Returns the axes that shard a weight's dimension of this size with padding, if any do."""
    for variable in reversed(compat.own_variables(layer)):
        if placement := placement_of(variable):
            for own, axes in zip(variable.shape, placement.spec, strict=True):
                if own == size and size % placement.mesh.count(axes):
                    return axes
    return ()
