"""Sharded training for Keras 3, on JAX and TensorFlow.

The public names are listed in `__init__.pyi`. Each is imported when first used, so importing
this package imports neither Keras nor a backend.
"""

import sys

import lazy_loader

from keras_dist.runtime.activation import patches as _patches
from keras_dist.runtime.moved_modules import MovedModules as _MovedModules

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _install_patches() -> None:
    from keras_dist.patches import table  # noqa: PLC0415  It imports Keras.

    table.install()


_patches.install = _install_patches
sys.meta_path.insert(0, _MovedModules())
if "keras" in sys.modules:  # Keras loads a saved model only if its classes are registered.
    import keras_dist.adapters.experts.layer
    import keras_dist.adapters.packed
    import keras_dist.training.adamw8bit  # noqa: F401
