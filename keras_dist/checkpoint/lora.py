"""Keeps LoRA trainable across a save, where Keras merges the adapters and zeroes them on load."""

import re
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.scopes import is_stand_in
from keras_dist.checkpoint.state import file_state, handling_file
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import policy_of
from keras_dist.model.records import variable_record
from keras_dist.runtime.reporting import users_stacklevel
from keras_dist.sharding.tensor_layout import placement_of

_GROUP = "keras_dist_unmerged"
"""The HDF5 group in a backup that holds the unmerged weights. Keras ignores it."""


def unmerged() -> AbstractContextManager[None]:
    """Returns a scope in which weights files also hold the weights that Keras merges or omits."""
    return handling_file(stored=set())


def note_stored(original: Function, store: compat.H5Store, key: str, value: Tensor) -> None:
    if (stored := file_state().stored) is not None and isinstance(value, keras.Variable):
        stored.add(id(value))
    original(store, key, value)


def _by_key(model: keras.Model) -> dict[str, Any]:
    return {f"{index} {weight.name}": weight for index, weight in enumerate(model.weights)}


def save_state(original: Function, /, saveable: Any, *args: object, **kwargs: Any) -> None:
    original(saveable, *args, **kwargs)
    stored = file_state().stored
    if stored is not None and kwargs.get("inner_path") == "":
        group = kwargs["weights_store"].make(_GROUP)
        for key, weight in _by_key(saveable).items():
            if id(weight) not in stored:
                group[key] = weight


def load_state(original: Function, /, saveable: Any, *args: object, **kwargs: Any) -> None:
    """Loads weights, but keeps each LoRA `A` factor if Keras zeroes both, which stops learning."""
    is_root = kwargs.get("inner_path") == ""
    weights = getattr(saveable, "weights", ()) if is_root else ()
    firsts = [(w, w.numpy()) for w in weights if _is_first_factor(w) and policy_of(w)]
    original(saveable, *args, **kwargs)
    if not is_root:
        return
    for record in filter(None, map(variable_record, weights)):
        record.is_checked_adapter = False
    for weight, value in firsts:
        if _is_dead(weight):
            weight.assign(value)
    if file_state().stored is None:
        return
    group, by_key = kwargs["weights_store"].get(_GROUP), _by_key(saveable)
    for key in list(group.keys()):
        if key not in by_key:
            raise ValueError(
                f"The backup has the weight {key.partition(' ')[2]!r}, which the model lacks. "
                "Enable LoRA as in the run that saved it, or use another backup_dir."
            )
        by_key[key].assign(group[key])


def warn_of_dead_adapters(weights: Iterable[keras.Variable]) -> None:
    """Warns of LoRA adapters whose factors are both zero, since their gradients stay zero."""
    dead = [weight.path for weight in weights if _is_newly_found_dead(weight)]
    if dead:
        warnings.warn(
            f"Both LoRA factors are zero in {len(dead)} layer(s), the first at {dead[0]!r}, so "
            "they cannot learn. Keras zeroes them when it loads a file with no distribution. Set "
            "the distribution before loading, or load the weights before enable_lora().",
            stacklevel=users_stacklevel(),
        )


def _is_first_factor(weight: keras.Variable) -> bool:
    return bool(re.fullmatch(r"lora_\w+_a", weight.name))


def _is_newly_found_dead(weight: keras.Variable) -> bool:
    record = variable_record(weight)
    if not _is_first_factor(weight) or not record or record.is_checked_adapter:
        return False
    record.is_checked_adapter = True
    return _is_dead(weight)


def _is_dead(first: keras.Variable) -> bool:
    record = variable_record(first)
    second = getattr(record and record.layer and record.layer(), f"{first.name[:-1]}b", None)
    return second is not None and _starts_with_zeros(first) and _starts_with_zeros(second)


def _starts_with_zeros(variable: keras.Variable) -> bool:
    """Whether each local shard starts with zeros. Reading all values would need an all-gather."""
    placement = placement_of(variable)
    if placement is None or is_stand_in(variable):
        return False
    samples = backend().arrays.samples(variable, placement.mesh).values()
    return bool(samples) and not any(sample.any() for sample in samples)
