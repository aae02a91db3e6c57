"""Rematerializing a layer that takes `training` or other settings, or that updates state."""

from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.compat.patching import Hooks
from keras_dist.model.policy import active_policy


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.remat_module, "remat", _remat)


def _remat(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    if active_policy() is None:
        return original(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Keras would make tensors of all arguments, and a layer cannot branch on those.
        leaves = keras.tree.flatten((args, kwargs))
        updated: list[Any] = []
        before: list[Any] = []

        def on_tensors(*tensors: Any) -> Any:
            given = iter(tensors)
            filled = [next(given) if backend().is_tensor(x) else x for x in leaves]
            positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
            # The second time, seeds must be what they were the first, and change no more.
            with compat.inner_stateless_scope(updated, before) as scope:
                outputs = function(*positional, **named)
            updated[:] = updated or scope.updated.values()
            return outputs, list(map(scope.get_current_value, updated)), scope.losses

        outputs, values, losses = original(on_tensors)(*filter(backend().is_tensor, leaves))
        before += [backend().read(compat.uncast_value(variable)) for variable in updated]
        for variable, value in zip(updated, values, strict=True):
            variable.assign(value)
        for loss in losses:
            compat.open_scope_owners()[-1].add_loss(loss)
        return outputs

    return call
