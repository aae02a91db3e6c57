"""The state that JAX's trainer holds apart from the variables, through signals and threads."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.jax import stand_ins
from keras_dist.compat.patching import Hooks
from keras_dist.model.records import policy_of
from keras_dist.specs import signals

_GROUPS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)

_private: contextvars.ContextVar[tuple[Any, dict[str, Any]] | None] = contextvars.ContextVar(
    "private", default=None
)
"""The model that this thread predicts with, and that call's own state."""


def register(hooks: Hooks) -> None:
    trainer = compat.trainer_class()
    hooks.wrap(trainer, "_get_jax_state", _get_state)
    hooks.wrap(trainer, compat.name_in(trainer, "state_sync", "jax_state_sync"), _sync)
    for name in ("_jax_state", "_jax_state_synced"):
        hooks.set(trainer, name, _PerCall(name))
    for name in ("predict", "predict_on_batch"):
        hooks.wrap(trainer, name, _with_private_state)


class _PerCall:
    """An ordinary attribute, except that each of several threads that predict has its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _holder(self, model: Any) -> dict[str, Any]:
        private = _private.get()
        return private[1] if private and private[0] is model else vars(model)

    def __get__(self, model: Any, _: Any = None) -> Any:
        if model is None or self._name not in self._holder(model):
            raise AttributeError(self._name)
        return self._holder(model)[self._name]

    def __set__(self, model: Any, value: Any) -> None:
        self._holder(model)[self._name] = value

    def __delete__(self, model: Any) -> None:
        self._holder(model).pop(self._name, None)


def set_state(model: Any, state: Any, *, is_synced: bool | None = None) -> None:
    """Bypasses Keras's tracking of attributes, which would copy the lists."""
    named = state and dict(zip(_GROUPS, state, strict=False))
    object.__setattr__(model, "_jax_state", named)
    if is_synced is not None:
        object.__setattr__(model, "_jax_state_synced", is_synced)


def _with_private_state(original: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    with _private_state(model) if policy_of(model) else contextlib.nullcontext():
        return original(model, *args, **kw)


@contextlib.contextmanager
def _private_state(model: Any) -> Iterator[None]:
    token = _private.set((model, {"_jax_state": None, "_jax_state_synced": True}))
    try:
        yield
    finally:
        _private.reset(token)


def _get_state(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The variables keep their arrays, so that a first step that fails loses nothing."""
    if policy_of(model):
        set_state(model, None)
        kwargs["purge_model_variables"] = False
    with stand_ins.described():
        return original(model, *args, **kwargs)


def _sync(original: Callable[..., None], model: Any) -> None:
    is_due = policy_of(model) and not getattr(model, "_jax_state_synced", True)
    with signals.held() if is_due else contextlib.nullcontext():
        original(model)


def remembering_state(step: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """A train step consumes its state, so the new one must be findable whatever happens next."""

    def run(state: Any, data: Any) -> Any:
        if _is_traced(state):
            return step(state, data)
        with signals.held():
            logs, state = step(state, data)
            set_state(model, state)
        return logs, state

    return run


def _is_traced(state: Any) -> bool:
    return any(group and backend().is_traced(group[0]) for group in state)
