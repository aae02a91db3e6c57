"""Packing per-device shards into DTensors, and unpacking them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context
from tensorflow.python.ops import resource_variable_ops

from keras_dist.backends.tensorflow import meshes
from keras_dist.backends.tensorflow.spmd.ir import RESOURCE, UNKNOWN, VARIANT, Info, shape_tuple
from keras_dist.backends.tensorflow.spmd.program import Operand
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.padding import padded_copy
from keras_dist.core.spec import replicated
from keras_dist.core.types import Tensor

_NOTE = "_keras_dist_shards"


@dataclass(frozen=True)
class Shards:
    """The shards of a DTensor. They are cached on it, because unpacking every step is slow."""

    placement: Placement
    parts: Sequence[Any]
    """This process's shards, in the order of our mesh's devices."""
    operand: Operand

    @cached_property
    def key(self) -> str:
        return repr((self.operand.info.key, self.operand.spec))


def shards_of(tensor: tf.Tensor) -> Shards | None:
    """Returns an eager tensor's shards, or None if it is not a DTensor on one of our meshes."""
    shards = tensor.__dict__.get(_NOTE)
    if shards is not None or "CUSTOM" not in tensor.device:
        return shards
    with context.eager_mode():
        layout = dtensor.fetch_layout(tensor) if dtensor.is_dtensor(tensor) else None
        found = layout and meshes.placement_of_layout(layout)
        if not found:
            return None
        placement, order = found
        by_device = dict(zip(order, dtensor.unpack(tensor), strict=True))
    spec = placement.mesh.without_unit_axes(placement.spec)
    info = describe(tensor)
    if info.dtype == RESOURCE:
        info = Info(RESOURCE, (), content=info.content, home=spec)
    shards = Shards(placement, [by_device[i] for i in sorted(by_device)], Operand(info, spec))
    setattr(tensor, _NOTE, shards)
    return shards


def describe(tensor: tf.Tensor) -> Info:
    dtype = tensor._datatype_enum()
    content = UNKNOWN if dtype == VARIANT else None
    if dtype == RESOURCE:
        held = resource_variable_ops.get_eager_safe_handle_data(tensor)
        if held and held.shape_and_type:
            content = Info(held.shape_and_type[0].dtype, shape_tuple(held.shape_and_type[0].shape))
    return Info(dtype, tensor._shape_tuple(), content=content)


def is_local(tensor: tf.Tensor) -> bool:
    """Whether the tensor is local to a manual region, and so can differ between devices."""
    shards = shards_of(tensor)
    return shards is not None and bool(shards.operand.info.varying)


def pack(parts: Sequence[Tensor], mesh: Mesh, operand: Operand) -> Tensor:
    """Packs the shards of a program's result into a DTensor."""
    if operand.info.dtype in (RESOURCE, VARIANT):
        return pack_as(parts, Placement(mesh, operand.info.home or ()), operand)
    if operand.info.varying:
        info = Info(operand.info.dtype, parts[0]._shape_tuple(), varying=operand.info.varying)
        return pack_as(parts, Placement(mesh, replicated(parts[0]._rank())), Operand(info, ()))
    spec = operand.spec if any(operand.spec) else replicated(parts[0]._rank())
    return pack_as(parts, Placement(mesh, spec))


def pack_as(
    parts: Sequence[Tensor], placement: Placement, operand: Operand | None = None
) -> Tensor:
    """Packs shards into a DTensor. If `operand` describes them, DTensor sees them as replicas."""
    spec = placement.spec if operand is None else replicated(parts[0]._rank())
    layout, order = meshes.dtensor_layout(Placement(placement.mesh, spec))
    tensor = dtensor.pack([parts[index] for index in order], layout)
    operand = operand or Operand(describe(tensor), placement.mesh.without_unit_axes(placement.spec))
    setattr(tensor, _NOTE, Shards(placement, parts, operand))
    return tensor


def relabel(tensor: tf.Tensor, placement: Placement) -> Tensor:
    """Returns the same shards under a layout that differs at most in axes of size one."""
    shards = shards_of(tensor)
    if shards is None or shards.placement == placement:
        return tensor
    return pack_as(shards.parts, placement)


def from_host(array: np.ndarray, placement: Placement) -> Tensor | Shards:
    mesh, spec, parts = placement.mesh, placement.spec, []
    with context.eager_mode():
        for index in meshes.own_devices(mesh):
            own = array[mesh.box(index, array.shape, spec)]
            with tf.device(meshes.device_names(mesh)[index]):
                # A copy, because on a CPU the tensor could share the caller's memory.
                parts.append(tf.constant(padded_copy(own, mesh.shard_shape(array.shape, spec))))
        if mesh.pads(array.shape, spec):
            return loose_shards(parts, array.shape, placement)
        return pack_as(parts, placement)


def loose_shards(parts: Sequence[Any], shape: Sequence[int], placement: Placement) -> Shards:
    """Returns shards that are kept outside a DTensor, as they are padded or have only a shape."""
    info = Info(parts[0].dtype.as_datatype_enum, tuple(shape))
    return Shards(placement, parts, Operand(info, placement.mesh.without_unit_axes(placement.spec)))
