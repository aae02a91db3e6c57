"""A model's optimizers: which weight each slot belongs to, and building them provisionally."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_dist import compat
from keras_dist.model.records import Tie, VariableRecord, attach, variable_record
from keras_dist.core.derived_specs import DimMap, align_by_size

_UNDO = "_keras_dist_undo_build"
_KEY = "_keras_dist_key"
_AUTOMATIC_NAME = re.compile(r"variable(_\d+)?")


def _optimizers_among(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if isinstance(value, compat.BaseOptimizer):
            yield name, value
        elif isinstance(value, list | tuple | Mapping) and not name.startswith("_self_"):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}/{k}", v) for k, v in items if isinstance(v, compat.BaseOptimizer))


def optimizers_of(model: Any) -> dict[str, Any]:
    """By attribute name, with the compiled one first."""
    found = sorted(_optimizers_among(model), key=lambda pair: (pair[0] != "optimizer", pair[0]))
    distinct: dict[int, tuple[str, Any]] = {}
    for name, optimizer in found:
        distinct.setdefault(id(optimizer), (name, optimizer))
    return dict(distinct.values())


def with_inner(optimizer: Any) -> list[Any]:
    """An optimizer, and those that it wraps."""
    found = [optimizer]
    for known in found:
        for _, inner in _optimizers_among(known):
            if not any(inner is other for other in found):
                found.append(inner)
    return found


def name_optimizer(optimizer: Any, name: str) -> None:
    for member in with_inner(optimizer):
        vars(member)[_KEY] = name


def optimizer_key(optimizer: Any) -> str:
    return vars(optimizer).get(_KEY, "optimizer")


def state_name(optimizer: Any, variable: Any) -> str:
    """A variable's name or, as automatic names depend on what was made before, its attribute's."""
    if not _AUTOMATIC_NAME.fullmatch(variable.name):
        return variable.name
    attributes = (name for name, value in vars(optimizer).items() if value is variable)
    return next(attributes, "variable").strip("_")


def tie_slots(optimizer: Any) -> None:
    """Ties the slots that were not made by `add_variable_from_reference` under our hooks.

    An optimizer finds a weight's slots by the weight's index or key, and so can we.
    """
    weights = compat.optimized_weights(optimizer)
    own = {id(variable) for variable in optimizer.variables}
    for attribute, held in list(vars(optimizer).items()):
        if attribute == "_variables" or attribute.startswith("_self_"):
            continue
        if isinstance(held, dict):
            entries = [held.get(optimizer._var_key(w), held.get(w.path)) for w in weights]
        elif isinstance(held, list | tuple) and len(held) == len(weights):
            entries = list(held)
        else:
            continue
        for weight, entry in zip(weights, entries, strict=True):
            for slot in keras.tree.flatten(entry):
                if id(slot) in own:
                    record = variable_record(slot) or attach(slot, VariableRecord("slot"))
                    if record.tie is None:
                        record.role = "slot"
                        record.tie = _tie(optimizer, attribute, slot, weight)


def _tie(optimizer: Any, attribute: str, slot: Any, weight: Any) -> Tie:
    shape, rank = tuple(slot.shape), len(weight.shape)
    dims: DimMap = align_by_size(shape, tuple(weight.shape))
    if shape == tuple(weight.shape):
        dims = tuple(range(rank))
    if isinstance(optimizer, keras.optimizers.Adafactor) and attribute in ("_r", "_c"):
        last = rank - 2 if attribute == "_r" else rank - 1
        name = "row" if attribute == "_r" else "column"
        return Tie(weight, name, (*range(rank - 2), last) if shape else ())
    prefix = weight.path.replace("/", "_") + "_"
    named = slot.name.startswith(prefix)
    return Tie(weight, slot.name.removeprefix(prefix) if named else attribute.strip("_"), dims)


def _build_reversibly(optimizer: Any, build: Callable[[], None]) -> Callable[[], None]:
    """Builds, and returns what takes back exactly the changes that building made."""
    members = with_inner(optimizer)
    before = [dict(vars(member)) for member in members]
    containers = [
        (held, dict(held.items()) if isinstance(held, dict) else list(held))
        for member, state in zip(members, before, strict=True)
        for held in (*state.values(), *compat.optimizer_registries(member))
        if isinstance(held, list | dict | set)
    ]
    changed: list[list[str]] = []

    def undo() -> None:
        for member, state, names in zip(members, before, changed, strict=True):
            for name in names:
                if name in state:
                    vars(member)[name] = state[name]
                else:
                    vars(member).pop(name, None)
        for held, contents in containers:
            if len(held) != len(contents):
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(contents)

    def note_changes() -> None:
        for member, state in zip(members, before, strict=True):
            now = vars(member).items()
            changed.append([name for name, value in now if state.get(name, undo) is not value])

    try:
        build()
    except BaseException:
        note_changes()
        undo()
        raise
    note_changes()
    return undo


def build_provisionally(optimizer: Any, weights: Sequence[Any]) -> None:
    """Builds an optimizer ahead of its first step, in a way that `unbuild` can take back."""
    vars(optimizer)[_UNDO] = _build_reversibly(optimizer, lambda: optimizer.build(list(weights)))


def is_provisional(optimizer: Any) -> bool:
    return _UNDO in vars(optimizer)


def unbuild(optimizer: Any, unless_for: Sequence[Any] | None = None) -> bool:
    """Takes back a provisional build, unless it has stepped or is for these weights."""
    if not is_provisional(optimizer):
        return False
    built_for = compat.optimized_weights(optimizer)
    if unless_for is not None and list(map(id, unless_for)) == list(map(id, built_for)):
        return False
    undo = vars(optimizer).pop(_UNDO)
    if any(int(member._iterations.numpy()) for member in with_inner(optimizer)):
        return False
    undo()
    return True


@contextlib.contextmanager
def built_without_memory(optimizer: Any, weights: Sequence[Any]) -> Iterator[None]:
    """For its duration, an unbuilt optimizer has slots that hold no values."""

    def deferred(add_variable: Callable[..., Any]) -> Callable[..., Any]:
        def add(*args: Any, **kwargs: Any) -> Any:
            with keras.StatelessScope(initialize_variables=False):
                add_variable(*args, **kwargs)
            return compat.uninitialized_variables().pop()

        return add

    def build() -> None:
        for member in with_inner(optimizer):
            vars(member)["add_variable"] = deferred(member.add_variable)
            vars(member)["assign"] = lambda variable, value: None
        optimizer.build(list(weights))

    undo = None if optimizer.built else _build_reversibly(optimizer, build)
    try:
        yield
    finally:
        if undo:
            undo()
