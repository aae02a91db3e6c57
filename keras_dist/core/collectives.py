"""Descriptions of collectives: one that a user calls, and those of a compiled step."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Shape, Size

REDUCTIONS = ("sum", "mean", "max", "min")


@dataclass(frozen=True)
class Exchange:
    kind: str
    axes: Axes
    """The mesh axes that it runs over, major first."""
    reduction: str = "sum"
    split_dim: int | None = None
    concat_dim: int | None = None
    pairs: tuple[tuple[int, int], ...] = ()
    """A permute's (sender, receiver) indices."""

    def checked(self, mesh: Mesh, shape: Sequence[Size]) -> "Exchange":
        """Validates the collective for a shard's shape, and returns it with dimensions >= 0."""
        mesh.check_axes(self.axes, self.kind)
        count = mesh.count(self.axes)
        split, concat = (self._dim(dim, shape) for dim in (self.split_dim, self.concat_dim))
        if split is not None and isinstance(shape[split], int) and shape[split] % count:
            raise ValueError(
                f"{self.kind} over {self.axes} splits dimension {split} of a local tensor of shape "
                f"{tuple(shape)} into {count} parts, which does not divide {shape[split]}. Pad it "
                "or, if a short last batch is the cause, drop that batch."
            )
        for ends in zip(*self.pairs, strict=True):
            if len(set(ends)) < len(ends) or not all(0 <= end < count for end in ends):
                raise ValueError(
                    f"permute over {self.axes} needs pairs of indices from 0 to {count - 1}, with "
                    f"no source or destination twice, but got {list(self.pairs)}."
                )
        return replace(self, split_dim=split, concat_dim=concat)

    def _dim(self, dim: int | None, shape: Sequence[Size]) -> int | None:
        if dim is not None and not -len(shape) <= dim < len(shape):
            raise ValueError(
                f"{self.kind} got the dimension {dim}, but the local shape is {tuple(shape)}."
            )
        return None if dim is None else dim % len(shape)

    def result_shape(self, mesh: Mesh, shape: Sequence[Size]) -> Shape:
        sizes, count = list(shape), mesh.count(self.axes)
        if self.split_dim is not None and sizes[self.split_dim] is not None:
            sizes[self.split_dim] //= count
        if self.concat_dim is not None and sizes[self.concat_dim] is not None:
            sizes[self.concat_dim] *= count
        return () if self.kind == "axis_index" else tuple(sizes)

    def result_varies(self, before: frozenset[str]) -> frozenset[str]:
        """Returns the axes along which the result can differ between devices."""
        if self.kind == "axis_index":
            return frozenset(self.axes)
        agrees = self.kind in ("all_reduce", "all_gather")
        return before - set(self.axes) if agrees else before | set(self.axes)

    def transposed(self) -> "Exchange":
        """Returns the backward pass's collective, treating each device's result as distinct."""
        kinds = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
        pairs = tuple((to, source) for source, to in self.pairs)
        kind = kinds.get(self.kind, self.kind)
        return Exchange(kind, self.axes, self.reduction, self.concat_dim, self.split_dim, pairs)


def parse_dim(dim: Any, name: str) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"{name} must be a dimension's number, but is {dim!r}.")
    return operator.index(dim)


def parse_pairs(pairs: Any) -> tuple[tuple[int, int], ...]:
    try:
        return tuple((operator.index(source), operator.index(to)) for source, to in pairs)
    except (TypeError, ValueError):
        raise TypeError(
            f"pairs must be a list of (source, destination) indices, but is {pairs!r}."
        ) from None


def exchange_from(fields: dict[str, Any]) -> Exchange:
    """Rebuilds an `Exchange` from `dataclasses.asdict`, also after a trip through JSON."""
    tuples: dict[str, Any] = {"axes": tuple(fields["axes"]), "pairs": parse_pairs(fields["pairs"])}
    return Exchange(**(fields | tuples))


@dataclass(frozen=True)
class CollectiveUse:
    """All of a step's collectives of one kind over the same mesh axes."""

    kind: str
    axes: Axes
    crosses_slices: bool
    count: int
    bytes: int
    """Their total size on one device, each counted as the larger of its input and output."""

    def seconds(self, mesh: Mesh, slices: Sequence[int], chip: Hardware) -> float:
        """Returns their time at full link speed. `slices` has each device's slice."""
        if self.kind == "collective-permute":
            return self.count * chip.send_seconds(self.bytes / self.count, self.crosses_slices)
        group = (mesh.holder(0, self.axes, index) for index in range(mesh.count(self.axes)))
        across = len({slices[device] for device in group}) if self.crosses_slices else 1
        once = chip.gather_seconds(self.bytes / self.count, mesh.count(self.axes) // across, across)
        return once * self.count * (2 if self.kind == "all-reduce" else 1)
