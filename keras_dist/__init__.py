"""Sharded training for Keras 3, on JAX and TensorFlow.

The public names are listed in `__init__.pyi`. Each is imported when first used, so importing
this package imports neither Keras nor a backend.
"""

import sys

import lazy_loader

from keras_dist.core.moved_modules import MovedModules

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
sys.meta_path.insert(0, MovedModules())

if "keras" in sys.modules:  # Keras loads a saved model only if its classes are registered.
    import keras_dist.parallel.experts.layer  # noqa: F401
