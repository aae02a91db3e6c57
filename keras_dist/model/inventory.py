"""Listing a model's variables, each with the key that layout rules are matched against."""

import contextlib
import weakref
from collections.abc import Iterator

import keras

from keras_dist import compat
from keras_dist.model import optimizers
from keras_dist.model.policy import VariableInfo
from keras_dist.model.records import Role, SlotLink, ensure_record, layer_record, variable_record


def check_is_layer(model: keras.Model) -> None:
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"Expected a Keras model or layer, but got {type(model).__name__}.")


def every_variable(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables that `inventory` lists, but faster."""
    holders = (model, *optimizers.optimizers_of(model).values(), *compat.metrics_of(model))
    return [variable for holder in holders for variable in holder.variables]


def inventory(model: keras.Model, *, include_optimizer: bool = True) -> list[VariableInfo]:
    """Returns every variable with its key: the layers', then the optimizers', then the metrics'."""
    infos = _Inventory()
    owners = _owners(model)
    for variable in model.variables:
        layer = owners.get(id(variable))
        is_foreign = isinstance(layer, keras.layers.TFSMLayer)  # A SavedModel owns the storage.
        info = infos.add(variable, "foreign" if is_foreign else "weight", variable.path)
        if layer is not None and info.layer is None:
            info.record.layer = weakref.ref(layer)
    for name, optimizer in optimizers.optimizers_of(model).items() if include_optimizer else ():
        _add_optimizer(infos, name, optimizer)
    for metric in compat.metrics_of(model):
        for variable in metric.variables:
            infos.add(variable, "state", f"metrics/{variable.path}").record.role = "state"
    return list(infos.by_id.values())


@contextlib.contextmanager
def with_future_slots(
    model: keras.Model, *, every_optimizer: bool = False
) -> Iterator[list[VariableInfo]]:
    """Yields the inventory as it will be after the first step, without allocating the slots.

    Only the compiled optimizer is built, as only the user knows which weights another will get.
    With `every_optimizer`, each is built for all trainable weights.
    """
    with contextlib.ExitStack() as stack:
        for name, optimizer in optimizers.optimizers_of(model).items():
            if is_built(model) and (every_optimizer or name == "optimizer"):
                weights = model.trainable_variables
                optimizers.name_optimizer(optimizer, name)
                optimizers.unbuild(optimizer, unless_for=weights)
                stack.enter_context(optimizers.built_without_memory(optimizer, weights))
        yield inventory(model)


def is_built(model: keras.Model) -> bool:
    return bool(model.built or (model.weights and all(x.built for x in compat.sublayers(model))))


def output_keys(layer: keras.Layer, parent: str = "") -> list[str]:
    """Returns the `<path>/output` key of a layer and its sublayers, even if not yet called."""
    path = compat.scope_path(layer) or f"{parent}/{layer.name}".lstrip("/")
    inner = (key for sublayer in compat.sublayers(layer) for key in output_keys(sublayer, path))
    return [f"{path}/output", *inner]


class _Inventory:
    def __init__(self) -> None:
        self.by_id: dict[int, VariableInfo] = {}
        self.keys: set[str] = set()

    def add(self, variable: keras.Variable, role: Role, name: str) -> VariableInfo:
        if id(variable) not in self.by_id:
            key, count = name, 1
            while key in self.keys:
                count += 1
                key = f"{name}#{count}"
            self.keys.add(key)
            record = ensure_record(variable, role)
            self.by_id[id(variable)] = VariableInfo(variable, record, key, (name,) * (key != name))
        return self.by_id[id(variable)]


def _owners(model: keras.Model) -> dict[int, keras.Layer]:
    owners: dict[int, keras.Layer] = {}
    for layer in compat.all_layers(model):
        for variable in compat.own_variables(layer):
            owners.setdefault(id(variable), layer)
        for sublayer in compat.sublayers(layer):
            record = layer_record(sublayer)
            record.parent = record.parent or weakref.ref(layer)
    return owners


def _add_optimizer(infos: _Inventory, name: str, optimizer: keras.Optimizer) -> None:
    optimizers.name_optimizer(optimizer, name)
    members = optimizers.with_inner(optimizer)
    for member in reversed(members):
        optimizers.link_slots(member)
    # A wrapper lists its inner optimizers' variables too, so the innermost holder is the owner.
    owners = {id(variable): member for member in members for variable in member.variables}
    for variable in optimizer.variables:
        owner, record = owners[id(variable)], variable_record(variable)
        if record and record.link:
            weight = infos.by_id.get(id(record.link.weight)) or info_of(record.link.weight)
            key, *aliases = slot_names(owner, variable, record.link.name, weight)
            info = infos.add(variable, "slot", key)
            info.weight, info.aliases = weight, (*info.aliases, *aliases)
        else:
            own_name = optimizers.state_name(owner, variable)
            collides = owner is not optimizer and f"{name}/{own_name}" in infos.keys
            key = f"{name}/inner/{own_name}" if collides else f"{name}/{own_name}"
            infos.add(variable, "state", key).record.role = "state"


def slot_names(
    optimizer: keras.Optimizer, slot: keras.Variable, name: str, weight: VariableInfo
) -> list[str]:
    """Returns a slot's key and then its aliases: by its weight's aliases, and Keras's own names."""
    prefix = optimizers.optimizer_key(optimizer)
    ours = [f"{prefix}/{key}/{name}" for key in (weight.key, *weight.aliases)]
    return list(dict.fromkeys([*ours, slot.path, f"{optimizer.name}/{slot.name}"]))


def name_as_slot(info: VariableInfo, optimizer: keras.Optimizer, link: SlotLink) -> None:
    """Sets a slot's key, aliases and weight in `info`, for when its model is not known."""
    info.weight = info_of(link.weight)
    info.key, *aliases = slot_names(optimizer, info.variable, link.name, info.weight)
    info.aliases = tuple(aliases)


def info_of(variable: keras.Variable) -> VariableInfo:
    """Returns a variable's info without its model, with the layout that it was last given."""
    record = ensure_record(variable, "weight")
    key = record.key or variable.path
    aliases = (variable.path,) * (key != variable.path)
    return VariableInfo(variable, record, key, aliases, decision=record.decision)
