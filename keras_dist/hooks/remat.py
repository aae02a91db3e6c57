"""Rematerializing a layer that takes `training` or other settings, or that updates state."""

from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.compat.wrapping import Hooks
from keras_dist.layout.policy import active_policy


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.remat_module, "remat", _remat)


def _remat(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    if active_policy() is None:
        return original(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Keras would make tensors of all arguments, and a layer cannot branch on those.
        leaves = keras.tree.flatten((args, kwargs))
        # On JAX, new values of seeds and moving averages must leave as results.
        outer = compat.stateless_scope() if keras.backend.backend() == "jax" else None
        changed: list[int] = []

        def on_tensors(*tensors: Any) -> Any:
            given = iter(tensors)
            filled = [next(given) if keras.ops.is_tensor(x) else x for x in leaves]
            positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
            if outer is None:
                return function(*positional, **named)
            with compat.inner_stateless_scope([], []) as scope:
                outputs = function(*positional, **named)
            values = scope.state_mapping.items()
            updates = {key: x for key, x in values if x is not outer.state_mapping.get(key)}
            changed[:] = updates
            return outputs, list(updates.values()), scope.losses

        result = original(on_tensors)(*filter(keras.ops.is_tensor, leaves))
        if outer is None:
            return result
        outputs, updates, losses = result
        outer.state_mapping.update(zip(changed, updates, strict=True))
        outer.losses += losses if outer.collect_losses else []
        return outputs

    return call
