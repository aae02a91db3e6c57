"""The steps that take a tensor from one layout to another, one for each mesh axis.

An axis is in one of three states for a tensor: it shards the dimension of that number, the tensor
is replicated along it, or its devices hold partial results that have yet to be reduced.
"""

import enum
import math
from collections.abc import Sequence

import numpy as np

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec

REPLICATED_AXIS, PARTIAL = -1, -2


class Reshard(enum.IntEnum):
    NOTHING = 0
    SLICE = 1
    """Each device keeps a part of what it has, so nothing is sent."""
    ALL_GATHER = 2
    ALL_TO_ALL = 3
    REDUCE_SCATTER = 4
    ALL_REDUCE = 5


def step_between(have: int, want: int) -> Reshard:
    """The step that changes one axis's state."""
    if have == want:
        return Reshard.NOTHING
    if have == PARTIAL:
        return Reshard.REDUCE_SCATTER if want >= 0 else Reshard.ALL_REDUCE
    if have == REPLICATED_AXIS:
        return Reshard.SLICE if want >= 0 else Reshard.ALL_GATHER
    return Reshard.ALL_TO_ALL if want >= 0 else Reshard.ALL_GATHER


_STATES = [*range(64), PARTIAL, REPLICATED_AXIS]
STEPS = np.array([[step_between(have, want) for want in _STATES] for have in _STATES], np.int8)
"""`step_between` for arrays of states: `STEPS[have, want]`."""


def state_of(axis: str, spec: Spec) -> int:
    return next((dim for dim, axes in enumerate(spec) if axis in axes), REPLICATED_AXIS)


def gathered_dims(have: Spec, want: Spec) -> list[int]:
    """The dimensions along which a tensor is all-gathered on its way to `want`."""
    return [
        dim
        for dim, axes in enumerate(have)
        if any(step_between(dim, state_of(axis, want)) is Reshard.ALL_GATHER for axis in axes)
    ]


def share_received(mesh: Mesh, have: Spec, want: Spec) -> float:
    """How much of its new shard a device lacks."""
    pairs = zip(have, want, strict=True)
    return 1 - math.prod(1 / mesh.count(a[len(common_prefix([a, b])) :]) for a, b in pairs)


def common_prefix(options: Sequence[Axes]) -> Axes:
    shared = options[0]
    for axes in options[1:]:
        while axes[: len(shared)] != shared:
            shared = shared[:-1]
    return shared
