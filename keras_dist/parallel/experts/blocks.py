"""Running one of KerasHub's blocks with a stand-in for the results of all experts on all tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.errors import report
from keras_dist.core.scoped import Scoped
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import active_policy, policy_of
from keras_dist.model.records import layer_record
from keras_dist.parallel import overrides
from keras_dist.parallel.attention.layers import rows_that_see
from keras_dist.parallel.experts import families
from keras_dist.parallel.experts.shards import mix

_running: Scoped[tuple[keras.Layer, families.Family] | None] = Scoped(None)
"""The block that is being called."""


@dataclass
class _AllExperts:
    """A block multiplies it by (experts, tokens, 1), and sums over the first dimension."""

    mixed: Callable[[Tensor], Tensor]

    def __mul__(self, routing: Tensor) -> Tensor:
        return ops.expand_dims(self.mixed(ops.transpose(ops.squeeze(routing, 2))), 0)


def call_block(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: Nested
) -> Nested:
    policy = policy_of(layer)
    family = families.family_of(layer) if policy and policy is active_policy() else None
    is_real = family and any(map(backend().arrays.is_tensor, keras.tree.flatten((args, kwargs))))
    if policy is None or family is None or not is_real or compat.in_symbolic_scope():
        return original(layer, *args, **kwargs)
    cause = families.obstacle(layer, family)
    overrides.note_plain(layer, "every expert on every token", cause)
    if cause:
        if not layer_record(layer).warned_of_experts:
            report(
                f"{type(layer).__name__} {layer.path or layer.name!r} runs as it is, every expert "
                f"on every token, because {cause}. Use KerasHub 0.32's layers unchanged, or "
                "keras_dist.layers.MixtureOfExperts.",
                strict=policy.strict,
            )
        layer_record(layer).warned_of_experts = True
        return original(layer, *args, **kwargs)
    if family.masks_by_rows and kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = rows_that_see(policy, kwargs["attention_mask"])
    with _running.set((layer, family)):
        return original(layer, *args, **kwargs)


def call_bank(original: Function, layer: keras.Layer, /, *args: Tensor, **kwargs: object) -> Nested:
    block, family = _running.get() or (None, None)
    if family is None or layer is not getattr(block, family.bank) or not layer.built:
        return original(layer, *args, **kwargs)
    variables = [getattr(layer, name) for name in family.weights]
    x, top_k = ops.cast(args[0], layer.compute_dtype), families.top_k_of(block, family)

    def mixed(routing: Tensor) -> Tensor:
        return mix(family.formula(layer), x, routing, top_k, variables)

    return mixed(ops.cast(args[1], x.dtype)) if len(args) > 1 else _AllExperts(mixed)
