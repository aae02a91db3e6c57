"""DTensors and their shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

from keras_dist.backends import cluster
from keras_dist.backends.tensorflow import meshes
from keras_dist.backends.tensorflow.spmd.ir import (
    RESOURCE,
    UNKNOWN,
    VARIANT,
    Info,
    shape_tuple,
)
from keras_dist.backends.tensorflow.spmd.program import Operand
from keras_dist.backends.tensorflow.spmd.variable_ops import SHARDED_CAPTURE
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import whole

_NOTE = "_keras_dist_shards"


@dataclass(frozen=True)
class Shards:
    """A DTensor taken apart. It is kept on the tensor, because unpacking every step is slow."""

    placement: Placement
    parts: Sequence[Any]
    """This process's, in the order of our mesh's devices."""
    operand: Operand

    @cached_property
    def key(self) -> str:
        return repr((self.operand.info.key, self.operand.spec))


def shards_of(tensor: Any) -> Shards | None:
    """None unless the eager tensor is a DTensor on one of our meshes."""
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


def describe(tensor: Any) -> Info:
    dtype = tensor._datatype_enum()
    content = UNKNOWN if dtype == VARIANT else None
    if dtype == RESOURCE:
        held = resource_variable_ops.get_eager_safe_handle_data(tensor)
        if held and held.shape_and_type:
            content = Info(held.shape_and_type[0].dtype, shape_tuple(held.shape_and_type[0].shape))
    return Info(dtype, tensor._shape_tuple(), content=content)


def describe_traced(tensor: Any) -> Info:
    return Info(tensor.dtype.as_datatype_enum, shape_tuple(tensor.shape))


def is_local(tensor: Any) -> bool:
    """Whether it is inside a manual region."""
    shards = shards_of(tensor)
    return shards is not None and bool(shards.operand.info.varying)


def pack(parts: Sequence[Any], mesh: Mesh, operand: Operand) -> Any:
    """Makes a DTensor of a program's result."""
    if operand.info.dtype in (RESOURCE, VARIANT):
        return pack_as(parts, Placement(mesh, operand.info.home or ()), operand)
    if operand.info.varying:
        info = Info(operand.info.dtype, parts[0]._shape_tuple(), varying=operand.info.varying)
        return pack_as(parts, Placement(mesh, whole(parts[0]._rank())), Operand(info, ()))
    spec = operand.spec if any(operand.spec) else whole(parts[0]._rank())
    return pack_as(parts, Placement(mesh, spec))


def pack_as(parts: Sequence[Any], placement: Placement, operand: Operand | None = None) -> Any:
    """`operand` describes what a handle or container holds. To DTensor those are scalars."""
    outward = placement if operand is None else Placement(placement.mesh, whole(parts[0]._rank()))
    layout, order = meshes.dtensor_layout(outward)
    tensor = dtensor.pack([parts[index] for index in order], layout)
    operand = operand or Operand(describe(tensor), placement.mesh.without_unit_axes(placement.spec))
    setattr(tensor, _NOTE, Shards(placement, parts, operand))
    return tensor


def relabel(tensor: Any, placement: Placement) -> Any:
    """The same shards under a layout that differs at most in axes of size one."""
    shards = shards_of(tensor)
    return (
        tensor
        if shards is None or shards.placement == placement
        else pack_as(shards.parts, placement)
    )


def from_host(array: np.ndarray, placement: Placement) -> Any:
    mesh = placement.mesh
    parts = []
    with context.eager_mode():
        for index in meshes.own_devices(mesh):
            with tf.device(meshes.device_names(mesh)[index]):
                # A copy, because on a CPU the tensor could share the caller's memory.
                parts.append(
                    tf.constant(np.array(array[mesh.box(index, array.shape, placement.spec)]))
                )
        return pack_as(parts, placement)


def _check_is_global(shards: Shards) -> None:
    if shards.operand.info.varying:
        raise ValueError(
            "A tensor in a manual region differs between devices, and has no one value."
        )


def to_host(tensor: Any, shards: Shards) -> Any:
    _check_is_global(shards)
    mesh, spec = shards.placement.mesh, shards.placement.spec
    if not mesh.splits(spec):
        return shards.parts[0]._numpy()
    shape = tensor._shape_tuple()
    if cluster.is_spread(shards.placement):
        from keras_dist.backends.tensorflow import execution  # noqa: PLC0415  It imports this.

        cluster.exchange(f"a gather of an array of shape {shape}")
        with cluster.joint_call(), context.eager_mode():
            return execution.relayout(tensor, mesh, whole(len(shape)))._numpy()
    result = np.empty(shape, tensor.dtype.as_numpy_dtype)
    boxes = (mesh.box(index, shape, spec) for index in meshes.own_devices(mesh))
    pairs = zip(boxes, shards.parts, strict=True)
    for box, part in {repr(box): (box, part) for box, part in pairs}.values():
        result[box] = part._numpy()
    return result


def to_plain(tensor: Any) -> Any:
    """An ordinary tensor with the same value, cut off from any gradient tape."""
    shards = shards_of(tensor) if isinstance(tensor, ops.EagerTensor) else None
    if shards is None:
        return tensor
    _check_is_global(shards)
    if shards.operand.info.dtype == VARIANT and any(shards.operand.spec):
        raise ValueError("This op cannot take a list of sharded tensors. Stack the list first.")
    if not shards.placement.mesh.splits(shards.placement.spec):
        return shards.parts[0]
    if shards.operand.info.dtype == RESOURCE:
        raise ValueError(SHARDED_CAPTURE)
    with tf.device("/device:CPU:0"):
        return tf.constant(to_host(tensor, shards))
