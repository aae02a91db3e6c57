"""Runs the `tf.function` that KerasHub makes for `generate`, or lowers it for a dry run."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_dist.backends.scopes import dry_run_hook
from keras_dist.backends.tensorflow import execution
from keras_dist.backends.tensorflow.lowering import Partitioned
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.types import Function, Nested


def generator(
    model: keras.Model, roles: AxisRoles, memory_limit: int | None, stock: Callable[[], Function]
) -> Function:
    made: Any = stock()

    def run(inputs: Nested, /, *args: Nested, **kwargs: Nested) -> Nested:
        if hook := dry_run_hook.get():
            function = made.get_concrete_function(inputs, *args, **kwargs)
            tensors = list(filter(tf.is_tensor, tf.nest.flatten(inputs)))
            hook(Partitioned((function, [*tensors, *function.captured_inputs]), 0))
        return keras.tree.map_structure(execution.to_plain, made(inputs, *args, **kwargs))

    return run
