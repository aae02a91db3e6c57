"""Tensors and variables on TensorFlow."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from keras_dist import compat
from keras_dist.backends.ownership import is_spread
from keras_dist.backends.scopes import is_stand_in
from keras_dist.backends.tensorflow import devices, execution, meshes, tensors, variables
from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT_ATTR, OPAQUE, Shape
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec, replicated, used_axes
from keras_dist.core.types import Function, Tensor
from keras_dist.runtime.activation import patches

# A replicated tensor below this size, such as a seed or bound, does not count as a whole variable.
_SCALAR_LIKE_BYTES = 64


def native_mesh(mesh: Mesh) -> Tensor:
    patches.ensure()
    return meshes.dtensor_mesh(mesh)


def native_layout(placement: Placement) -> Tensor:
    patches.ensure()
    return meshes.dtensor_layout(placement)[0]


def is_tensor(x: tf.Tensor) -> bool:
    return isinstance(x, tf.Tensor) and x.shape.rank is not None


def is_traced(x: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(x)


def known_value(x: Tensor) -> Tensor:
    return try_evaluate_constant(x) if tf.is_symbolic_tensor(x) else tf.get_static_value(x)


def read(x: tf.Tensor) -> Tensor:
    return tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else tf.convert_to_tensor(x)


def placement_of(x: tf.Tensor) -> Placement | None:
    tensor = x.handle if isinstance(x, tf.Variable) else x
    shards = tensors.shards_of(tensor) if isinstance(tensor, ops.EagerTensor) else None
    return None if shards is None else shards.placement


def host_array(value: tf.Tensor, dtype: str | None) -> np.ndarray:
    if dtype is None and not hasattr(value, "dtype"):
        with tf.init_scope():
            value = tf.convert_to_tensor(value)  # Python's floats become float32.
    array = np.asarray(value)
    return array.astype(tf.as_dtype(dtype).as_numpy_dtype, copy=False) if dtype else array


def to_host(x: tf.Tensor) -> np.ndarray:
    return np.asarray(read(x).numpy())


def unpadded_on_host(variable: keras.Variable) -> np.ndarray:
    stored = compat.stored_value(variable)
    placement: Any = placement_of(stored)
    if is_spread(placement):
        with tf.init_scope():
            return to_host(stored)
    return execution.joined(variables.parts_of(stored), variable.shape, placement)


def samples(variable: keras.Variable, mesh: Mesh) -> dict[int, np.ndarray]:
    parts = variables.parts_of(compat.stored_value(variable))
    with tf.init_scope(), record.stop_recording():
        pairs = zip(meshes.own_devices(mesh), parts, strict=True)
        return {device: tf.reshape(part, [-1])[:64].numpy() for device, part in pairs}


def place(value: tf.Tensor, placement: Placement) -> Tensor:
    patches.ensure()
    with tf.init_scope():
        if isinstance(value, tf.Variable):
            value = value.read_value()
        now = placement_of(value)
        is_padded = placement.mesh.pads(np.shape(value), placement.spec)
        if now is None or now.mesh != placement.mesh or is_padded:
            return tensors.from_host(host_array(value, None), placement)
        if now != placement:
            value = execution.relayout(value, placement.mesh, placement.spec)
        return tensors.relabel(value, placement)


def annotated(x: tf.Tensor, note: object) -> Tensor:
    """Returns a traced tensor's Identity, which carries `note` as JSON for the partitioner."""
    marked = tf.raw_ops.Identity(input=x)
    marked.op._set_attr(CONSTRAINT_ATTR, tf.compat.v1.AttrValue(s=json.dumps(note).encode()))
    return marked


