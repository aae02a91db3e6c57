"""Finds the KerasHub functions that the patch table wraps, in the modules imported so far."""

import sys
from collections.abc import Iterator

import keras

from keras_dist.adapters import registry
from keras_dist.adapters.overrides import is_from_keras

PROBES = {"running_on_tpu": "tpu", "running_on_gpu": "gpu"}
"""The functions by which KerasHub's attention layers ask for a platform."""


def _model_classes(base: type = keras.Model) -> Iterator[type]:
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _model_classes(subclass)


def generating_classes(method: str) -> Iterator[tuple[type, str]]:
    for owner in {owner for kind in _model_classes() for owner in kind.__mro__}:
        if {"generate", "make_generate_function"} <= vars(owner).keys():
            yield owner, method


def model_methods(*names: str) -> Iterator[tuple[type, str]]:
    """Yields (model class, name) for each of these methods that Keras or KerasHub defines."""
    for kind in _model_classes():
        yield from ((kind, name) for name in names if is_from_keras(vars(kind).get(name)))


def device_probes() -> Iterator[tuple[object, str]]:
    for module in filter(None, map(sys.modules.get, registry.hub_modules())):
        yield from ((module, probe) for probe in PROBES.keys() & vars(module).keys())
