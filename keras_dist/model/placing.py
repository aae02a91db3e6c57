"""Deciding the layouts of a model's variables, and resharding the variables to them."""

import functools
import itertools
from collections.abc import Callable, Sequence

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.scopes import is_dry_run, is_stand_in
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import to_public
from keras_dist.core.types import Tensor
from keras_dist.model import host_memory
from keras_dist.model.inventory import info_of
from keras_dist.model.policy import Policy, VariableInfo
from keras_dist.model.records import LayoutDecision
from keras_dist.model.sizes import is_offloaded, shard_bytes
from keras_dist.sharding.tensor_layout import TensorLayout, placement_of

clock = itertools.count(1)
"""A logical clock, to tell whether a variable has moved since its model was last laid out."""


class _PlacedLayout(TensorLayout):
    """The layout of a placed variable. It pickles as None, so pickled variables have no layout."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __repr__(self) -> str:
        return repr(TensorLayout(self.axes, self.device_mesh))


def decide(
    infos: Sequence[VariableInfo], policy: Policy, *, override: bool = False
) -> list[Policy]:
    """Sets each info's layout decision, moving nothing. Returns the policy that owns each."""
    by_id = {id(info.variable): info for info in infos}

    def owner(info: VariableInfo) -> Policy:
        if override or info.record.role == "state":
            return policy
        return (info.weight or info).record.policy or policy

    def decided(variable: keras.Variable) -> VariableInfo:
        info = by_id.get(id(variable)) or info_of(variable)
        if info.decision is None:
            info.decision = owner(info).choose(info, decided)
        return info

    return [owner(decided(info.variable)) for info in infos]


def install(
    variable: keras.Variable,
    policy: Policy,
    decision: LayoutDecision,
    make: Callable[[Placement], Tensor],
) -> None:
    """Gives a variable new storage. If `make` fails, the variable is as it was."""
    to = Placement(policy.abstract_mesh, decision.spec)
    is_new_and_dry = is_dry_run() and compat.stored_value(variable) is None
    stands_in = is_new_and_dry or is_stand_in(variable)
    arrays = backend().arrays
    if _offloads(variable, policy):
        host_memory.check_room(policy, shard_bytes(variable, to), f"the slot {variable.path!r}")
    value = arrays.stand_in(variable, to) if stands_in else make(to)
    arrays.store(variable, arrays.to_host_memory(value) if _offloads(variable, policy) else value)
    _note(variable, policy, decision)


def _offloads(variable: keras.Variable, policy: Policy) -> bool:
    return bool(policy.offload and variable.shape) and info_of(variable).record.role == "slot"


def _note(variable: keras.Variable, policy: Policy, decision: LayoutDecision) -> None:
    record = info_of(variable).record
    record.reported &= record.policy is policy
    record.policy, record.decision = policy, decision
    layout = _PlacedLayout(to_public(decision.spec), policy.device_mesh)
    compat.VariableView(variable).layout = layout


def is_read_on_host(variable: keras.Variable) -> bool:
    """Whether reading the variable would now read real storage that is padded or offloaded."""
    placement = placement_of(variable)
    if placement is None or not (
        is_offloaded(variable) or placement.mesh.pads(variable.shape, placement.spec)
    ):
        return False
    return not is_stand_in(variable) and compat.value_in_stateless_scope(variable) is None


def _moved(variable: keras.Variable, to: Placement) -> Tensor:
    arrays, value = backend().arrays, compat.stored_value(variable)
    return arrays.place(
        arrays.unpadded_on_host(variable) if is_read_on_host(variable) else value, to
    )


def place_all(infos: Sequence[VariableInfo], policy: Policy, *, override: bool = False) -> None:
    owners = decide(infos, policy, override=override)
    for info, owner in zip(infos, owners, strict=True):
        variable, decision = info.variable, info.decision
        if decision is None or compat.stored_value(variable) is None:
            continue
        is_in_place = placement_of(variable) == Placement(owner.abstract_mesh, decision.spec)
        if info.record.role == "foreign":
            info.record.policy = owner
        elif is_in_place and is_offloaded(variable) == _offloads(variable, owner):
            _note(variable, owner, decision)
        else:
            install(variable, owner, decision, functools.partial(_moved, variable))
            info.record.moved_at = next(clock)
        info.record.key = info.key
