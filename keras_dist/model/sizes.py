"""How much memory a variable takes."""

import math

import keras
import ml_dtypes
import numpy as np


def item_bytes(variable: keras.Variable) -> int:
    name = variable.dtype
    return 0 if name == "string" else np.dtype(getattr(ml_dtypes, name, name)).itemsize


def variable_bytes(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * item_bytes(variable)
