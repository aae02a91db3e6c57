"""How much memory a variable takes."""

import math
from typing import Any

import ml_dtypes
import numpy as np


def variable_bytes(variable: Any) -> int:
    name = variable.dtype
    itemsize = 0 if name == "string" else np.dtype(getattr(ml_dtypes, name, name)).itemsize
    return math.prod(variable.shape) * itemsize
