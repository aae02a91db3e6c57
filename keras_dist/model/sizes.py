"""How much memory a variable takes."""

import math

import keras
import ml_dtypes
import numpy as np

from keras_dist.core.spec import used_axes
from keras_dist.sharding.tensor_layout import placement_of


def item_bytes(variable: keras.Variable) -> int:
    name = variable.dtype
    return 0 if name == "string" else np.dtype(getattr(ml_dtypes, name, name)).itemsize


def variable_bytes(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * item_bytes(variable)


def bytes_per_device(variable: keras.Variable) -> int:
    placement = placement_of(variable)
    shards = placement.mesh.count(used_axes(placement.spec)) if placement else 1
    return variable_bytes(variable) // shards
