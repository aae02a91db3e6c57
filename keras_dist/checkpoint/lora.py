"""LoRA across a save. Keras's files merge an adapter into its kernel, and loading zeroes it."""

import re
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.scopes import is_stand_in
from keras_dist.core.errors import users_stacklevel
from keras_dist.core.scoped import Scoped
from keras_dist.core.types import Function, Tensor
from keras_dist.model.records import variable_record
from keras_dist.sharding.tensor_layout import placement_of

_GROUP = "keras_dist_unmerged"
"""In a backup's weights file, beside Keras's own groups. Keras does not look at it."""

_stored: Scoped[set[int] | None] = Scoped(None)
"""While a backup is saved or loaded, the variables that Keras has written as they are."""


def unmerged() -> AbstractContextManager[None]:
    """Meanwhile a weights file also holds the weights that Keras changes or leaves out."""
    return _stored.set(set())


def note_stored(original: Function, store: compat.H5Store, key: str, value: Tensor) -> None:
    if (stored := _stored.get()) is not None and isinstance(value, keras.Variable):
        stored.add(id(value))
    original(store, key, value)


def _by_key(model: keras.Model) -> dict[str, Any]:
    return {f"{index} {weight.name}": weight for index, weight in enumerate(model.weights)}


def save_state(original: Function, model: keras.Model, *args: object, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    stored = _stored.get()
    if stored is not None and kwargs.get("inner_path") == "":
        group = kwargs["weights_store"].make(_GROUP)
        for key, weight in _by_key(model).items():
            if id(weight) not in stored:
                group[key] = weight


def load_state(original: Function, model: keras.Model, *args: object, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if kwargs.get("inner_path") != "":
        return
    for record in filter(None, map(variable_record, getattr(model, "weights", ()))):
        record.is_checked_adapter = False
    if _stored.get() is None:
        return
    group, weights = kwargs["weights_store"].get(_GROUP), _by_key(model)
    for key in list(group.keys()):
        if key not in weights:
            raise ValueError(
                f"The backup has the weight {key.partition(' ')[2]!r}, which the model lacks. "
                "Enable LoRA as in the run that saved it, or use another backup_dir."
            )
        weights[key].assign(group[key])


def warn_of_dead_adapters(weights: Iterable[keras.Variable]) -> None:
    """Each factor's gradient is a product with the other, so two zero factors stay zero."""
    dead = [weight.path for weight in weights if _is_newly_found_dead(weight)]
    if dead:
        warnings.warn(
            f"Both LoRA factors are zero in {len(dead)} layer(s), the first at {dead[0]!r}, so "
            "they cannot learn. Keras's weight files merge an adapter into its kernel, and loading "
            "zeroes it. Load the weights before enable_lora(), or resume with BackupAndRestore or "
            "load_lora_weights(), which keep the adapter.",
            stacklevel=users_stacklevel(),
        )


def _is_newly_found_dead(weight: keras.Variable) -> bool:
    if not re.fullmatch(r"lora_\w+_a", weight.name):
        return False
    record = variable_record(weight)
    if not record or record.is_checked_adapter or not record.layer:
        return False
    record.is_checked_adapter = True
    other = getattr(record.layer(), f"{weight.name[:-1]}b", None)
    return other is not None and _starts_with_zeros(weight) and _starts_with_zeros(other)


def _starts_with_zeros(variable: keras.Variable) -> bool:
    """Of each shard in this process. Reading all of it would be a gather."""
    placement = placement_of(variable)
    if placement is None or is_stand_in(variable):
        return False
    samples = backend().arrays.samples(variable, placement.mesh).values()
    return bool(samples) and not any(sample.any() for sample in samples)
