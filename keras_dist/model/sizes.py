"""How much memory a variable takes."""

import math
from typing import Any

import ml_dtypes
import numpy as np


def item_bytes(variable: Any) -> int:
    name = variable.dtype
    return 0 if name == "string" else np.dtype(getattr(ml_dtypes, name, name)).itemsize


def variable_bytes(variable: Any) -> int:
    return math.prod(variable.shape) * item_bytes(variable)
