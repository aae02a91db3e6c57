"""Keeping the JAX trainer's copy of the variables safe from errors, signals and threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends.jax.arrays import as_stored
from keras_dist.backends.scopes import is_distributed
from keras_dist.backends.step_protocol import State
from keras_dist.core.types import Function, Nested, StepKind, Tensor
from keras_dist.runtime import signals
from keras_dist.runtime.scoped import Scoped

_GROUPS = [f"{x}_variables" for x in ("trainable", "non_trainable", "optimizer", "metrics")]

_private: Scoped[tuple[keras.Model, dict[str, object]] | None] = Scoped(None)
"""The model that this thread predicts with, and that call's own state."""


class PerCall:
    """A model attribute of which each predicting thread has its own value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _holder(self, model: keras.Model) -> dict[str, Any]:
        private = _private.get()
        return private[1] if private and private[0] is model else vars(model)

    def __get__(self, model: keras.Model, _: object = None) -> Any:
        if model is None or self._name not in self._holder(model):
            raise AttributeError(self._name)
        return self._holder(model)[self._name]

    def __set__(self, model: keras.Model, value: Tensor) -> None:
        self._holder(model)[self._name] = value

    def __delete__(self, model: keras.Model) -> None:
        self._holder(model).pop(self._name, None)


def set_state(model: keras.Model, state: Nested, *, is_synced: bool | None = None) -> None:
    """Sets the trainer's state, bypassing Keras's attribute tracking, which copies lists."""
    named = state and dict(zip(_GROUPS, state, strict=False))
    object.__setattr__(model, compat.JAX_STATE, named)
    if is_synced is not None:
        object.__setattr__(model, compat.JAX_STATE_IS_SYNCED, is_synced)


def with_private_state(
    original: Function, model: keras.Model, /, *args: object, **kw: object
) -> Nested:
    own: dict[str, object] = {compat.JAX_STATE: None, compat.JAX_STATE_IS_SYNCED: True}
    with _private.set((model, own)) if is_distributed(model) else contextlib.nullcontext():
        return original(model, *args, **kw)


def get_state(original: Function, model: keras.Model, /, *args: object, **kwargs: object) -> Nested:
    """Reads the state without purging the variables, so that a failed first step loses nothing."""
    if is_distributed(model):
        set_state(model, None)
        kwargs["purge_model_variables"] = False
    with as_stored.set(True):
        return original(model, *args, **kwargs)


def sync_uninterrupted(original: Function, model: keras.Model) -> None:
    is_due = is_distributed(model) and not getattr(model, compat.JAX_STATE_IS_SYNCED, True)
    with signals.held() if is_due else contextlib.nullcontext(), as_stored.set(True):
        original(model)


def state_variables(model: keras.Model, kind: StepKind) -> tuple[list[keras.Variable], ...]:
    """Returns the variables behind the state of a train, test or predict step."""
    weights = (model.trainable_variables, model.non_trainable_variables)
    if kind == "predict":
        return weights
    optimizer = (model.optimizer.variables,) if kind == "train" else ()
    return (*weights, *optimizer, model.metrics_variables)


@contextlib.contextmanager
def moving_variables(model: keras.Model, kind: StepKind, state: State) -> Iterator[None]:
    # In the middle of a call, the variables lag behind the state that the steps pass on.
    was_synced = getattr(model, compat.JAX_STATE_IS_SYNCED)
    model.jax_state_sync()
    set_state(model, None, is_synced=was_synced)
    for values in state:
        values.clear()  # Keras's lists would keep every old array alive.
    try:
        yield
    finally:
        for values, variables in zip(state, state_variables(model, kind), strict=True):
            values[:] = map(compat.stored_value, variables)
