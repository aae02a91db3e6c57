"""`get_variable_map`, which lists the keys that layout rules match."""

from typing import Any

import keras

from keras_dist.backends.scopes import using
from keras_dist.core.export import export
from keras_dist.model import optimizers, preparation
from keras_dist.model.inventory import check_is_layer, inventory, is_built
from keras_dist.runtime.activation import patches


@export
def get_variable_map(model: keras.Model, *, include_optimizer: bool = True) -> dict[str, Any]:
    """Returns every variable of a model, by the key that layout rules match.

    The keys are unique, in a stable order, and the same on both backends. For a compiled model
    the optimizer is built if need be; until it steps, it is rebuilt if the trainable weights
    change. `summary(model, expand=True)` shows the same keys and allocates nothing.

    Args:
        model: A built model or layer.
        include_optimizer: Whether to list the optimizers' variables too.

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, name="d1")])
    list(keras_dist.get_variable_map(model))  # ['d1/kernel', 'd1/bias']
    ```
    """
    check_is_layer(model)
    patches.install()
    policy = preparation.remembered_policy(model)
    preparation.drop_stale_slots(model)
    optimizer = getattr(model, "optimizer", None)
    if include_optimizer and optimizer is not None and not optimizer.built and is_built(model):
        if policy is not None:  # Slots are made in their weights' final layouts.
            preparation.finalize_layouts(model, policy)
        with using(policy):
            optimizers.build_provisionally(optimizer, model.trainable_variables)
    if policy is not None:
        preparation.finalize_layouts(model, policy)
    infos = inventory(model, include_optimizer=include_optimizer)
    return {info.key: info.variable for info in infos}
