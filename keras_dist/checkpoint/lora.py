"""LoRA across a save. Keras's files merge an adapter into its kernel, and loading zeroes it."""

import contextlib
import contextvars
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.compat.patching import Hooks
from keras_dist.layout.dry import is_stand_in
from keras_dist.model.records import variable_record
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.core.errors import users_stacklevel

_GROUP = "keras_dist_unmerged"
"""In a backup's weights file, beside Keras's own groups. Keras does not look at it."""

_stored: contextvars.ContextVar[set[int] | None] = contextvars.ContextVar("stored", default=None)
"""While a backup is saved or loaded, the variables that Keras has written as they are."""


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.saving_module, "_save_state", _save_state)
    hooks.wrap(compat.saving_module, "_load_state", _load_state)
    hooks.wrap(compat.saving_module.H5IOStore, "__setitem__", _store)


@contextlib.contextmanager
def unmerged() -> Iterator[None]:
    """Meanwhile a weights file also holds the weights that Keras changes or leaves out."""
    token = _stored.set(set())
    try:
        yield
    finally:
        _stored.reset(token)


def _store(original: Callable[..., None], store: Any, key: str, value: Any) -> None:
    if (stored := _stored.get()) is not None and isinstance(value, keras.Variable):
        stored.add(id(value))
    original(store, key, value)


def _by_key(model: Any) -> dict[str, Any]:
    return {f"{index} {weight.name}": weight for index, weight in enumerate(model.weights)}


def _save_state(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    stored = _stored.get()
    if stored is not None and kwargs.get("inner_path") == "":
        group = kwargs["weights_store"].make(_GROUP)
        for key, weight in _by_key(model).items():
            if id(weight) not in stored:
                group[key] = weight


def _load_state(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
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


def warn_of_dead_adapters(weights: Iterable[Any]) -> None:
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


def _is_newly_found_dead(weight: Any) -> bool:
    if not re.fullmatch(r"lora_\w+_a", weight.name):
        return False
    record = variable_record(weight)
    if not record or record.is_checked_adapter or not record.layer:
        return False
    record.is_checked_adapter = True
    other = getattr(record.layer(), f"{weight.name[:-1]}b", None)
    return other is not None and _starts_with_zeros(weight) and _starts_with_zeros(other)


def _starts_with_zeros(variable: Any) -> bool:
    """Of each shard in this process. Reading all of it would be a gather."""
    placement = placement_of(variable)
    if placement is None or is_stand_in(variable):
        return False
    samples = backend().samples(variable, placement.mesh).values()
    return bool(samples) and not any(sample.any() for sample in samples)
