"""The collectives that take a tensor from one layout to another."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_dist.core.mesh import Mesh
from keras_dist.core.resharding import common_prefix
from keras_dist.core.spec import Axes, Spec, replace, used_axes
from keras_dist.core.types import Size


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
    """What shrinks the shards comes first, and what grows them last."""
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
    """Senders and receivers, counted along `before`, when a dimension's axes change their order."""
    members = range(mesh.count(before))
    return tuple((mesh.shard_index(mesh.holder(0, before, to), after), to) for to in members)
