"""The keys to write rules against."""

from typing import Any

from keras_dist import hooks
from keras_dist.layout import optimizers, placing
from keras_dist.model.inventory import check_is_layer, inventory, is_built
from keras_dist.model.policy import using
from keras_dist.core.export import export


@export
def get_variable_map(model: Any, *, include_optimizer: bool = True) -> dict[str, Any]:
    """Every variable of a model, by the key that rules match.

    The keys are unique, in a stable order, and the same on both backends. For a compiled model
    the optimizer is built if need be; until it steps, it is rebuilt if the trainable weights
    change. `summary(model, expand=True)` shows the same keys and allocates nothing.

    ```python
    list(keras_dist.get_variable_map(model))
    # ['d1/kernel', 'd1/bias', 'optimizer/iteration', ..., 'optimizer/d1/kernel/momentum', ...]
    ```
    """
    check_is_layer(model)
    hooks.install()
    policy = placing.remembered_policy(model)
    placing.rebuild_stale_optimizer(model)
    optimizer = getattr(model, "optimizer", None)
    if include_optimizer and optimizer is not None and not optimizer.built and is_built(model):
        if policy is not None:
            placing.settle(model, policy)  # Slots are made in their weights' final layouts.
        with using(policy):
            optimizers.build_provisionally(optimizer, model.trainable_variables)
    if policy is not None:
        placing.settle(model, policy)
    subjects = inventory(model, include_optimizer=include_optimizer)
    return {subject.key: subject.variable for subject in subjects}
