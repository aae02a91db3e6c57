"""How much memory a variable takes."""

import math

import keras
import ml_dtypes
import numpy as np

from keras_dist import compat
from keras_dist.core.mesh import Placement
from keras_dist.sharding.tensor_layout import placement_of


def item_bytes(variable: keras.Variable) -> int:
    name = variable.dtype
    return 0 if name == "string" else np.dtype(getattr(ml_dtypes, name, name)).itemsize


def variable_bytes(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * item_bytes(variable)


def bytes_per_device(variable: keras.Variable) -> int:
    placement = placement_of(variable)
    return shard_bytes(variable, placement) if placement else variable_bytes(variable)


def shard_bytes(variable: keras.Variable, placement: Placement) -> int:
    shape = placement.mesh.shard_shape(variable.shape, placement.spec)
    return math.prod(shape) * item_bytes(variable)


def is_padded(layer: keras.Layer, size: int) -> bool:
    """Whether the layer stores a dimension of that size padded."""
    return any(
        own == size and size % placement.mesh.count(axes)
        for variable in compat.own_variables(layer)
        if (placement := placement_of(variable))
        for own, axes in zip(variable.shape, placement.spec, strict=True)
    )
