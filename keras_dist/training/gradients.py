"""Optimizer patches that link slots to their weights and shard gradients."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.scopes import using
from keras_dist.checkpoint import lora
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import optimizers, placing
from keras_dist.model.allocation import next_slot
from keras_dist.model.inventory import info_of, name_as_slot
from keras_dist.model.policy import policy_of
from keras_dist.model.records import SlotLink
from keras_dist.runtime import signals
from keras_dist.sharding.tensor_layout import constrain


def add_slot(
    original: Function,
    optimizer: keras.Optimizer,
    /,
    reference_variable: keras.Variable,
    name: str | None = None,
    *args: object,
    **kwargs: object,
) -> Nested:
    link = SlotLink(reference_variable, name or "var", tuple(range(len(reference_variable.shape))))
    with next_slot.set((optimizer, link)):
        return original(optimizer, reference_variable, name, *args, **kwargs)


def build_factored(
    original: Function, optimizer: keras.Optimizer, var_list: Sequence[keras.Variable]
) -> None:
    """Builds Adafactor, then links its row and column slots to their weights and shards them."""
    policy = next(filter(None, map(policy_of, var_list)), None)
    if policy is None:
        return original(optimizer, var_list)
    with using(policy):
        original(optimizer, var_list)
    unlinked = [info for info in map(info_of, optimizer.variables) if not info.record.link]
    optimizers.link_slots(optimizer)
    infos = []
    for info in unlinked:
        link = info.record.link
        if link and policy_of(link.weight):
            name_as_slot(info, optimizer, link)
            info.decision = None
            infos.append(info)
    return placing.place_all(infos, policy)


def before_build_only(
    original: Function, optimizer: keras.Optimizer, /, *args: object, **kw: object
) -> Nested:
    optimizers.unbuild(optimizer)
    return original(optimizer, *args, **kw)


def apply_gradients(
    original: Function, optimizer: keras.Optimizer, grads: Nested, trainable_variables: Any = None
) -> Nested:
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
        optimizers.unbuild(optimizer, unless_for=trainable_variables)
    weights = trainable_variables or compat.optimized_weights(optimizer)
    if len(weights) != len(grads) or not any(map(policy_of, weights)):
        return original(optimizer, grads, trainable_variables)
    lora.warn_of_dead_adapters(weights)
    grads = list(map(_laid_out, grads, weights))
    with signals.held():  # Outside a compiled step, the weights change one by one.
        return original(optimizer, grads, trainable_variables)


def finalize_values(
    original: Function, optimizer: keras.Optimizer, var_list: Sequence[keras.Variable]
) -> None:
    with signals.held() if any(map(policy_of, var_list)) else contextlib.nullcontext():
        original(optimizer, var_list)


def _laid_out(gradient: Tensor, weight: keras.Variable) -> Any:
    """Shards a dense gradient. Sparse ones stay sparse, or Adam would compute other updates."""
    policy = policy_of(weight)
    if not policy or not backend().arrays.is_tensor(gradient):
        return gradient
    spec = policy.gradient_spec(weight)
    return gradient if spec is None else constrain(gradient, policy.abstract_mesh, spec)
