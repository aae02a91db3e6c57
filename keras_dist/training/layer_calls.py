"""Runs each layer under the distribution that it was made in, and shards inputs and outputs."""

from types import SimpleNamespace
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import spans_processes
from keras_dist.backends.scopes import is_dry_run, using
from keras_dist.cluster import meetings
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import preparation
from keras_dist.model.policy import Policy, active_policy, policy_of
from keras_dist.model.records import layer_record
from keras_dist.ops.manual.local_tensors import on_shard
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.training.own_loops import rematerializing


def without_our_distributions(stock: Any) -> Any:
    def distribution() -> Any:
        return None if active_policy() else stock.distribution()

    return SimpleNamespace(**{**vars(stock), "distribution": distribution})


def init_layer(original: Function, layer: keras.Layer, /, *args: object, **kwargs: object) -> None:
    original(layer, *args, **kwargs)
    if policy := active_policy():
        record = layer_record(layer)
        record.policy, record.is_dry = policy, is_dry_run()


def call_layer(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> Nested:
    policy = policy_of(layer)
    if not layer.built and (policy := policy or active_policy()):
        record = layer_record(layer)
        record.policy = policy
        record.first_input = next(filter(_is_symbolic, keras.tree.flatten(args)), None)
    if policy is None:
        return original(layer, *args, **kwargs)
    if current_trace().is_export:
        with using(None):
            return original(layer, *args, **kwargs)
    if is_dry_run() and not compat.in_stateless_scope() and not compat.open_scope_owners():
        return _dry_call(original, layer, *args, **kwargs)
    is_outermost = not compat.open_scope_owners() and not on_shard()
    # A pipeline's blocks may be models, and a constraint between them would set the last apart.
    if args and isinstance(layer, keras.Model) and is_outermost and not current_trace().pipeline:
        return _outermost_call(original, layer, policy, *args, **kwargs)
    if policy is keras.distribution.distribution() and not is_outermost:
        return original(layer, *args, **kwargs)
    with using(policy), rematerializing(layer, policy, args):
        return original(layer, *args, **kwargs)


def _is_symbolic(x: Tensor) -> bool:
    return isinstance(x, keras.KerasTensor)


def _dry_call(original: Function, layer: keras.Layer, /, *args: object, **kwargs: object) -> Nested:
    """Builds a layer that a dry run calls on a batch, and returns zeros without computing."""
    leaves = keras.tree.flatten((args, kwargs))
    if any(map(_is_symbolic, leaves)) or any(map(backend().arrays.is_traced, leaves)):
        return original(layer, *args, **kwargs)
    outputs = compat.compute_output_spec(lambda: layer(*args, **kwargs))
    return keras.tree.map_structure(
        lambda x: keras.ops.zeros(x.shape, x.dtype) if _is_symbolic(x) else x, outputs
    )


def _outermost_call(
    original: Function,
    model: keras.Model,
    policy: Policy,
    batch: Nested,
    /,
    *args: object,
    **kwargs: object,
) -> Nested:
    leaves = keras.tree.flatten(batch)
    is_step = not compat.in_stateless_scope() and not any(map(_is_symbolic, leaves))
    if is_step and not any(map(backend().arrays.is_traced, leaves)):
        if not layer_record(model).reported:
            policy = preparation.prepare(model) or policy
        if spans_processes(policy.abstract_mesh):
            meetings.exchange("a call of the model")
    with using(policy), rematerializing(model, policy, batch):
        outputs = original(model, lay_out_batch(batch, policy.roles), *args, **kwargs)
    if is_step:
        preparation.review(model, policy)
    return outputs


def add_loss(original: Function, layer: keras.Layer, /, loss: Nested) -> None:
    original(layer, loss)
    for x in keras.tree.flatten(loss):
        compat.disown_when_freed(layer, x)


def lay_out_outputs(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> Nested:
    """Shards a layer's outputs, inside its name scope and before Keras sets their masks."""
    policy = policy_of(layer)
    if policy is None or current_trace().is_export or on_shard():
        return original(layer, *args, **kwargs)
    path = compat.current_path()
    with backend().tracer.labelled(path):
        return policy.lay_out_outputs(layer, path, (args, kwargs), original(layer, *args, **kwargs))


def stateless_call(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> Nested:
    """Applies the distribution in `stateless_call`, by which JAX's trainer bypasses `__call__`."""
    policy = policy_of(layer)
    if policy is None or current_trace().is_export:
        return original(layer, *args, **kwargs)
    with using(policy), rematerializing(layer, policy, (args, kwargs)):
        outputs, *rest = original(layer, *args, **kwargs)
        path = compat.scope_path(layer) or layer.name
        return (policy.lay_out_outputs(layer, path, (args[2:], kwargs), outputs), *rest)
