"""Rematerializing a layer that takes `training` or other settings, or that updates state."""

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import active_policy


def remat(original: Function, function: Function) -> Nested:
    if active_policy() is None:
        return original(function)

    def call(*args: object, **kwargs: object) -> Nested:
        # Keras would make tensors of all arguments, and a layer cannot branch on those.
        leaves = keras.tree.flatten((args, kwargs))
        updated: list[keras.Variable] = []
        before: list[Tensor] = []

        def on_tensors(*tensors: Tensor) -> Nested:
            given = iter(tensors)
            filled = [next(given) if backend().arrays.is_tensor(x) else x for x in leaves]
            positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
            # The second time, seeds must be what they were the first, and change no more.
            with compat.inner_stateless_scope(updated, before) as scope:
                outputs = function(*positional, **named)
            updated[:] = updated or scope.updated.values()
            return outputs, list(map(scope.get_current_value, updated)), scope.losses

        outputs, values, losses = original(on_tensors)(*filter(backend().arrays.is_tensor, leaves))
        before += [backend().arrays.read(compat.uncast_value(variable)) for variable in updated]
        for variable, value in zip(updated, values, strict=True):
            variable.assign(value)
        for loss in losses:
            compat.open_scope_owners()[-1].add_loss(loss)
        return outputs

    return call
