"""Framework-specific code, behind one protocol. Only the backend in use is imported."""

import functools
import importlib
import pkgutil

from keras_dist.backends.protocol import Backend


@functools.cache
def backend() -> Backend:
    """Returns our implementation for Keras's current backend."""
    import keras  # noqa: PLC0415  The launcher uses this package without Keras.

    name = keras.backend.backend()
    known = [found.name for found in pkgutil.iter_modules(__path__) if found.ispkg]
    if name not in known:
        settings = " or ".join(f"KERAS_BACKEND={each}" for each in known)
        raise ValueError(
            f"keras-dist shards on {' and '.join(known)}, but Keras's backend is {name!r}. "
            f"Set {settings} before importing Keras."
        )
    return importlib.import_module(f"{__name__}.{name}").BACKEND
