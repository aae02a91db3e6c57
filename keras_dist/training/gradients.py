"""Tying slots to their weights, and laying out gradients."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.compat.patching import Hooks
from keras_dist.hooks import adapters
from keras_dist.model.allocation import next_slot
from keras_dist.layout import optimizers, placing
from keras_dist.model.inventory import lone_subject, name_as_slot
from keras_dist.model.policy import using
from keras_dist.model.records import Tie, policy_of
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.specs import signals


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.BaseOptimizer, "add_variable_from_reference", _add_slot)
    hooks.wrap(compat.BaseOptimizer, "exclude_from_weight_decay", _before_build_only)
    hooks.wrap(keras.optimizers.Adafactor, "build", _build_factored)
    for owner in (compat.BaseOptimizer, keras.optimizers.LossScaleOptimizer):
        hooks.wrap(owner, "apply", _apply)
    hooks.wrap(compat.BaseOptimizer, "finalize_variable_values", _finalize)


def _add_slot(
    original: Callable[..., Any],
    optimizer: Any,
    reference_variable: Any,
    name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tie = Tie(reference_variable, name or "var", tuple(range(len(reference_variable.shape))))
    token = next_slot.set((optimizer, tie))
    try:
        return original(optimizer, reference_variable, name, *args, **kwargs)
    finally:
        next_slot.reset(token)


def _build_factored(original: Callable[..., None], optimizer: Any, var_list: Any) -> None:
    """Adafactor makes its row and column slots with no word of their weight."""
    policy = next(filter(None, map(policy_of, var_list)), None)
    if policy is None:
        return original(optimizer, var_list)
    with using(policy):
        original(optimizer, var_list)
    untied = [
        subject for subject in map(lone_subject, optimizer.variables) if not subject.record.tie
    ]
    optimizers.tie_slots(optimizer)
    subjects = []
    for subject in untied:
        tie = subject.record.tie
        if tie and policy_of(tie.weight):
            name_as_slot(subject, optimizer, tie)
            subject.choice = None
            subjects.append(subject)
    return placing.place_all(subjects, policy)


def _before_build_only(original: Callable[..., Any], optimizer: Any, *args: Any, **kw: Any) -> Any:
    optimizers.unbuild(optimizer)
    return original(optimizer, *args, **kw)


def _apply(
    original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
        optimizers.unbuild(optimizer, unless_for=trainable_variables)
    weights = trainable_variables or compat.optimized_weights(optimizer)
    if len(weights) != len(grads) or not any(map(policy_of, weights)):
        return original(optimizer, grads, trainable_variables)
    adapters.warn_of_dead_adapters(weights)
    grads = list(map(_laid_out, grads, weights))
    with signals.held():  # Outside a compiled step, the weights change one by one.
        return original(optimizer, grads, trainable_variables)


def _finalize(original: Callable[..., None], optimizer: Any, var_list: Any) -> None:
    with signals.held() if any(map(policy_of, var_list)) else contextlib.nullcontext():
        original(optimizer, var_list)


def _laid_out(gradient: Any, weight: Any) -> Any:
    """Sparse gradients stay sparse: densifying them would change what Adam computes."""
    policy = policy_of(weight)
    spec = policy.gradient_spec(weight) if policy and backend().is_tensor(gradient) else None
    return gradient if policy is None or spec is None else constrain(gradient, policy.grid, spec)
