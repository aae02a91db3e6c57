"""How an op may be sharded, written like an einsum: dimensions that split together share a factor.

The planner chooses among the splits that a rule allows, and the TensorFlow partitioner runs them.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from keras_dist.core.spec import Axes, Spec

Factor: TypeAlias = Hashable
Dims: TypeAlias = Sequence[Factor | None]
"""A factor for each dimension. None keeps the dimension replicated."""
Split: TypeAlias = Mapping[Factor, Axes]
"""The mesh axes that shard each factor."""
TERMS: Factor = object()
"""The factor of an axis along which an op takes partial sums. A result may stack them along it."""


@dataclass
class Rule:
    inputs: Sequence[Dims]
    outputs: Sequence[Dims]
    reducer: str | None = None
    """The op that combines partial results. Without one, only the outputs' factors may split."""
    linear: bool = field(default=False, kw_only=True)
    """Whether the op is linear, so that partial sums may pass through it."""

    @property
    def key(self) -> Hashable:
        """A value that is equal for rules that allow the same splits."""
        dims = (tuple(map(tuple, side)) for side in (self.inputs, self.outputs))
        return (*dims, bool(self.reducer), self.linear)


def same_dims(rank: int, inputs: int = 1) -> Rule:
    dims = tuple(range(rank))
    return Rule((dims,) * inputs, (dims,))


def reshape_rule(before: Sequence[int], after: Sequence[int]) -> Rule:
    """Returns a reshape's rule, in which dimensions that start at the same offset share a factor.

    Of dimensions that are merged or split, only the major one has contiguous shards.
    """

    def starts(shape: Sequence[int]) -> list[int | None]:
        return [math.prod(shape[:dim]) if size > 1 else None for dim, size in enumerate(shape)]

    ends = starts(before), starts(after)
    shared = set(ends[0]) & set(ends[1]) if math.prod(before) else set()
    inputs, outputs = (tuple(start if start in shared else None for start in end) for end in ends)
    return Rule((inputs,), (outputs,))


def all_but(rank: int, *unsharded: int) -> list[Factor | None]:
    """Returns a factor for each dimension but the `unsharded`, which may count from the end."""
    excluded = {int(dim) % rank for dim in unsharded} if rank else set()
    return [None if dim in excluded else dim for dim in range(rank)]


def spec_under(split: Split, dims: Dims) -> Spec:
    return tuple(split.get(factor, ()) for factor in dims)


def axes_of(split: Split) -> Axes:
    return tuple(name for axes in split.values() for name in axes)


def partial_axes(split: Split, dims: Dims) -> Axes:
    return tuple(name for factor, axes in split.items() if factor not in dims for name in axes)


def broadcast(own_rank: int, rank: int) -> list[Factor | None]:
    """Returns the factors of an input that is broadcast to `rank` dimensions."""
    return list(range(rank - own_rank, rank))
