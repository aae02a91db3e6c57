"""A model's optimizers: which weight each slot belongs to, and building them provisionally."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras

from keras_dist import compat
from keras_dist.core.derived_specs import DimMap, align_by_size
from keras_dist.core.types import Function
from keras_dist.model.records import SlotLink, ensure_record

_UNDO = "_keras_dist_undo_build"
_KEY = "_keras_dist_key"
_AUTOMATIC_NAME = re.compile(r"variable(_\d+)?")


def _optimizers_among(owner: object) -> Iterator[tuple[str, keras.Optimizer]]:
    for name, value in list(vars(owner).items()):
        if isinstance(value, compat.BaseOptimizer):
            yield name, value
        elif isinstance(value, list | tuple | Mapping) and not name.startswith("_self_"):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}/{k}", v) for k, v in items if isinstance(v, compat.BaseOptimizer))


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """Returns a model's optimizers by attribute name, with the compiled one first."""
    found = sorted(_optimizers_among(model), key=lambda pair: (pair[0] != "optimizer", pair[0]))
    distinct: dict[int, tuple[str, keras.Optimizer]] = {}
    for name, optimizer in found:
        distinct.setdefault(id(optimizer), (name, optimizer))
    return dict(distinct.values())


def with_inner(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    found = [optimizer]
    for known in found:
        for _, inner in _optimizers_among(known):
            if not any(inner is other for other in found):
                found.append(inner)
    return found


def name_optimizer(optimizer: keras.Optimizer, name: str) -> None:
    for member in with_inner(optimizer):
        vars(member)[_KEY] = name


def optimizer_key(optimizer: keras.Optimizer) -> str:
    return vars(optimizer).get(_KEY, "optimizer")


def state_name(optimizer: keras.Optimizer, variable: keras.Variable) -> str:
    """Returns a state variable's name, or its attribute's if Keras numbered it automatically."""
    if not _AUTOMATIC_NAME.fullmatch(variable.name):
        return variable.name
    attributes = (name for name, value in vars(optimizer).items() if value is variable)
    return next(attributes, "variable").strip("_")


def link_slots(optimizer: keras.Optimizer) -> None:
    """Links the slots that were not made by `add_variable_from_reference` under our patches.

    An optimizer finds a weight's slots by the weight's index or key, and so can we.
    """
    weights = compat.optimized_weights(optimizer)
    key_of = compat.OptimizerView(optimizer).key_of
    own = {id(variable) for variable in optimizer.variables}
    for attribute, held in list(vars(optimizer).items()):
        if attribute == compat.OPTIMIZER_VARIABLES or attribute.startswith("_self_"):
            continue
        if isinstance(held, dict):
            entries = [held.get(key_of(w), held.get(w.path)) for w in weights]
        elif isinstance(held, list | tuple) and len(held) == len(weights):
            entries = list(held)
        else:
            continue
        for weight, entry in zip(weights, entries, strict=True):
            for slot in keras.tree.flatten(entry):
                record = ensure_record(slot, "slot") if id(slot) in own else None
                if record and record.link is None:
                    record.role, record.link = "slot", _link(optimizer, attribute, slot, weight)


def _link(
    optimizer: keras.Optimizer, attribute: str, slot: keras.Variable, weight: keras.Variable
) -> SlotLink:
    shape, rank = tuple(slot.shape), len(weight.shape)
    dims: DimMap = align_by_size(shape, tuple(weight.shape))
    if shape == tuple(weight.shape):
        dims = tuple(range(rank))
    if isinstance(optimizer, keras.optimizers.Adafactor) and attribute in compat.ADAFACTOR_SLOTS:
        name = compat.ADAFACTOR_SLOTS[attribute]
        last = rank - 2 if name == "row" else rank - 1
        return SlotLink(weight, name, (*range(rank - 2), last) if shape else ())
    prefix = weight.path.replace("/", "_") + "_"
    named = slot.name.startswith(prefix)
    return SlotLink(weight, slot.name.removeprefix(prefix) if named else attribute.strip("_"), dims)


def _build_reversibly(optimizer: keras.Optimizer, build: Callable[[], None]) -> Callable[[], None]:
    """Calls `build`, and returns a function that undoes exactly its changes to the optimizer."""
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

    with contextlib.ExitStack() as on_error:
        on_error.callback(undo)
        try:
            build()
        finally:
            for member, state in zip(members, before, strict=True):
                now = vars(member).items()
                changed.append([name for name, value in now if state.get(name, undo) is not value])
        on_error.pop_all()
    return undo


def build_provisionally(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> None:
    """Builds an optimizer ahead of its first step, in a way that `unbuild` can take back."""
    vars(optimizer)[_UNDO] = _build_reversibly(optimizer, lambda: optimizer.build(list(weights)))


def is_provisional(optimizer: keras.Optimizer) -> bool:
    return _UNDO in vars(optimizer)


def unbuild(optimizer: keras.Optimizer, unless_for: Sequence[keras.Variable] | None = None) -> bool:
    """Undoes a provisional build, unless it has stepped or is for `unless_for`. True if undone."""
    if not is_provisional(optimizer):
        return False
    built_for = compat.optimized_weights(optimizer)
    if unless_for is not None and list(map(id, unless_for)) == list(map(id, built_for)):
        return False
    undo = vars(optimizer).pop(_UNDO)
    if any(int(compat.OptimizerView(x).iterations.numpy()) for x in with_inner(optimizer)):
        return False
    undo()
    return True


@contextlib.contextmanager
def built_without_memory(
    optimizer: keras.Optimizer, weights: Sequence[keras.Variable]
) -> Iterator[None]:
    """Temporarily builds an unbuilt optimizer, with slots that are never allocated."""

    def deferred(add_variable: Function) -> Function:
        def add(*args: object, **kwargs: object) -> keras.Variable:
            with keras.StatelessScope(initialize_variables=False):
                add_variable(*args, **kwargs)
            return compat.uninitialized_variables().pop()

        return add

    def build() -> None:
        for member in with_inner(optimizer):
            vars(member)["add_variable"] = deferred(member.add_variable)
            vars(member)["assign"] = lambda variable, value: None
        optimizer.build(list(weights))

    with contextlib.ExitStack() as stack:
        if not optimizer.built:
            stack.callback(_build_reversibly(optimizer, build))
        yield
