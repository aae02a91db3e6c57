"""Orbax checkpoints of models whose variables repeat a path, or are numbered differently."""

import contextlib
import warnings
from types import SimpleNamespace
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import is_first_process, spans_processes
from keras_dist.checkpoint import orbax_for_keras
from keras_dist.checkpoint.state_names import made_unique, match_slots, match_weights
from keras_dist.cluster import meetings
from keras_dist.core.formatting import bullet_list
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import optimizers
from keras_dist.model.inventory import is_built
from keras_dist.model.placing import is_read_on_host
from keras_dist.model.policy import active_policy, policy_of
from keras_dist.model.sizes import is_offloaded

_WEIGHTS = ("trainable_variables", "non_trainable_variables")
_SLOTS, _METRICS = "optimizer_variables", "metrics_variables"


def build_optimizer_for(model: keras.Model) -> None:
    """Builds an unbuilt optimizer before a load, since Keras would otherwise skip its slots."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built and is_built(model):
        optimizers.build_provisionally(optimizer, model.trainable_variables)


def _variables(model: keras.Model) -> dict[tuple[str, str], Nested]:
    """Returns the variables by group and name. A repeated path gets the suffix `#2`, `#3`, ..."""
    groups = {name: getattr(model, name) for name in (*_WEIGHTS, _METRICS)}
    groups[_SLOTS] = getattr(getattr(model, "optimizer", None), "variables", [])
    weights = model.variables
    names = dict(zip(map(id, weights), made_unique(v.path for v in weights), strict=True))
    return {
        (group, names.get(id(variable), name)): variable
        for group, own in groups.items()
        for variable, name in zip(own, made_unique(v.path for v in own), strict=True)
    }


def get_state_tree(
    original: Function, model: keras.Model, value_format: str = "backend_tensor"
) -> Nested:
    if policy_of(model) is None:
        return original(model, value_format)
    named: dict[str, list[Nested]] = {group: [] for group in (*_WEIGHTS, _SLOTS, _METRICS)}
    for (group, name), variable in _variables(model).items():
        stored = compat.stored_value(variable)
        if is_offloaded(variable) and stored.shape == variable.shape:
            value = stored
        else:  # Without its padding, a tensor could only be whole on each device.
            value = variable.numpy() if is_read_on_host(variable) else variable.value
        named[group].append(SimpleNamespace(path=name, value=value, numpy=variable.numpy))
    nest = compat.ModelView(model).nested_state
    return {group: nest(own, value_format) for group, own in named.items()}


def _flat(tree: dict[str, Nested]) -> dict[tuple[str, str], Nested]:
    def leaves(node: Nested, prefix: str) -> Any:
        for name, value in node.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{name}/")
            else:
                yield prefix + name, value

    return {(group, name): x for group in tree for name, x in leaves(tree[group] or {}, "")}


def _match(saved: Nested, own: Nested) -> dict[tuple[str, str], tuple[str, str]]:
    """Maps saved keys to the model's. A weight frozen since the save is found in its new group."""

    def keys(tree: Nested, *groups: str) -> dict[str, tuple[str, str]]:
        return {key[1]: key for key in tree if key[0] in groups}

    found: dict[tuple[str, str], tuple[str, str]] = {}
    weights: dict[str, str] = {}
    for groups in (_WEIGHTS, (_SLOTS,), (_METRICS,)):
        old, new = keys(saved, *groups), keys(own, *groups)
        if groups == (_SLOTS,):
            names = match_slots(list(old), list(new), weights)
        else:
            names = match_weights(list(old), list(new))
        weights = weights or names
        found |= {old[a]: new[b] for a, b in names.items()}
    return found


def _shape(x: Tensor) -> tuple[int, ...]:
    return tuple(getattr(x, "shape", ()))


def what_to_read(original: Function, checkpoint_path: Any, ref_state: Nested = None) -> Nested:
    policy, path = active_policy(), checkpoint_path
    if policy is None or ref_state is None:
        return original(path, ref_state)
    tree = compat.orbax_contents(path)
    if tree is None:
        raise ValueError(
            f"The checkpoint {str(path)!r} is truncated or damaged, so the model is left as it "
            "was. Load an earlier one, by the path of its numbered folder."
        )
    saved, own = _flat(tree), _flat(ref_state)
    names = _match(saved, own)
    fitting = {old: new for old, new in names.items() if _shape(saved[old]) == _shape(own[new])}
    faults = []
    for old in saved:
        if old[0] in _WEIGHTS and old not in fitting:
            fault = f"has shape {_shape(own[names[old]])}" if old in names else "is not"
            faults.append(f"{old[1]!r} of shape {_shape(saved[old])} {fault} in the model")
    found = set(names.values())
    faults += [f"{key[1]!r} is not in it" for key in own if key[0] in _WEIGHTS and key not in found]
    if faults:
        raise ValueError(
            f"The checkpoint {str(path)!r} does not fit the model, which is left as it was:"
            f"{bullet_list(faults)}Build the model as it was when the checkpoint was written."
        )
    skipped = [old[1] for old in saved if old[0] == _SLOTS and old not in fitting]
    if skipped and any(key[0] == _SLOTS for key in own):
        warnings.warn(
            f"The optimizer has no place for {len(skipped)} saved variables, such as "
            f"{skipped[0]!r}. Compile the model with the optimizer that it was saved with.",
            stacklevel=2,
        )
    if not backend().traits.has_orbax_shards:
        return original(path, ref_state)

    def target(node: Nested, group: str, name: str) -> Nested:
        if isinstance(node, dict):
            return {key: target(x, group, f"{name}/{key}".lstrip("/")) for key, x in node.items()}
        if (group, name) not in fitting:  # Such as the slots, for a model that only predicts.
            return compat.orbax_module().PLACEHOLDER
        return backend().arrays.described(node.shape, node.dtype, own[fitting[group, name]])

    return {group: node and target(node, group, "") for group, node in tree.items()}


def set_state_tree(original: Function, model: keras.Model, state_tree: Nested) -> None:
    if policy_of(model) is None or not set(state_tree) <= {*_WEIGHTS, _SLOTS, _METRICS}:
        return original(model, state_tree)
    saved, own = _flat(state_tree), _variables(model)
    names = _match(saved, own)
    if not {key for key in own if key[0] in _WEIGHTS} <= set(names.values()):
        names = {key: key for key in saved if key in own}  # A part of the state, by exact names.
    for old, new in names.items():
        was_read = saved[old] is not ...
        if old[0] in _WEIGHTS or (was_read and _shape(saved[old]) == _shape(own[new])):
            own[new].assign(saved[old])
    return None


def save_once(
    original: Function, callback: keras.callbacks.Callback, /, step: int, logs: Nested = None
) -> None:
    """Saves a checkpoint. If Orbax cannot save shards, all processes all-gather and one writes."""
    policy = policy_of(callback.model)
    if policy is None:
        return original(callback, step, logs)
    is_alone = spans_processes(policy.abstract_mesh) and not backend().traits.has_orbax_shards
    with meetings.together("saving a checkpoint") if is_alone else contextlib.nullcontext():
        if is_alone and not is_first_process():
            callback.model.get_state_tree("numpy_array")
            return None
        with orbax_for_keras.saving(callback, step):
            return original(callback, step, logs)
