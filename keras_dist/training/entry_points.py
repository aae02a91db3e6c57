"""Runs `fit`, `evaluate`, `predict` and the like under the model's own distribution."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import spans_processes
from keras_dist.backends.scopes import using
from keras_dist.checkpoint import lora
from keras_dist.checkpoint.staging import check_destination
from keras_dist.cluster import calls, meetings
from keras_dist.cluster.calls import Call
from keras_dist.cluster.global_batch import check_same_batch, joined
from keras_dist.core.mesh import Placement
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import host_memory, placing, preparation
from keras_dist.model.agreement import check_new_weights, check_same_call
from keras_dist.model.inventory import with_future_slots
from keras_dist.model.policy import Policy, active_policy, policy_of
from keras_dist.model.sizes import shard_bytes
from keras_dist.runtime import signals
from keras_dist.runtime.trace import tracing

_MUST_AGREE = "epochs initial_epoch steps steps_per_epoch validation_freq max_length".split()


def under_own_distribution(
    original: Function, model: keras.Model, /, *args: object, **kw: object
) -> Nested:
    preparation.sync(model)
    policy = preparation.prepare(model)
    if policy is None:
        return original(model, *args, **kw)
    with using(policy), _calling(original, model, policy, args, kw):
        if spans_processes(policy.abstract_mesh) and original.__name__.endswith("_on_batch"):
            args, kw = _with_global_batch(original, model, policy, args, kw)
        if original.__name__ == "train_on_batch":
            lora.warn_of_dead_adapters(model.trainable_variables)
        try:
            with compat.scopes_restored(), backend().trainer.contexts_restored():
                return original(model, *args, **kw)
        finally:
            preparation.sync(model)


def uninterrupted_build(
    original: Function, model: keras.Model, /, *args: object, **kw: object
) -> Nested:
    """Defers Ctrl-C while slots are built, since a half-built optimizer would build them twice."""
    optimizer = getattr(model, "optimizer", None)
    makes_slots = policy_of(model) and optimizer is not None and not optimizer.built
    if makes_slots and (policy := policy_of(model)) and policy.offload:
        _check_room_for_slots(model, policy)
    with signals.held() if makes_slots else contextlib.nullcontext():
        return original(model, *args, **kw)


def _check_room_for_slots(model: keras.Model, policy: Policy) -> None:
    with with_future_slots(model) as infos:
        slots = [info for info in infos if info.record.role == "slot"]
        placing.decide(slots, policy)
        mesh = policy.abstract_mesh
        each = sum(
            shard_bytes(x.variable, Placement(mesh, x.decision.spec)) for x in slots if x.decision
        )
    host_memory.check_room(policy, each, f"the optimizer state of {model.name!r}")


def _with_global_batch(
    method: Any, model: keras.Model, policy: Any, args: Sequence[object], kw: Mapping[str, object]
) -> Any:
    bound = inspect.signature(method).bind(model, *args, **kw)
    parts = {name: x for name, x in bound.arguments.items() if name in ("x", "y", "sample_weight")}
    if policy.auto_shard_dataset:
        check_same_batch([x for x in keras.tree.flatten(parts) if not is_on_mesh(x)])
    else:
        bound.arguments.update(joined(parts, policy.roles))
    return bound.args[1:], bound.kwargs


def is_on_mesh(x: Tensor) -> bool:
    placement = backend().arrays.placement_of(x) if backend().arrays.is_tensor(x) else None
    return placement is not None and spans_processes(placement.mesh)


def with_current_slots(
    original: Function, model: keras.Model, /, *args: object, **kw: object
) -> Nested:
    preparation.drop_stale_slots(model)
    return original(model, *args, **kw)


def for_export(original: Function, /, *args: object, **kwargs: object) -> Nested:
    distribution = None if active_policy() else keras.distribution.distribution()
    with tracing(is_export=True), using(distribution):
        return original(*args, **kwargs)


@contextlib.contextmanager
def _calling(
    method: Function,
    model: keras.Model,
    policy: Policy,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Iterator[None]:
    is_shared = spans_processes(policy.abstract_mesh)
    if calls.current.get() is not None and not is_shared:
        yield
        return
    given = inspect.signature(method).bind_partial(model, *args, **kwargs).arguments
    callbacks = given.get("callbacks")
    callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks))
    is_resumable = any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks)
    for callback in callbacks:
        check_destination(callback)
    call = Call(model, is_shared, is_resumable)
    with calls.current.set(call), call.cleanup:
        if is_shared:
            options = {name: given[name] for name in _MUST_AGREE if name in given}
            check_same_call(model, method.__name__, options)
            call.cleanup.enter_context(meetings.joint_call())
        yield
        if is_shared:
            meetings.exchange(f"the end of {method.__name__}()", patience=meetings.long_timeout())
            check_new_weights(model)


def begin_training(
    original: Function, callbacks: keras.callbacks.CallbackList, /, *args: object, **kwargs: object
) -> None:
    original(callbacks, *args, **kwargs)
    if call := calls.current.get():  # By now a backup has been restored.
        lora.warn_of_dead_adapters(call.model.trainable_variables)
