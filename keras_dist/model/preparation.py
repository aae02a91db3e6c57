"""Readying a model for a step, and moving it to another distribution."""

from collections.abc import Iterable, Sequence

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.export import export
from keras_dist.model import optimizers, placing
from keras_dist.model.inventory import check_is_layer, every_variable, inventory, is_built
from keras_dist.model.policy import Policy, VariableInfo, active_policy, policy_of
from keras_dist.model.records import layer_record, variable_record

_COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function", "generate_function")


def prepare(model: keras.Model) -> Policy | None:
    """Lays out a model for a step and returns its distribution. Cheap if nothing has changed."""
    record = layer_record(model)
    with record.lock:
        # 1. Slots that were made ahead of time must be for the weights that are trainable now.
        drop_stale_slots(model)

        # 2. Every variable gets its final key, and moves to the layout that goes with it.
        policy = policy_of(model)
        if policy is None or not _is_finalized(model):
            if (policy := remembered_policy(model) or active_policy()) is None:
                return None
            finalize_layouts(model, policy)

        # 3. Steps are compiled for one list of variables. Training needs `compile` anyway.
        groups = (model.trainable_variables, model.non_trainable_variables)
        state = tuple(list(map(id, group)) for group in groups)
        if record.state not in ((), state):
            forget_compiled_functions([model], ("test_function", "predict_function"))
        record.state = state

        # 4. Warn, once, of layouts that could not be applied as asked.
        review(model, policy)
        return policy


def drop_stale_slots(model: keras.Model) -> None:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not optimizers.is_provisional(optimizer):
        return
    if optimizers.unbuild(optimizer, unless_for=model.trainable_variables):
        forget_compiled_functions([model])


def _is_finalized(model: keras.Model) -> bool:
    since = layer_record(model).finalized_at
    records = map(variable_record, every_variable(model))
    return since >= 0 and all(r and r.key and r.moved_at <= since for r in records)


def remembered_policy(model: keras.Model) -> Policy | None:
    """Returns the distribution of the model's weights, or else the one that it was created in."""
    holders: dict[Policy, keras.Variable] = {}
    for weight in model.weights:
        if policy := policy_of(weight):
            holders.setdefault(policy, weight)
    if len({policy.abstract_mesh for policy in holders}) > 1:
        parts = (f"{weight.path!r} on {policy.abstract_mesh}" for policy, weight in holders.items())
        raise ValueError(
            f"The model {model.name!r} has weights on different meshes: {', '.join(parts)}. "
            "Move them to one with keras_dist.distribute(model, distribution)."
        )
    own = policy_of(model)
    return own if own in holders else next(iter(holders), own)


def finalize_layouts(
    model: keras.Model, policy: Policy, *, override: bool = False
) -> list[VariableInfo]:
    """Gives every variable its final key and layout. Errors come before anything moves."""
    infos = inventory(model)
    if any(info.record.key is None for info in infos if info.record.role != "state"):
        layer_record(model).reported = False
    placing.place_all(infos, policy, override=override)
    kept = {info.record.policy for info in infos}
    changed = policy_of(model) is not policy
    for layer in compat.all_layers(model):
        record = layer_record(layer)
        if override or record.policy not in kept or layer is model:
            record.reported &= record.policy is policy
            record.policy = policy
    record = layer_record(model)
    if changed or any(info.record.moved_at > record.finalized_at for info in infos):
        forget_compiled_functions([model])
    record.finalized_at = next(placing.clock)
    return infos


def review(model: keras.Model, policy: Policy) -> None:
    """Warns, once per model, of layouts that the distribution could not apply as asked."""
    record = layer_record(model)
    if not record.reported and is_built(model):
        policy.review(model, inventory(model))
        record.reported = True


def place_late_variables(model: keras.Model, policy: Policy) -> None:
    """Lays out a model that was built after its step function was made, but before it ran."""
    placing.place_all(inventory(model), policy)
    layer_record(model).finalized_at = next(placing.clock)


def lay_out_again(model: keras.Model, policy: Policy, keeping: str) -> None:
    """Reshards to the policy's new layouts and drops compiled functions except `keeping`."""
    place_late_variables(model, policy)
    # A train function that exists by now has not been called, and will plan for itself.
    stale = [name for name in _COMPILED_FUNCTIONS if name not in (keeping, "train_function")]
    forget_compiled_functions([model], stale)


def forget_compiled_functions(
    models: Iterable[keras.Model], names: Sequence[str] = _COMPILED_FUNCTIONS
) -> None:
    for model in models:
        for name in names:
            if vars(model).get(name) is not None:
                setattr(model, name, None)


def sync(model: keras.Model) -> None:
    """Writes the trainer's latest values back to the variables, which lag even after an error."""
    if policy_of(model) and isinstance(model, keras.Model):
        backend().trainer.sync(model)


@export
def distribute(model: keras.Model, distribution: compat.Distribution = None) -> keras.Model:
    """Moves a built model, with its optimizer state and metrics, onto a distribution.

    Values do not change. Variables move one at a time.

    Args:
        model: A model or layer.
        distribution: By default, the current one.

    Returns:
        The same model.

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, name="d1")])
    keras_dist.distribute(model, keras_dist.DataParallel())
    ```
    """
    check_is_layer(model)
    policy = keras.distribution.distribution() if distribution is None else distribution
    if policy is None:
        raise ValueError(
            "There is no distribution to move the model to. Pass one, or call "
            "keras.distribution.set_distribution first."
        )
    if not isinstance(policy, Policy):
        raise TypeError(f"Expected one of keras_dist's distributions, but got {policy!r}.")
    sync(model)
    finalize_layouts(model, policy, override=True)
    forget_compiled_functions(compat.all_layers(model))
    return model
