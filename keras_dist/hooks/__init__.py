"""Where Keras is wrapped. The wrappers act only on models under one of our distributions."""

import functools
import importlib

import keras

from keras_dist.backends import backend_name
from keras_dist.compat.patching import Hooks
from keras_dist.hooks import (
    adapters,
    argmax,
    backups,
    calls,
    entry_points,
    feeds,
    layers,
    optimizers,
    orbax,
    remat,
    saving,
    stopping,
    variables,
)
from keras_dist.manual import collectives, interception  # noqa: F401  Saved models name its ops.


@functools.cache
def install() -> None:
    """Wraps everything or, if this Keras lacks one of the internals, nothing."""
    trainer = importlib.import_module(f"{__name__}.{backend_name()}_trainer")
    if keras.config.is_nnx_enabled():
        raise ValueError("keras-dist does not support Keras's NNX mode. Unset KERAS_NNX_ENABLED.")
    hooks = Hooks()
    for module in (
        variables,
        optimizers,
        layers,
        remat,
        trainer,
        entry_points,
        calls,
        feeds,
        stopping,
        saving,
        adapters,
        argmax,
        orbax,
        backups,
    ):
        module.register(hooks)
    hooks.apply()
    interception.install()
    entry_points.wrap_known_generators()
