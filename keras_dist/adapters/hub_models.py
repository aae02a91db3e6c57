"""Finds the KerasHub functions that the patch table wraps, in the modules imported so far."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import keras

from keras_dist.adapters import registry
from keras_dist.adapters.overrides import is_from_keras
from keras_dist.core.types import Function, Json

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


def preset_loaders() -> Iterator[tuple[type, str]]:
    if module := sys.modules.get("keras_hub.src.utils.preset_utils"):
        yield module.PresetLoader, "get_backbone_kwargs"


def keep_quantization(original: Function, loader: Any, /, **kwargs: Any) -> tuple[Json, Json]:
    """KerasHub replaces a preset's map of dtype policies by the `dtype` argument, even by None."""
    own, rest = original(loader, **kwargs)
    saved = copy.deepcopy(loader.config.get("config", {}).get("dtype"))
    if isinstance(saved, dict) and saved.get("class_name") == "DTypePolicyMap":
        if (asked := own.get("dtype")) is not None and not isinstance(asked, dict):
            saved["config"]["default_policy"] = name = keras.dtype_policies.get(asked).name
            for policy in saved["config"]["policy_map"].values():
                policy["config"]["source_name"] = name
        own["dtype"] = saved
    return own, rest
