"""The collectives that take a tensor from one layout to another.

`route` finds them. The TensorFlow partitioner runs a route, and the planner prices the routes of
single axes, which `STEPS` tabulates. A mesh axis's "state" for a tensor is the number of the
dimension that it shards, `REPLICATED_AXIS`, or `PARTIAL` if its devices hold partial sums.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, replace, used_axes
from keras_dist.core.types import Size

REPLICATED_AXIS, PARTIAL = -1, -2


class Reshard(enum.IntEnum):
    NOTHING = 0
    SLICE = 1
    """Each device keeps a part of what it has, so nothing is sent."""
    ALL_GATHER = 2
    ALL_TO_ALL = 3
    REDUCE_SCATTER = 4
    ALL_REDUCE = 5


class Move(NamedTuple):
    kind: str
    """"slice", which sends nothing, or a kind of `Exchange`."""
    axes: Axes
    spec: Spec
    """The tensor's layout afterwards."""
    split_dim: int | None = None
    concat_dim: int | None = None


def route(
    mesh: Mesh, shape: Sequence[Size], have: Spec, want: Spec, partial: Axes = ()
) -> list[Move]:
    """Returns the moves from `have` to `want`, with those that shrink the shards first."""
    moves: list[Move] = []
    have, want = mesh.without_unit_axes(have), mesh.without_unit_axes(want)
    (partial,) = mesh.without_unit_axes((partial,))
    while have != want or partial:
        move = next(_useful_moves(mesh, shape, have, want, partial))
        have, partial = move.spec, tuple(name for name in partial if name not in move.axes)
        moves.append(move)
    return moves


def _useful_moves(
    mesh: Mesh, shape: Sequence[Size], have: Spec, want: Spec, partial: Axes
) -> Iterator[Move]:
    def additions(is_eligible: Callable[[str], bool]) -> Iterator[tuple[int, Axes]]:
        for dim, size in enumerate(shape):
            missing = (name for name in want[dim] if name not in have[dim])
            axes = tuple(itertools.takewhile(is_eligible, missing))
            if axes and (size or 0) % mesh.count(have[dim] + axes) == 0:
                yield dim, axes

    def with_added(spec: Spec, dim: int, axes: Axes) -> Spec:
        return replace(spec, dim, spec[dim] + axes)

    for dim, axes in additions(lambda name: name not in (*used_axes(have), *partial)):
        yield Move("slice", axes, with_added(have, dim, axes), dim)
    for dim, axes in additions(partial.__contains__):
        yield Move("reduce_scatter", axes, with_added(have, dim, axes), dim)
    if partial:
        yield Move("all_reduce", partial, have)
    for source, own in enumerate(have):
        for dim, axes in additions(own.__contains__):
            rest = tuple(name for name in own if name not in axes)
            if own == rest + axes:
                spec = with_added(replace(have, source, rest), dim, axes)
                yield Move("all_to_all", axes, spec, dim, source)
            else:
                yield Move("permute", own, replace(have, source, rest + axes))
    for dim, own in enumerate(have):
        kept = tuple(name for name in want[dim] if name in own)
        if len(kept) == len(want[dim]) and own[: len(kept)] != kept:
            rest = tuple(name for name in own if name not in kept)
            yield Move("permute", own, replace(have, dim, kept + rest))
    for dim, own in enumerate(have):
        kept = common_prefix([own, want[dim]])
        if own != kept:
            yield Move("all_gather", own[len(kept) :], replace(have, dim, kept), None, dim)


def permutation(mesh: Mesh, before: Axes, after: Axes) -> tuple[tuple[int, int], ...]:
    """Returns the (sender, receiver) pairs, indexed along `before`, that reorder the axes."""
    members = range(mesh.count(before))
    return tuple((mesh.shard_index(mesh.holder(0, before, to), after), to) for to in members)


def common_prefix(options: Sequence[Axes]) -> Axes:
    shared = options[0]
    for axes in options[1:]:
        while axes[: len(shared)] != shared:
            shared = shared[:-1]
    return shared


@functools.cache
def _step(have: int, want: int) -> Reshard:
    """Returns the move for a matrix on a one-axis mesh. Making partial sums needs an all-gather."""
    old, new = (tuple(("x",) * (state == dim) for dim in range(2)) for state in (have, want))
    if want == PARTIAL:
        return Reshard.ALL_GATHER
    (move,) = route(Mesh((2,), ("x",), (0, 1)), (2, 2), old, new, ("x",) * (have == PARTIAL))
    return Reshard[move.kind.upper()]


def step_between(have: int, want: int) -> Reshard:
    """Returns the one move that changes an axis's state."""
    return Reshard.NOTHING if have == want else _step(min(have, 0), 1 if want >= 0 else want)


_STATES = [*range(64), PARTIAL, REPLICATED_AXIS]
STEPS = np.array([[step_between(have, want) for want in _STATES] for have in _STATES], np.int8)
"""A table of `step_between`, for arrays of states: `STEPS[have, want]`."""


def state_of(axis: str, spec: Spec) -> int:
    return next((dim for dim, axes in enumerate(spec) if axis in axes), REPLICATED_AXIS)


def gathered_dims(have: Spec, want: Spec) -> list[int]:
    """Returns the dimensions that are all-gathered to get from `have` to `want`."""
    return [
        dim
        for dim, axes in enumerate(have)
        if any(step_between(dim, state_of(axis, want)) is Reshard.ALL_GATHER for axis in axes)
    ]


def share_received(mesh: Mesh, have: Spec, want: Spec) -> float:
    """Returns the share of its new shard that a device must receive from others."""
    pairs = zip(have, want, strict=True)
    return 1 - math.prod(1 / mesh.count(a[len(common_prefix([a, b])) :]) for a, b in pairs)
