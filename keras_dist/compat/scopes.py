"""Keras's name scopes, stateless scopes and seeds."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_dist.compat.lookup import internal, keras_module
from keras_dist.core.types import Tensor

_STATELESS, _SYMBOLIC = "backend.common.stateless_scope", "backend.common.symbolic_scope"
current_path: Callable[[], str] = internal("backend.common.name_scope", "current_path")
in_stateless_scope: Callable[[], bool] = internal(_STATELESS, "in_stateless_scope")
in_symbolic_scope: Callable[[], bool] = internal(_SYMBOLIC, "in_symbolic_scope")
global_seed: Callable[[], int | None] = internal("utils.rng_utils", "get_random_seed")
seed_module = keras_module("random.seed_generator")
_get = internal("backend.common.global_state", "get_global_attribute")
_set = internal("backend.common.global_state", "set_global_attribute")


def open_scope_owners() -> list[Any]:
    """The layers, metrics and optimizers whose name scopes are open, outermost first."""
    stack = _get("name_scope_stack") or ()
    return [scope.caller for scope in stack if scope.caller is not None]


def uninitialized_variables() -> list[keras.Variable]:
    """The variables that Keras will allocate when the outermost `StatelessScope` ends."""
    return _get("uninitialized_variables", [], set_to_default=True)


def stateless_scope() -> keras.StatelessScope:
    return _get("stateless_scope")


def value_in_stateless_scope(variable: keras.Variable) -> Tensor:
    scope = stateless_scope()
    return None if scope is None else scope.get_current_value(variable)


class RecordingScope(keras.StatelessScope):
    """A stateless scope that records which variables are read and assigned, by their ids."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.read: dict[int, keras.Variable] = {}
        self.updated: dict[int, keras.Variable] = {}
        self.callers: list[list[Any]] = []
        """For each loss that has been added, the layers that were being called."""

    def add_loss(self, loss: Tensor) -> None:
        self.callers.append(open_scope_owners())
        super().add_loss(loss)

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.read[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.updated[id(update[0])] = update[0]
        super().add_update(update)


def inner_stateless_scope(
    variables: Sequence[keras.Variable], values: Sequence[Tensor], losses: Sequence[Tensor] = ()
) -> RecordingScope:
    """Returns a nested stateless scope that, unlike Keras's, keeps the outer scope's values."""
    scope = RecordingScope()
    scope.losses += losses
    if outer := stateless_scope():
        scope.state_mapping.update(outer.state_mapping)
    scope.state_mapping.update(zip(map(id, variables), values, strict=True))
    return scope


def losses_so_far() -> list[Tensor]:
    return list(scope.losses) if (scope := stateless_scope()) else []


def captured_scopes() -> Callable[[], AbstractContextManager[None]]:
    """Returns a function that reopens the currently open Keras scopes, for code that runs later."""
    names = ("stateless_scope", "autocast_scope", "distribution")
    shared = {name: _get(name) for name in names}
    copied = {name: copy.copy(_get(name)) for name in ("current_call_ctx", "name_scope_stack")}

    return lambda: _globals_set(shared | {name: copy.copy(x) for name, x in copied.items()})


@contextlib.contextmanager
def _globals_set(values: dict[str, object]) -> Iterator[None]:
    outer = {name: _get(name) for name in values}
    try:
        for name, value in values.items():
            _set(name, value)
        yield
    finally:
        for name, value in outer.items():
            _set(name, value)


def scopes_with_present_values(
    layer: keras.Layer, read: Callable[[keras.Variable], Tensor]
) -> Callable[[], AbstractContextManager[None]]:
    """Returns a function that reopens the current scopes with the layer's current values."""
    variables = [x for x in vars(layer).values() if isinstance(x, keras.Variable)]
    scopes, values = captured_scopes(), list(map(read, variables))

    @contextlib.contextmanager
    def reopen() -> Iterator[None]:
        with scopes(), inner_stateless_scope(variables, values):
            yield

    return reopen


@contextlib.contextmanager
def names_and_seeds_restored() -> Iterator[None]:
    counts, seeds = copy.copy(_get("object_name_uids")), (random.getstate(), np.random.get_state())
    try:
        with _globals_set({"object_name_uids": counts, "global_seed_generator": None}):
            yield
    finally:
        random.setstate(seeds[0])
        np.random.set_state(seeds[1])


@contextlib.contextmanager
def scopes_restored() -> Iterator[None]:
    """Restores Keras's scopes after an error. Ctrl-C inside `__enter__` or `__exit__` leaks one."""
    names = ("stateless_scope", "symbolic_scope", "autocast_scope", "current_call_ctx")
    scopes = {name: _get(name) for name in names}
    depth = len(_get("name_scope_stack") or ())
    try:
        yield
    except BaseException:
        for name, scope in scopes.items():
            _set(name, scope)
        del (_get("name_scope_stack") or [])[depth:]
        raise