def constrain(x: tf.Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
    if x.dtype.as_datatype_enum in OPAQUE:
        return x
    if not tf.executing_eagerly():
        return annotated(x, spec)
    patches.ensure()
    result = execution.relayout(x, mesh, spec)
    if None not in spec:
        result = tensors.relabel(result, Placement(mesh, mesh.fit(x.shape, spec)))  # type: ignore[arg-type]
    record.record_operation("Identity", [result], [x], lambda grad: [grad], lambda jvp: [jvp])
    return result


def create(make: Callable[[], Tensor], placement: Placement) -> Tensor:
    patches.ensure()
    with tf.init_scope(), record.stop_recording():
        value = _create_sharded(make, placement)
        if value is None:
            with tf.device(devices.host()):
                value = make()
        return value if isinstance(value, tensors.Shards) else place(value, placement)


def _create_sharded(make: Callable[[], Tensor], placement: Placement) -> Tensor:
    """Runs an initializer shard by shard if possible. Returns None if the caller must run it."""
    mesh = placement.mesh
    if not mesh.splits(placement.spec):
        return None
    computed = []

    def make_sharded() -> Tensor:
        computed.append(make())
        if not tf.is_symbolic_tensor(computed[-1]):
            raise TypeError("There is nothing left to partition.")
        return constrain(computed[-1], mesh, placement.spec)

    try:
        function = tf.function(make_sharded, autograph=False).get_concrete_function()
    except Exception:  # noqa: BLE001
        # `make` needs concrete values, or returned one. If it is broken, the caller's run raises.
        return computed[-1] if computed and not tf.is_symbolic_tensor(computed[-1]) else None
    call = execution.Call(function.captured_inputs, mesh)
    shape, is_padded = tuple(computed[-1].shape), mesh.pads(computed[-1].shape, placement.spec)
    program = execution.partition_function(function._inference_function, call, shape * is_padded)
    size = computed[-1].shape.num_elements() * computed[-1].dtype.size
    if program.largest_replicated >= max(size, _SCALAR_LIKE_BYTES):
        with tf.device(devices.host()):
            return function()
    if is_padded:
        return tensors.loose_shards(program(call.flat), shape, placement)
    return call.run(program)[0]


def compute(function: Function, x: Tensor, placement: Placement) -> Tensor:
    return create(lambda: function(read(x)), placement)


def map_on_host(function: Function, x: Tensor) -> list[Tensor]:
    shards: Any = tensors.shards_of(x)
    mesh, parts, results = shards.placement.mesh, [], {}
    with tf.init_scope():
        for device, part in zip(meshes.own_devices(mesh), shards.parts, strict=True):
            if (shard := mesh.shard_index(device, used_axes(shards.placement.spec))) not in results:
                results[shard] = function(part.numpy())
            with tf.device(meshes.device_names(mesh)[device]):
                parts.append(list(map(tf.constant, results[shard])))
        return [tensors.pack_as(own, shards.placement) for own in zip(*parts, strict=True)]


def copy_into(target: keras.Variable, convert: Function, sources: Sequence[keras.Variable]) -> None:
    value, home = convert(*(read(v.value) for v in sources)), placement_of(target.value)
    if (now := placement_of(value)) and (home is None or home.mesh != now.mesh):
        # A program has one mesh, so this weight is made whole on a device, and then cut anew.
        value = execution.to_plain(execution.relayout(value, now.mesh, replicated(value.ndim)))
    target.assign(value)


def is_on_host(stored: Tensor) -> bool:
    return False


def to_host_memory(stored: Tensor) -> Tensor:
    raise ValueError("TensorFlow cannot offload. Use KERAS_BACKEND=jax, or offload=None.")


def described(shape: Shape, dtype: np.dtype, like: Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(shape, dtype)


def stand_in(variable: keras.Variable, placement: Placement) -> Tensor:
    """Returns shape-only shards for a dry run, whose step is traced but never run."""
    if not is_stand_in(variable):
        variable.__class__ = compat.without_storage(
            variable.__class__, compat.stored_value, tf.inside_function
        )
    mesh, dtype = placement.mesh, tf.as_dtype(variable.dtype)
    part = tf.TensorSpec(mesh.shard_shape(variable.shape, placement.spec), dtype)
    return tensors.loose_shards([part] * len(meshes.own_devices(mesh)), variable.shape, placement)


store = variables.store
