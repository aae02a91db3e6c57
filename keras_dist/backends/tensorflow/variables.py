"""The `DVariable`s behind Keras's variables."""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.trackable import base as trackable

from keras_dist import compat
from keras_dist.backends.tensorflow import devices, meshes, tensors
from keras_dist.backends.tensorflow.spmd.ir import RESOURCE, Info
from keras_dist.backends.tensorflow.spmd.program import Operand
from keras_dist.core.types import Function, Tensor

_ANNOUNCEMENT = "_keras_dist_announcement"
_OWNER = "_keras_dist_moved"
"""An attribute of a replaced handle: a weak reference to the Keras variable that had it."""


class MeshVariable(dtensor.DVariable):
    """A `DVariable` that SavedModels and `tf.train.Checkpoint` store as an ordinary variable."""

    _gather_saveables_for_checkpoint = trackable.Trackable._gather_saveables_for_checkpoint
    _serialize_to_tensors = resource_variable_ops.ResourceVariable._serialize_to_tensors
    _restore_from_tensors = resource_variable_ops.ResourceVariable._restore_from_tensors

    def __init__(self, *, shards: tensors.Shards, name: str, unique_id: str, trainable: bool):
        # DVariable's constructor would have DTensor compile a program for every new shape.
        held = shards.operand.info
        operand = Operand(Info(RESOURCE, (), content=held, home=shards.operand.spec), ())
        mesh = shards.placement.mesh
        places = (meshes.device_names(mesh)[index] for index in meshes.own_devices(mesh))
        parts = list(map(_variable_holding, shards.parts, places))
        handle = tensors.pack_as(parts, shards.placement, operand)
        dtype, shape = tf.as_dtype(held.dtype), tf.TensorShape(held.shape)
        handle._handle_data = handle_data_util.create_handle_data(shape, dtype)
        handle_data_util.set_handle_data(handle, handle._handle_data)
        handle._name, handle._unique_id = f"{name}:0", unique_id
        resource_variable_ops.BaseResourceVariable.__init__(
            self, trainable, shape, dtype, handle, name=name, unique_id=unique_id, handle_name=name
        )
        self.layout = meshes.dtensor_layout(shards.placement)[0]
        self._save_as_bf16 = False

    def __reduce__(self) -> Any:
        with tf.init_scope():
            return tf.Variable(self.numpy(), self.trainable, name=self._shared_name).__reduce__()

    @property
    def device(self) -> str:
        """The host. Savers place their work on the variable's device, and it belongs there."""
        return devices.host()


class _EmptyVariable(MeshVariable):
    """A dry run's variable, which has no values. Outside a traced function it reads as zeros."""

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if tf.executing_eagerly():
            return tf.zeros(self.shape, self.dtype)
        return super()._read_variable_op(no_copy)


def _variable_holding(shard: tf.Tensor, device: str) -> Any:
    with tf.device(device):
        handle = tf.raw_ops.VarHandleOp(
            dtype=shard.dtype, shape=shard.shape, shared_name=context.anonymous_name()
        )
        if not isinstance(shard, tf.TensorSpec):
            tf.raw_ops.AssignVariableOp(resource=handle, value=shard)
    return handle


def parts_of(variable: MeshVariable) -> list[tf.Tensor]:
    """Returns this process's shards of the variable, with their padding."""
    shards: Any = tensors.shards_of(variable.handle)
    with tf.init_scope(), record.stop_recording():
        return [tf.raw_ops.ReadVariableOp(resource=x, dtype=variable.dtype) for x in shards.parts]


def _announce_new_variable(graph: Any) -> None:
    """Makes `tf.function` trace again, as it does after a trace that made a `tf.Variable`.

    The first trace also holds what Keras does only while building, which must not run every step.
    """
    if graph.building_function and not hasattr(graph, _ANNOUNCEMENT):
        setattr(graph, _ANNOUNCEMENT, tf.Variable(0, trainable=False))


def store(variable: keras.Variable, value: tf.Tensor | tensors.Shards) -> None:
    old = compat.stored_value(variable)
    # Optimizers find a weight's slots by this id, so it outlasts a move.
    unique_id = f"{variable.name}_{ops.uid()}" if old is None else old._unique_id
    shards: Any = value if isinstance(value, tensors.Shards) else tensors.shards_of(value)
    if old is None:
        _announce_new_variable(tf.compat.v1.get_default_graph())
    with tf.init_scope(), record.stop_recording():
        # Weight decay's exclusions match this name, so it is the one that `tf.Variable` gives.
        scoped = f"{tf.get_current_name_scope()}/{variable.name}".lstrip("/")
        name = scoped if old is None else old.name.rpartition(":")[0]
        kind = _EmptyVariable if isinstance(shards.parts[0], tf.TensorSpec) else MeshVariable
        compat.VariableView(variable).storage = kind(
            shards=shards, name=name, unique_id=unique_id, trainable=variable.trainable
        )
    if old is not None:
        setattr(old.handle, _OWNER, weakref.ref(variable))


def current_captures(graph: Any, captured: Sequence[Tensor]) -> Sequence[Any]:
    """Returns a traced function's captures, with the current handle of each resharded variable."""
    owners = [getattr(handle, _OWNER, type(None))() for handle in captured]
    if all(owner is None for owner in owners):
        return captured
    current = [None if owner is None else compat.stored_value(owner) for owner in owners]
    moved = {value._unique_id: value for value in current if value is not None}
    # A gradient tape watches these.
    alive = (reference() for reference in graph._weak_variables)
    kept = [v for v in alive if v is not None and getattr(v, "_unique_id", None) not in moved]
    graph.variables = [*kept, *moved.values()]
    pairs = zip(captured, current, strict=True)
    return [handle if value is None else value.handle for handle, value in pairs]


def check_pipeline(original: Function, iterator: Any, /, dataset: tf.data.Dataset) -> Any:
    """Refuses a tf.data pipeline that captured a variable's storage before it was resharded."""
    pending = [dataset]
    while pending:
        own = pending.pop()
        pending += own._inputs()
        for handle in (x for f in own._functions() for x in f.function.captured_inputs):
            variable = getattr(handle, _OWNER, type(None))()
            if variable is not None and _is_stale(handle, variable):
                raise ValueError(
                    f"A tf.data pipeline uses {variable.path!r} as it was before its model moved "
                    "to a mesh. Make the pipeline again, after keras_dist.distribute(model)."
                )
    return original(iterator, dataset)


def _is_stale(handle: tf.Tensor, variable: keras.Variable) -> bool:
    if variable.trainable:
        return True
    with tf.init_scope():
        old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
        return not np.array_equal(old.numpy(), variable.numpy())
