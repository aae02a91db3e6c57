"""One small protocol, implemented for JAX and TensorFlow. Only the one in use is imported."""

import functools
import importlib
from typing import cast

import keras

from keras_dist.backends.protocol import Backend


def backend_name() -> str:
    name = keras.backend.backend()
    if name not in ("jax", "tensorflow"):
        raise ValueError(
            f"keras-dist shards on JAX and TensorFlow, but Keras's backend is {name!r}. "
            "Set KERAS_BACKEND=jax or KERAS_BACKEND=tensorflow before importing Keras."
        )
    return name


@functools.cache
def backend() -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{backend_name()}").BACKEND)
