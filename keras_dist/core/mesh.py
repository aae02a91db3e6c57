"""Devices on named axes, and the shards that a spec cuts a tensor into."""

import itertools
import math
import operator
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from keras_dist.core.spec import Axes, Spec, used_axes
from keras_dist.core.types import Device, Shape, Size

Box: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True)
class Mesh:
    """Devices on named axes. A device's index is its place in row-major order."""

    shape: tuple[int, ...]
    axis_names: Axes
    devices: tuple[Hashable, ...]

    def __hash__(self) -> int:
        return self._hash

    def __setstate__(self, state: dict[str, object]) -> None:
        """Another process hashes strings differently, so a pickled hash must go."""
        vars(self).update({name: x for name, x in state.items() if name != "_hash"})

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.axis_names, self.devices))

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.shape, strict=True))

    @cached_property
    def positions(self) -> list[dict[str, int]]:
        """Each device's position along every axis."""
        places = itertools.product(*map(range, self.shape))
        return [dict(zip(self.axis_names, position, strict=True)) for position in places]

    def __str__(self) -> str:
        return "(" + ", ".join(f"{name}={size}" for name, size in self.sizes.items()) + ")"

    def count(self, axes: Iterable[str]) -> int:
        """Returns how many shards these axes make."""
        return math.prod(self.sizes[name] for name in axes)

    def check_axes(self, axes: Iterable[str], subject: str) -> None:
        for name in axes:
            if name not in self.sizes:
                raise ValueError(
                    f"{subject} names the axis {name!r}, but the mesh's axes are "
                    f"{self.axis_names}. Use one of those."
                )

    def shard_index(self, device: int, axes: Axes) -> int:
        """Returns which shard the device holds of a dimension that is sharded over `axes`."""
        index = 0
        for name in axes:
            index = index * self.sizes[name] + self.positions[device][name]
        return index

    def holder(self, device: int, axes: Axes, index: int) -> int:
        """Returns the device with shard `index` that differs from `device` only along `axes`."""
        position = dict(self.positions[device])
        for name in reversed(axes):
            index, position[name] = divmod(index, self.sizes[name])
        flat = 0
        for name, size in self.sizes.items():
            flat = flat * size + position[name]
        return flat

    def shard_shape(self, shape: Sequence[int], spec: Spec) -> tuple[int, ...]:
        """Returns the shape of one shard, padding included."""
        return tuple(-(-size // self.count(axes)) for size, axes in zip(shape, spec, strict=True))

    def padded_shape(self, shape: Sequence[int], spec: Spec) -> tuple[int, ...]:
        """Returns the shape with each dimension rounded up to a multiple of its shard count."""
        pairs = zip(shape, spec, strict=True)
        return tuple(size + -size % self.count(axes) for size, axes in pairs)

    def pads(self, shape: Sequence[Size], spec: Spec) -> bool:
        return any((size or 0) % self.count(axes) for size, axes in zip(shape, spec, strict=False))

    def box(self, device: int, shape: Sequence[int], spec: Spec) -> Box:
        """Returns the slices of a tensor that the device holds, without padding."""
        indices = (self.shard_index(device, axes) for axes in spec)
        dims = zip(indices, self.shard_shape(shape, spec), shape, strict=True)
        return tuple(
            slice(min(index * size, whole), min((index + 1) * size, whole))
            for index, size, whole in dims
        )

    def dividing_axes(self, size: int | None, axes: Axes) -> Axes:
        """Returns the axes, picked in order, that together divide `size`. None counts as 1."""
        kept: Axes = ()
        for name in axes:
            if self.sizes[name] == 1 or (size and size % self.count((*kept, name)) == 0):
                kept += (name,)
        return kept

    def fit(self, shape: Sequence[int | None], spec: Spec, paddable: Container[Size] = ()) -> Spec:
        """Returns `spec` without the axes that make uneven shards, except on `paddable` sizes."""
        return tuple(
            axes
            if size in paddable and self.count(axes) <= 2 * (size or 0)
            else self.dividing_axes(size, axes)
            for size, axes in zip(shape, spec, strict=True)
        )

    def splits(self, spec: Spec) -> bool:
        return self.count(used_axes(spec)) > 1

    def without_unit_axes(self, spec: Spec) -> Spec:
        return tuple(tuple(name for name in axes if self.sizes[name] > 1) for axes in spec)


@dataclass(frozen=True)
class Placement:
    """A tensor's mesh, and its spec with one entry per dimension."""

    mesh: Mesh
    spec: Spec


def parse_sizes(shape: Any, subject: str) -> tuple[int, ...]:
    """Parses axis sizes: positive integers, of which one may be -1."""
    try:
        if any(isinstance(size, bool) for size in shape):
            raise TypeError
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"{subject} must be a tuple of integers, but is {shape!r}.") from None
    if not sizes or sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise ValueError(
            f"{subject} must hold positive sizes, of which at most one is -1, but is {sizes}."
        )
    return sizes


def fill_sizes(sizes: tuple[int, ...], total: int) -> tuple[int, ...] | None:
    """Returns `sizes` with -1 filled in so that they multiply to `total`, or None if none do."""
    known = math.prod(size for size in sizes if size != -1)
    filled = tuple(total // known if size == -1 else size for size in sizes)
    return filled if total and math.prod(filled) == total else None


def parse_axis_names(axis_names: Any, rank: int) -> Axes:
    names = None if isinstance(axis_names, str) else axis_names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) and name for name in names):
        raise TypeError(
            f"axis_names must be a tuple of names, such as ('batch',), but is {axis_names!r}."
        )
    if len(names) != rank or len(set(names)) != rank:
        raise ValueError(
            f"A mesh with {rank} sizes needs {rank} different axis names, but got {tuple(names)}."
        )
    return tuple(names)


def stack_slices(ici: Shape, dcn: Shape, slices: list[list[Device]]) -> np.ndarray:
    """Arranges each slice's devices, in order, in one grid with slices major along each axis."""
    order = [side * len(ici) + axis for axis in range(len(ici)) for side in (0, 1)]
    return np.reshape(slices, (*dcn, *ici)).transpose(order).reshape(np.multiply(dcn, ici))
