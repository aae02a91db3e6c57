"""Layers remember their distribution, and have their inputs and outputs laid out."""

import contextvars
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend, cluster
from keras_dist.compat.patching import Hooks
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.layout import placing
from keras_dist.layout.dry import is_dry_run
from keras_dist.model.policy import Policy, active_policy, using
from keras_dist.model.records import layer_record, policy_of
from keras_dist.sharding.tensor_layout import distribute_tensor
from keras_dist.parallel.manual.local_tensors import on_shard

exporting: contextvars.ContextVar[bool] = contextvars.ContextVar("exporting", default=False)
"""What is traced for export must run without the mesh."""


def register(hooks: Hooks) -> None:
    hooks.wrap(keras.layers.Layer, "__init__", _init)
    hooks.wrap(keras.layers.Layer, "__call__", _call)
    hooks.wrap(keras.layers.Layer, "stateless_call", _stateless_call)
    hooks.wrap(compat.Operation, "__call__", _operation_call)
    # Keras's own step for output rules takes only a single tensor, so it must not see ours.
    stock = getattr(compat.layer_module, compat.name_in(compat.layer_module, "distribution_lib"))
    hooks.set(compat.layer_module, "distribution_lib", _without_our_distributions(stock))
    backend_module = compat.backend_distribution_module()
    if not hasattr(backend_module, "distribute_tensor"):
        hooks.set(backend_module, "distribute_tensor", distribute_tensor)


def _without_our_distributions(stock: Any) -> Any:
    def distribution() -> Any:
        return None if active_policy() else stock.distribution()

    return SimpleNamespace(**{**vars(stock), "distribution": distribution})


def _init(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if policy := active_policy():
        record = layer_record(layer)
        record.policy, record.is_dry = policy, is_dry_run()


def _call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    policy = policy_of(layer)
    if not layer.built and (policy := policy or active_policy()):
        record = layer_record(layer)
        record.policy = policy
        record.first_input = next(filter(_is_symbolic, keras.tree.flatten(args)), None)
    if policy is None:
        return original(layer, *args, **kwargs)
    if exporting.get():
        with using(None):
            return original(layer, *args, **kwargs)
    if is_dry_run() and not compat.in_stateless_scope() and not compat.open_scope_owners():
        return _dry_call(original, layer, *args, **kwargs)
    is_outermost = not compat.open_scope_owners() and not on_shard()
    if args and isinstance(layer, keras.Model) and is_outermost:
        return _outermost_call(original, layer, policy, *args, **kwargs)
    if policy is keras.distribution.distribution():
        return original(layer, *args, **kwargs)
    with using(policy):
        return original(layer, *args, **kwargs)


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, keras.KerasTensor)


def _dry_call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Calling a model on a batch is a way to build it. In a dry run that computes nothing."""
    if any(map(_is_symbolic, keras.tree.flatten((args, kwargs)))):
        return original(layer, *args, **kwargs)
    outputs = compat.compute_output_spec(lambda: layer(*args, **kwargs))
    return keras.tree.map_structure(
        lambda x: keras.ops.zeros(x.shape, x.dtype) if _is_symbolic(x) else x, outputs
    )


def _outermost_call(
    original: Callable[..., Any], model: Any, policy: Policy, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    leaves = keras.tree.flatten(batch)
    is_step = not compat.in_stateless_scope() and not any(map(_is_symbolic, leaves))
    if is_step and not layer_record(model).reported and not any(map(backend().is_traced, leaves)):
        policy = placing.prepare(model) or policy
    if (
        is_step
        and cluster.spans_processes(policy.grid)
        and not any(map(backend().is_traced, leaves))
    ):
        cluster.exchange("a call of the model")
    with using(policy):
        outputs = original(model, lay_out_batch(batch, policy), *args, **kwargs)
    if is_step:
        placing.review(model, policy)
    return outputs


def _operation_call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """This runs inside the layer's name scope, and before Keras sets the outputs' masks."""
    policy = policy_of(layer)
    if policy is None or exporting.get() or on_shard():
        return original(layer, *args, **kwargs)
    path = compat.current_path()
    backend().label_ops(path)
    return policy.lay_out_outputs(layer, path, (args, kwargs), original(layer, *args, **kwargs))


def _stateless_call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX's trainer calls the model this way, which bypasses `__call__`."""
    policy = policy_of(layer)
    if policy is None or exporting.get():
        return original(layer, *args, **kwargs)
    with using(policy):
        outputs, *rest = original(layer, *args, **kwargs)
        path = compat.scope_path(layer) or layer.name
        return (policy.lay_out_outputs(layer, path, (args[2:], kwargs), outputs), *rest)
