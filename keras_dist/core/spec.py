"""Specs, which say which mesh axes shard each dimension of a tensor."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeAlias

Axes: TypeAlias = tuple[str, ...]
"""The mesh axes that shard one dimension, major first. Empty if it is replicated."""

Spec: TypeAlias = tuple[Axes, ...]

OpenSpec: TypeAlias = tuple[Axes | None, ...]
"""A spec in which None leaves a dimension to the partitioner."""

PublicSpec: TypeAlias = tuple[str | tuple[str, ...] | None, ...]


def parse_axes(entry: Any) -> Axes:
    """Parses None, an axis name, or a sequence of names."""
    if entry is None:
        return ()
    if isinstance(entry, str):
        return (str(entry),)
    if isinstance(entry, tuple | list) and all(isinstance(name, str) for name in entry):
        return tuple(str(name) for name in entry)
    raise TypeError(f"Expected None, a mesh axis name or a tuple of names, but got {entry!r}.")


def parse_spec(entries: Any) -> Spec:
    """Parses a tuple, list or `PartitionSpec` with one entry per dimension."""
    if isinstance(entries, str | bytes | Mapping | Set) or not isinstance(entries, Iterable):
        raise TypeError(
            f"A layout is a tuple with one entry per dimension, such as (None, 'model'), "
            f"but got {entries!r}."
        )
    spec = tuple(parse_axes(entry) for entry in entries)
    names = used_axes(spec)
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"The layout {to_public(spec)} uses the mesh axis {name!r} twice. "
                "An axis can split only one dimension."
            )
    return spec


def to_public(spec: Spec) -> PublicSpec:
    """Writes a spec as users do: None, a name, or a tuple of names for each dimension."""
    return tuple(None if not axes else axes[0] if len(axes) == 1 else axes for axes in spec)


def used_axes(spec: OpenSpec) -> Axes:
    return tuple(name for axes in spec if axes for name in axes)


def replicated(rank: int) -> Spec:
    return ((),) * rank


def pad(spec: Spec, rank: int) -> Spec:
    """Extends `spec` to `rank` with replicated dimensions."""
    return spec + replicated(rank - len(spec))


def replace(spec: Spec, dim: int, axes: Axes) -> Spec:
    dim %= len(spec)
    return (*spec[:dim], axes, *spec[dim + 1 :])


def close(spec: OpenSpec, current: Spec) -> Spec:
    """Returns `spec` with each None replaced by the axes in `current` that are still free."""
    taken = used_axes(spec)
    return tuple(
        tuple(name for name in now if name not in taken) if axes is None else axes
        for axes, now in zip(spec, current, strict=True)
    )


def without(axes: Axes, others: Axes) -> Axes:
    return tuple(name for name in axes if name not in others)
