"""Putting a model's variables where its distribution says."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.layout import optimizers
from keras_dist.layout.dry import is_dry_run, is_stand_in
from keras_dist.model.inventory import (
    check_is_layer,
    every_variable,
    inventory,
    is_built,
    lone_subject,
)
from keras_dist.model.policy import Policy, Subject, active_policy
from keras_dist.model.records import Choice, layer_record, policy_of, variable_record
from keras_dist.sharding.tensor_layout import TensorLayout, placement_of
from keras_dist.core.export import export
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import to_public

_clock = itertools.count(1)
_COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function", "generate_function")


class _PlacedLayout(TensorLayout):
    """Where a variable lies in this process. Its pickle is an ordinary variable's."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __repr__(self) -> str:
        return repr(TensorLayout(self.axes, self.device_mesh))


def remembered_policy(model: Any) -> Policy | None:
    """The distribution that a model's weights have or, with none placed, that it was made in."""
    holders: dict[Policy, Any] = {}
    for weight in model.weights:
        if policy := policy_of(weight):
            holders.setdefault(policy, weight)
    if len({policy.grid for policy in holders}) > 1:
        parts = (f"{weight.path!r} on {policy.grid}" for policy, weight in holders.items())
        raise ValueError(
            f"The model {model.name!r} has weights on different meshes: {', '.join(parts)}. "
            "Move them to one with keras_dist.distribute(model, distribution)."
        )
    own = policy_of(model)
    return own if own in holders else next(iter(holders), own)


def decide(subjects: Sequence[Subject], policy: Policy, *, override: bool = False) -> list[Policy]:
    """Makes every subject's choice and moves nothing. Returns whose choice each one is."""
    by_id = {id(subject.variable): subject for subject in subjects}

    def owner(subject: Subject) -> Policy:
        if override or subject.record.role == "state":
            return policy
        return (subject.weight or subject).record.policy or policy

    def decided(variable: Any) -> Subject:
        subject = by_id.get(id(variable)) or lone_subject(variable)
        if subject.choice is None:
            subject.choice = owner(subject).choose(subject, decided)
        return subject

    return [owner(decided(subject.variable)) for subject in subjects]


def install(
    variable: Any, policy: Policy, choice: Choice, make: Callable[[Placement], Any]
) -> None:
    """Gives a variable new storage. If `make` fails, the variable is as it was."""
    to = Placement(policy.grid, choice.spec)
    is_new_and_dry = is_dry_run() and vars(variable).get("_value") is None
    stands_in = is_new_and_dry or is_stand_in(variable)
    backend().store(variable, backend().stand_in(variable, to) if stands_in else make(to))
    _note(variable, policy, choice)


def _note(variable: Any, policy: Policy, choice: Choice) -> None:
    record = lone_subject(variable).record
    record.reported &= record.policy is policy
    record.policy, record.choice = policy, choice
    # Keras lays out whatever is assigned to a variable by this attribute.
    variable._layout = _PlacedLayout(to_public(choice.spec), policy.device_mesh)


def place_all(subjects: Sequence[Subject], policy: Policy, *, override: bool = False) -> None:
    owners = decide(subjects, policy, override=override)
    for subject, owner in zip(subjects, owners, strict=True):
        variable, choice = subject.variable, subject.choice
        value = backend().stored_value(variable)
        if choice is None or value is None:
            continue
        if subject.record.role == "foreign":
            subject.record.policy = owner
        elif placement_of(variable) == Placement(owner.grid, choice.spec):
            _note(variable, owner, choice)
        else:
            install(variable, owner, choice, lambda to, value=value: backend().place(value, to))  # type: ignore[misc]
            subject.record.moved_at = next(_clock)
        subject.record.key = subject.key


def settle(model: Any, policy: Policy, *, override: bool = False) -> list[Subject]:
    """Gives every variable its final key and layout. Errors come before anything moves."""
    subjects = inventory(model)
    if any(subject.record.key is None for subject in subjects if subject.record.role != "state"):
        layer_record(model).reported = False
    place_all(subjects, policy, override=override)
    kept = {subject.record.policy for subject in subjects}
    changed = policy_of(model) is not policy
    for layer in compat.all_layers(model):
        record = layer_record(layer)
        if override or record.policy not in kept or layer is model:
            record.reported &= record.policy is policy
            record.policy = policy
    record = layer_record(model)
    if changed or any(subject.record.moved_at > record.settled_at for subject in subjects):
        forget_compiled_functions([model])
    record.settled_at = next(_clock)
    return subjects


def place_late_variables(model: Any, policy: Policy) -> None:
    """Settles a model that was built after its step function was made, but before it ran."""
    place_all(inventory(model), policy)
    layer_record(model).settled_at = next(_clock)


def lay_out_again(model: Any, policy: Policy, keeping: str) -> None:
    """Follows new choices of the policy, from inside the step function that `keeping` names."""
    place_late_variables(model, policy)
    # A train function that exists by now has not been called, and will plan for itself.
    stale = [name for name in _COMPILED_FUNCTIONS if name not in (keeping, "train_function")]
    forget_compiled_functions([model], stale)


def forget_compiled_functions(
    models: Iterable[Any], names: Sequence[str] = _COMPILED_FUNCTIONS
) -> None:
    for model in models:
        for name in names:
            if vars(model).get(name) is not None:
                setattr(model, name, None)


def _is_settled(model: Any) -> bool:
    since = layer_record(model).settled_at
    records = map(variable_record, every_variable(model))
    return since >= 0 and all(r and r.key and r.moved_at <= since for r in records)


def sync(model: Any) -> None:
    """JAX's trainer holds the newest values apart from the variables, even after an error."""
    if policy_of(model) and hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def rebuild_stale_optimizer(model: Any) -> None:
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not optimizers.is_provisional(optimizer):
        return
    if optimizers.unbuild(optimizer, unless_for=model.trainable_variables):
        forget_compiled_functions([model])


def prepare(model: Any) -> Policy | None:
    """Readies a model for a step, and returns its distribution."""
    with layer_record(model).lock:
        return _prepare(model)


def _prepare(model: Any) -> Policy | None:
    rebuild_stale_optimizer(model)
    policy = policy_of(model)
    if policy is None or not _is_settled(model):
        policy = remembered_policy(model) or active_policy()
        if policy is None:
            return None
        settle(model, policy)
    # These steps are compiled for one list of variables. Training needs `compile` anyway.
    record = layer_record(model)
    groups = (model.trainable_variables, model.non_trainable_variables)
    state = tuple(list(map(id, group)) for group in groups)
    if record.state not in ((), state):
        forget_compiled_functions([model], ("test_function", "predict_function"))
    record.state = state
    review(model, policy)
    return policy


def review(model: Any, policy: Policy) -> None:
    """Reports once what the distribution could not do as asked."""
    record = layer_record(model)
    if not record.reported and is_built(model):
        policy.review(model, inventory(model))
        record.reported = True


@export
def distribute(model: Any, distribution: Any = None) -> Any:
    """Moves a built model, with its optimizer state and metrics, onto a distribution.

    Values do not change. Variables move one at a time.

    Args:
        model: A model or layer.
        distribution: By default, the current one.

    Returns:
        The same model.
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
    settle(model, policy, override=True)
    forget_compiled_functions(compat.all_layers(model))
    return model
