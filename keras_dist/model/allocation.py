"""Creating and loading variables shard by shard."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import is_spread, spans_processes
from keras_dist.backends.scopes import is_dry_run, using
from keras_dist.cluster import meetings
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import replicated, to_public
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import placing
from keras_dist.model.inventory import info_of, name_as_slot
from keras_dist.model.policy import Policy, active_policy, policy_of
from keras_dist.model.records import (
    LayoutDecision,
    SlotLink,
    VariableRecord,
    attach,
    layer_record,
    variable_record,
)
from keras_dist.runtime.scoped import Scoped
from keras_dist.sharding.tensor_layout import as_layout

next_slot: Scoped[tuple[keras.Optimizer, SlotLink] | None] = Scoped(None)
"""While an optimizer creates a slot: that optimizer, and the slot's link to its weight."""


def _is_concrete(value: Tensor) -> bool:
    return backend().arrays.is_tensor(value) and not backend().arrays.is_traced(value)


def to_host(
    original: Function, variable: keras.Variable, /, dtype: Any = None, **kwargs: object
) -> Nested:
    record = variable_record(variable)
    if record and record.policy and placing.is_read_on_host(variable):
        return np.asarray(backend().arrays.unpadded_on_host(variable), dtype)
    value = variable.value if record and record.policy else None
    if _is_concrete(value):
        return np.asarray(backend().arrays.to_host(value), dtype)
    return original(variable, *[dtype] * (dtype is not None), **kwargs)


def off_the_mesh(original: Function, *args: object) -> Nested:
    """Calls `original` with our distribution unset, for state that must not be distributed."""
    if active_policy() is None:
        return original(*args)
    with using(None):
        return original(*args)


def init_variable(
    original: Function, variable: keras.Variable, /, *args: object, **kwargs: object
) -> None:
    record = _new_record()
    if record is not None:
        attach(variable, record)
    original(variable, *args, **kwargs)
    if record and record.policy and record.decision is None and record.role != "foreign":
        _choose(variable, record, record.policy)  # Raises now, though allocation is deferred.


def _new_record() -> VariableRecord | None:
    if slot := next_slot.get():
        link = slot[1]
        policy = policy_of(link.weight)
        return VariableRecord("slot", policy, link=link) if policy else None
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


def _choose(variable: keras.Variable, record: VariableRecord, policy: Policy) -> LayoutDecision:
    if record.decision is None:
        info = info_of(variable)
        if record.link and (slot := next_slot.get()):
            name_as_slot(info, slot[0], record.link)
        elif (layout := compat.VariableView(variable).layout) is not None:
            record.pinned = as_layout(layout).spec
        try:
            placing.decide([info], policy)
        except ValueError:
            if info.layer is None or not info.layer.built:
                raise
            # Quantizing has deleted the old kernel by now. The next step raises this again.
            info.decision = LayoutDecision(replicated(len(info.shape)), "undecided")
        record.decision = info.decision
    return record.decision  # type: ignore[return-value]


def _allocate(
    original: Function, variable: keras.Variable, given: Any, make: Callable[[Placement], Tensor]
) -> None:
    record = variable_record(variable)
    layout = compat.VariableView(variable).layout
    if record and not (layout is None or isinstance(layout, keras.distribution.TensorLayout)):
        record.role = "foreign"  # It has one of the backend's own layouts.
    if record and record.policy and record.role != "foreign":
        decision, mesh = _choose(variable, record, record.policy), record.policy.abstract_mesh
        # The processes create a sharded variable together, except in a dry run.
        if is_spread(Placement(mesh, decision.spec)) and not is_dry_run():
            shape, axes = tuple(variable.shape), to_public(decision.spec)
            own = f"{variable.name!r} of shape {shape} as {axes}"
            remedy = "Every process must build the same model."
            meetings.agree("the model", own, remedy, "a new variable")
        placing.install(variable, record.policy, decision, make)
    else:
        off_the_mesh(original, variable, given)


def run_initializer(original: Function, variable: keras.Variable, initializer: Function) -> None:
    shape, dtype = compat.VariableView(variable).shape, compat.VariableView(variable).dtype

    def compute() -> Any:
        value = keras.ops.convert_to_tensor(initializer(shape, dtype=dtype), dtype)
        if tuple(value.shape) != tuple(shape):
            raise ValueError(
                f"The initializer of {variable.path!r} returned shape {tuple(value.shape)}, but "
                f"the variable has shape {tuple(shape)}."
            )
        return value

    _allocate(original, variable, initializer, functools.partial(backend().arrays.create, compute))


def set_first_value(original: Function, variable: keras.Variable, value: Tensor) -> None:
    record = variable_record(variable)
    if record and record.role != "foreign":
        if isinstance(value, np.ndarray) or _is_concrete(value):
            compat.VariableView(variable).shape = tuple(value.shape)
        elif isinstance(value, keras.Variable):
            value = backend().arrays.read(value.value)
            compat.VariableView(variable).shape = tuple(value.shape)
        else:
            record.role = "foreign"  # It wraps one of the backend's variables, or is traced.
    _allocate(original, variable, value, functools.partial(backend().arrays.place, value))


def convert_for_variable(
    original: Function, variable: keras.Variable, value: Tensor, dtype: str | None = None
) -> Nested:
    """Converts a value for assignment. Host data stays on the host until it is sent in shards."""
    record = variable_record(variable)
    if not record or not record.policy or record.role == "foreign":
        return original(variable, value, dtype)
    arrays, mesh, decision = backend().arrays, record.policy.abstract_mesh, record.decision
    # On a mesh of one device Keras would store the value as it comes, and the step compile again.
    is_lone = len(mesh.devices) == 1 and not is_dry_run()
    always_places = is_lone or spans_processes(mesh)
    shape = compat.VariableView(variable).shape  # None while the first value is converted.
    if decision and shape and mesh.pads(shape, decision.spec):
        is_host_data = _is_host_data(value) and not compat.in_stateless_scope()  # Assigning pads.
        return arrays.host_array(value, dtype) if is_host_data else original(variable, value, dtype)
    if not _is_host_data(value):
        value = original(variable, value, dtype)
        if always_places and _is_concrete(value) and decision and tuple(value.shape) == shape:
            return arrays.place(value, Placement(mesh, decision.spec))
        return value
    if shape is None or is_dry_run():
        return arrays.host_array(value, dtype and keras.backend.standardize_dtype(dtype))
    if decision and (any(decision.spec) or always_places) and not compat.in_stateless_scope():
        array = arrays.host_array(value, dtype)
        fits = array.shape == shape
        return arrays.place(array, Placement(mesh, decision.spec)) if fits else array
    return original(variable, value, dtype)


def _is_host_data(value: Tensor) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_host_data, value))
    if isinstance(value, keras.Variable | keras.KerasTensor) or keras.ops.is_tensor(value):
        return False
    return isinstance(value, int | float) or hasattr(value, "__array__")
