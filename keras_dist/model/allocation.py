"""Creating and loading variables shard by shard."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend, cluster
from keras_dist.compat.patching import Hooks
from keras_dist.layout import placing
from keras_dist.layout.dry import is_dry_run
from keras_dist.model.inventory import lone_subject, name_as_slot
from keras_dist.model.policy import Policy, active_policy, using
from keras_dist.model.records import (
    Choice,
    Tie,
    VariableRecord,
    attach,
    layer_record,
    policy_of,
    variable_record,
)
from keras_dist.sharding.tensor_layout import as_layout
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import to_public, whole

next_slot: contextvars.ContextVar[tuple[Any, Tie] | None] = contextvars.ContextVar(
    "next_slot", default=None
)
"""The optimizer and the tie of the slot that is being made."""

_only_checking: contextvars.ContextVar[bool] = contextvars.ContextVar("checking", default=False)


@contextlib.contextmanager
def only_checking() -> Iterator[None]:
    """Meanwhile, assigning checks the shape and changes nothing."""
    token = _only_checking.set(True)
    try:
        yield
    finally:
        _only_checking.reset(token)


def register(hooks: Hooks) -> None:
    hooks.wrap(keras.Variable, "__init__", _init)
    hooks.wrap(keras.Variable, "_initialize_with_initializer", _initialize_with_initializer)
    hooks.wrap(keras.Variable, "_initialize", _initialize)
    hooks.wrap(keras.Variable, "_convert_to_tensor", _convert_to_tensor)
    hooks.wrap(keras.Variable, "assign", _assign)
    for name in ("numpy", "__array__"):
        hooks.wrap(keras.Variable, name, _to_host)
    hooks.wrap(compat.seed_module, "global_seed_generator", _off_the_mesh)


def _assign(original: Callable[..., Any], variable: Any, value: Any) -> Any:
    fits = _only_checking.get() and tuple(np.shape(value)) == tuple(variable.shape)
    return value if fits else original(variable, value)


def _to_host(original: Callable[..., Any], variable: Any, dtype: Any = None, **kwargs: Any) -> Any:
    record = variable_record(variable)
    value = variable.value if record and record.policy else None
    if backend().is_tensor(value) and not backend().is_traced(value):
        return np.asarray(backend().to_host(value), dtype)
    return original(variable, *[dtype] * (dtype is not None), **kwargs)


def _off_the_mesh(original: Callable[..., Any], *args: Any) -> Any:
    """For what belongs to no distribution, although one of ours is set."""
    if active_policy() is None:
        return original(*args)
    with using(None):
        return original(*args)


def _init(original: Callable[..., None], variable: Any, *args: Any, **kwargs: Any) -> None:
    record = _new_record()
    if record is not None:
        attach(variable, record)
    original(variable, *args, **kwargs)
    if record and record.policy and record.choice is None and record.role != "foreign":
        _choose(variable, record, record.policy)  # It is allocated later, but fails now.


def _new_record() -> VariableRecord | None:
    if slot := next_slot.get():
        tie = slot[1]
        policy = policy_of(tie.weight)
        return VariableRecord("slot", policy, tie=tie) if policy else None
    owners = compat.open_scope_owners()
    layers = [owner for owner in owners if isinstance(owner, keras.layers.Layer)]
    policy = next(filter(None, map(policy_of, reversed(layers))), active_policy())
    if policy is None:
        return None
    if owners and isinstance(owners[-1], compat.BaseOptimizer | keras.metrics.Metric):
        return VariableRecord("state", policy)
    for parent, layer in zip([None, *layers], layers, strict=False):
        record = layer_record(layer)
        if parent is not None and record.parent is None:
            record.parent = weakref.ref(parent)
    if not layers:
        return VariableRecord("weight", policy)
    layer_record(layers[-1]).policy = policy
    return VariableRecord("weight", policy, weakref.ref(layers[-1]))


def _choose(variable: Any, record: VariableRecord, policy: Policy) -> Choice:
    if record.choice is None:
        subject = lone_subject(variable)
        if record.tie and (slot := next_slot.get()):
            name_as_slot(subject, slot[0], record.tie)
        elif variable._layout is not None:
            record.pinned = as_layout(variable._layout).spec
        try:
            placing.decide([subject], policy)
        except ValueError:
            if subject.layer is None or not subject.layer.built:
                raise
            # Quantizing has deleted the old kernel by now. The next step raises this again.
            subject.choice = Choice(whole(len(subject.shape)), "undecided")
        record.choice = subject.choice
    return record.choice  # type: ignore[return-value]


def _allocate(
    original: Callable[..., None], variable: Any, given: Any, make: Callable[[Placement], Any]
) -> None:
    record = variable_record(variable)
    layout = variable._layout
    if record and not (layout is None or isinstance(layout, keras.distribution.TensorLayout)):
        record.role = "foreign"  # It has one of the backend's own layouts.
    if record and record.policy and record.role != "foreign":
        choice, mesh = _choose(variable, record, record.policy), record.policy.grid
        if cluster.is_spread(Placement(mesh, choice.spec)):  # The processes make it together.
            own = f"{variable.name!r} of shape {tuple(variable._shape)} as {to_public(choice.spec)}"
            cluster.agree(
                "the model", own, "Every process must build the same model.", "a new variable"
            )
        placing.install(variable, record.policy, choice, make)
    else:
        _off_the_mesh(original, variable, given)


def _initialize_with_initializer(
    original: Callable[..., None], variable: Any, initializer: Callable[..., Any]
) -> None:
    def compute() -> Any:
        value = initializer(variable._shape, dtype=variable._dtype)
        value = keras.ops.convert_to_tensor(value, variable._dtype)
        if tuple(value.shape) != tuple(variable._shape):
            raise ValueError(
                f"The initializer of {variable.path!r} returned shape {tuple(value.shape)}, but "
                f"the variable has shape {tuple(variable._shape)}."
            )
        return value

    _allocate(original, variable, initializer, functools.partial(backend().create, compute))


def _initialize(original: Callable[..., None], variable: Any, value: Any) -> None:
    record = variable_record(variable)
    if record and record.role != "foreign":
        if isinstance(value, np.ndarray) or (
            backend().is_tensor(value) and not backend().is_traced(value)
        ):
            variable._shape = tuple(value.shape)
        elif isinstance(value, keras.Variable):
            value = backend().read(value.value)
            variable._shape = tuple(value.shape)
        else:
            record.role = "foreign"  # It wraps one of the backend's variables, or is traced.
    _allocate(original, variable, value, functools.partial(backend().place, value))


def _convert_to_tensor(
    original: Callable[..., Any], variable: Any, value: Any, dtype: str | None = None
) -> Any:
    """Keeps host data off the devices until each can be sent its own shard."""
    record = variable_record(variable)
    if not record or not record.policy or record.role == "foreign":
        return original(variable, value, dtype)
    choice, is_shared = record.choice, cluster.spans_processes(record.policy.grid)
    if not _is_host_data(value):
        value = original(variable, value, dtype)
        is_concrete = backend().is_tensor(value) and not backend().is_traced(value)
        if is_shared and is_concrete and choice and tuple(value.shape) == variable._shape:
            return backend().place(value, Placement(record.policy.grid, choice.spec))
        return value
    if variable._shape is None or is_dry_run():
        return backend().host_array(value, dtype and keras.backend.standardize_dtype(dtype))
    if choice and (any(choice.spec) or is_shared) and not compat.in_stateless_scope():
        array = backend().host_array(value, dtype)
        fits = array.shape == tuple(variable.shape)
        return backend().place(array, Placement(record.policy.grid, choice.spec)) if fits else array
    return original(variable, value, dtype)


def _is_host_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_host_data, value))
    if isinstance(value, keras.Variable | keras.KerasTensor) or keras.ops.is_tensor(value):
        return False
    return isinstance(value, int | float) or hasattr(value, "__array__")
