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
"""By the name of each DTensor mesh made here: our mesh, and the axes behind its dimensions."""


@functools.cache
def device_names(mesh: Mesh) -> tuple[str, ...]:
    """TensorFlow's full names for the mesh's devices."""
    return tuple(devices.full_name(str(device)) for device in mesh.devices)


@functools.cache
def own_devices(mesh: Mesh) -> tuple[int, ...]:
    """The indices of this process's devices in the mesh."""
    names = enumerate(device_names(mesh))
    return tuple(index for index, name in names if name.startswith(devices.own_task()))


def dtensor_mesh(mesh: Mesh) -> Any:
    return _grouped_mesh(mesh, tuple((name,) for name in mesh.axis_names))[0]


@functools.cache
def _grouped_mesh(mesh: Mesh, groups: tuple[Axes, ...]) -> tuple[Any, list[str], list[int]]:
    """A DTensor mesh with one dimension for each group of axes, its names, and its device order.

    That order has only this process's devices, each by its place among them in our mesh.

    A DTensor layout gives a dimension at most one mesh axis, so axes that share one are merged.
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
    usable = re.fullmatch(r"[A-Za-z]\w*", axis, re.ASCII) and axis not in (
        "unsharded",
        "any",
        "match",
    )
    return axis if usable else f"axis{mesh.axis_names.index(axis)}_"


@functools.cache
def dtensor_layout(placement: Placement) -> tuple[Any, list[int]]:
    """The layout, and for each of its components the index of the part in `Shards.parts`."""
    merged = {axes[0]: axes for axes in placement.spec if len(axes) > 1}
    inside = used_axes(tuple(merged.values()))
    names = (name for name in placement.mesh.axis_names if name in merged or name not in inside)
    groups = tuple(merged.get(name, (name,)) for name in names)
    native, dimensions, order = _grouped_mesh(placement.mesh, groups)
    entries = [
        dimensions[groups.index(axes)] if axes else dtensor.UNSHARDED for axes in placement.spec
    ]
    return dtensor.Layout(entries, native), order


def placement_of_layout(layout: LayoutLike) -> tuple[Placement, list[int]] | None:
    """The reverse of `dtensor_layout`. None for a layout on a mesh that is not ours."""
    if layout.mesh.name not in _ours:
        return None
    mesh, groups = _ours[layout.mesh.name]
    spec = tuple(groups.get(entry, ()) for entry in layout.sharding_specs)
    return Placement(mesh, spec), _grouped_mesh(mesh, tuple(groups.values()))[2]
