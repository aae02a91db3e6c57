"""Runs KerasHub's mixture-of-experts blocks sparsely.

A block's own code routes the tokens. We replace its "bank", the sublayer that runs all experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import keras
from keras import ops

from keras_dist import compat
from keras_dist.adapters import overrides, plain_paths, registry
from keras_dist.adapters.attention import rows_that_see
from keras_dist.adapters.experts import trial
from keras_dist.adapters.experts.mixing import mix_variables
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import active_policy, policy_of
from keras_dist.runtime.trace import current_trace, tracing

_DENSE = "every expert on every token"


@dataclass
class _AllExperts:
    """A lazy bank output, computed sparsely once the block multiplies it by the routing."""

    mixed: Callable[[Tensor], Tensor]

    def __mul__(self, routing: Tensor) -> Tensor:
        return ops.expand_dims(self.mixed(ops.transpose(ops.squeeze(routing, 2))), 0)


def entry_of(layer: keras.Layer) -> registry.Experts | None:
    """Returns the entry of a registered block, unless it was made without experts."""
    entry = registry.find(layer)[1]
    is_block = isinstance(entry, registry.Experts) and getattr(layer, entry.bank, None) is not None
    return entry if is_block else None


def call_block(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: Nested
) -> Nested:
    policy, entry = policy_of(layer), entry_of(layer)
    if entry is None and _looks_like_a_bank(layer) and not registry.bank_class_of(layer):
        plain_paths.note(layer, _DENSE, "its class is not one that keras-dist knows")
    is_real = entry and any(map(backend().arrays.is_tensor, keras.tree.flatten((args, kwargs))))
    is_real = is_real and not compat.in_symbolic_scope()
    if not (policy and entry and is_real) or policy is not active_policy():
        return original(layer, *args, **kwargs)
    cause = trial.obstacle(layer)
    plain_paths.note(layer, _DENSE, cause)
    if cause:
        message = (
            f"{type(layer).__name__} {layer.path or layer.name!r} runs as it is, {_DENSE}, because "
            f"{cause}. Use KerasHub 0.32's layers unchanged, or keras_dist.layers.MixtureOfExperts."
        )
        plain_paths.warn_once(layer, "experts", message, policy)
        return original(layer, *args, **kwargs)
    if entry.masks_by_rows and kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = rows_that_see(policy, kwargs["attention_mask"])
    with tracing(experts=(layer, entry)):
        return original(layer, *args, **kwargs)


def _looks_like_a_bank(layer: keras.Layer) -> bool:
    """Whether KerasHub's own layer has a matrix for each expert, as a new family's bank would."""
    count = getattr(layer, "num_experts", None)
    if not isinstance(count, int) or not overrides.is_from_keras(type(layer).call):
        return False
    return any(len(v.shape) == 3 and v.shape[0] == count for v in compat.own_variables(layer))


def is_running_bank(layer: keras.Layer) -> bool:
    block, entry = current_trace().experts or (None, None)
    return entry is not None and layer is getattr(block, entry.bank) and layer.built


def call_bank(original: Function, bank: keras.Layer, /, *args: Tensor, **kwargs: object) -> Nested:
    """Replaces a bank's call. It returns the weighted sum if given the routing, else a proxy."""
    block, entry = current_trace().experts
    variables = [getattr(bank, name) for name in entry.weights]
    x, top_k = ops.cast(args[0], bank.compute_dtype), attrgetter(entry.top_k)(block)

    def mixed(routing: Tensor) -> Tensor:
        return mix_variables(entry.formula(bank), x, routing, top_k, variables)

    return mixed(ops.cast(args[1], x.dtype)) if len(args) > 1 else _AllExperts(mixed)
