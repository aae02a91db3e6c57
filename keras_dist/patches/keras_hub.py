"""Finding KerasHub's targets among what has been imported, so that it need not be installed."""

import sys
import weakref
from collections.abc import Iterator

import keras

from keras_dist.compat import patching
from keras_dist.core.types import Function
from keras_dist.parallel.attention.layers import PROBES

_seen: weakref.WeakSet[type] = weakref.WeakSet()


def generating_classes(
    method: str, base: type[keras.Model] = keras.Model
) -> Iterator[tuple[type, str]]:
    for subclass in base.__subclasses__():
        for owner in subclass.__mro__:
            if {"generate", "make_generate_function"} <= vars(owner).keys():
                yield owner, method
        yield from generating_classes(method, subclass)


def model_methods(*names: str) -> Iterator[tuple[type, str]]:
    """Wherever one of KerasHub's classes of models defines one."""
    pending = [keras.Model]
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        if kind.__module__.startswith("keras_hub."):
            yield from ((kind, name) for name in names if name in vars(kind))


def device_probes() -> Iterator[tuple[object, str]]:
    for name, module in list(sys.modules.items()):
        if name.startswith("keras_hub.src.models."):
            yield from ((module, probe) for probe in PROBES.keys() & vars(module).keys())


def patch_new_classes(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> None:
    if type(layer) not in _seen:
        _seen.add(type(layer))
        patching.install()
    original(layer, *args, **kwargs)
