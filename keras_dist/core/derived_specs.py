"""Specs that follow from shapes, or from another tensor's spec."""

from collections.abc import Sequence
from typing import TypeAlias

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, replace, used_axes

DimMap: TypeAlias = tuple[int | None, ...]
"""For each dimension of a tensor, the matching dimension of another tensor."""


def follow(spec: Spec, dims: DimMap) -> Spec:
    return tuple(() if dim is None else spec[dim] for dim in dims)


def align_by_size(shape: Sequence[int], source: Sequence[int], *, from_end: bool = True) -> DimMap:
    """Pairs the dimensions of `shape`, in order, with equally large ones of `source`."""
    step = -1 if from_end else 1
    remaining = list(range(len(source)))[::step]
    dims: list[int | None] = []
    for size in shape[::step]:
        match = next((dim for dim in remaining if source[dim] == size > 1), None)
        if match is not None:
            remaining = remaining[remaining.index(match) + 1 :]
        dims.append(match)
    return tuple(dims[::step])


def spread(mesh: Mesh, shape: Sequence[int], spec: Spec, axes: Axes) -> Spec:
    """Adds `axes` to the largest dimension that they divide, preferring an unsharded one.

    Axes that fit no dimension together are placed one by one. One that fits nowhere is left out.
    """
    axes = tuple(name for name in axes if name not in used_axes(spec))
    if mesh.count(axes) == 1:
        return spec
    by_preference = sorted(range(len(shape)), key=lambda dim: (bool(spec[dim]), -shape[dim]))
    for dim in by_preference:
        if shape[dim] and shape[dim] % mesh.count(spec[dim] + axes) == 0:
            return replace(spec, dim, spec[dim] + axes)
    if len(axes) > 1:
        for name in axes:
            spec = spread(mesh, shape, spec, (name,))
    return spec
