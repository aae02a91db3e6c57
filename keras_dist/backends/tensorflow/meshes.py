"""Translation between our placements and DTensor's meshes and layouts."""

import functools
import itertools
import re
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from keras_dist.backends.tensorflow import devices
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import Axes, used_axes
from keras_dist.core.types import LayoutLike

_serial_numbers = itertools.count()
_ours: dict[str, tuple[Mesh, dict[str, Axes]]] = {}
"""For each DTensor mesh made here, by name: our mesh, and the axes of each of its dimensions."""


@functools.cache
def device_names(mesh: Mesh) -> tuple[str, ...]:
    """Returns TensorFlow's full names for the mesh's devices."""
    return tuple(devices.full_name(str(device)) for device in mesh.devices)


@functools.cache
def own_devices(mesh: Mesh) -> tuple[int, ...]:
    """Returns the indices of this process's devices in the mesh."""
    names = enumerate(device_names(mesh))
    return tuple(index for index, name in names if name.startswith(devices.own_task()))


def dtensor_mesh(mesh: Mesh) -> Any:
    return _grouped_mesh(mesh, tuple((name,) for name in mesh.axis_names))[0]


@functools.cache
def _grouped_mesh(mesh: Mesh, groups: tuple[Axes, ...]) -> tuple[Any, list[str], list[int]]:
    """Returns a DTensor mesh with one dimension per group of axes, its names and its device order.

    Axes that shard the same tensor dimension form a group, since DTensor allows only one there.
    The order lists only this process's devices, each by its position in `own_devices`.
    """
    names = ["+".join(_dimension_name(mesh, name) for name in group) for group in groups]
    shape = [mesh.count(group) for group in groups]
    order = [mesh.holder(0, used_axes(groups), index) for index in range(len(mesh.devices))]
    mesh_name = f"keras_dist_{next(_serial_numbers)}"
    in_order = [mesh.devices[index] for index in order]
    own = own_devices(mesh)
    ids = [position for position, index in enumerate(order) if index in own]
    if in_order == devices.list_devices("tpu"):
        native = dtensor.create_tpu_mesh(names, shape, mesh_name)
    else:
        specs = [tf.DeviceSpec.from_string(device_names(mesh)[order[i]]) for i in ids]
        native = dtensor.Mesh(names, np.arange(len(order)).reshape(shape), ids, specs, mesh_name)
    _ours[mesh_name] = (mesh, dict(zip(names, groups, strict=True)))
    return native, names, [own.index(order[position]) for position in ids]


def _dimension_name(mesh: Mesh, axis: str) -> str:
    is_reserved = axis in ("unsharded", "any", "match")
    usable = re.fullmatch(r"[A-Za-z]\w*", axis, re.ASCII) and not is_reserved
    return axis if usable else f"axis{mesh.axis_names.index(axis)}_"


@functools.cache
def dtensor_layout(placement: Placement) -> tuple[Any, list[int]]:
    """Returns DTensor's layout, and the index in `Shards.parts` of each of its components."""
    merged = {axes[0]: axes for axes in placement.spec if len(axes) > 1}
    inside = used_axes(tuple(merged.values()))
    names = (name for name in placement.mesh.axis_names if name in merged or name not in inside)
    groups = tuple(merged.get(name, (name,)) for name in names)
    native, dims, order = _grouped_mesh(placement.mesh, groups)
    entries = [dims[groups.index(axes)] if axes else dtensor.UNSHARDED for axes in placement.spec]
    return dtensor.Layout(entries, native), order


def placement_of_layout(layout: LayoutLike) -> tuple[Placement, list[int]] | None:
    """Returns a DTensor layout's placement and device order, or None if its mesh is not ours."""
    if layout.mesh.name not in _ours:
        return None
    mesh, groups = _ours[layout.mesh.name]
    spec = tuple(groups.get(entry, ()) for entry in layout.sharding_specs)
    return Placement(mesh, spec), _grouped_mesh(mesh, tuple(groups.values()))[2]
