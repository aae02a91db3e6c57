"""The backend protocol on TensorFlow."""

import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import record
from tensorflow.python.framework import ops

from keras_dist.backends.tensorflow import (
    devices,
    dispatch,
    execution,
    meshes,
    reports,
    tensors,
    variables,
)
from keras_dist.backends.tensorflow.flops import model_flops
from keras_dist.backends.tensorflow.manual import TensorFlowManual
from keras_dist.backends.tensorflow.processes import TensorFlowProcesses
from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT_ATTR, OPAQUE
from keras_dist.backends.tensorflow.tracer import trace_step
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec

# Keys and bounds are this small, and are no sign that a tiny variable is held whole.
_SCALAR_LIKE_BYTES = 64


class TensorFlowBackend:
    manual = TensorFlowManual()
    processes = TensorFlowProcesses()

    def use_virtual_devices(self, count: int) -> bool:
        return devices.use_virtual_devices(count)

    def list_devices(self, device_type: str | None) -> list[str]:
        return devices.list_devices(device_type)

    def resolve_device(self, device: Any) -> Hashable | None:
        return devices.resolve(device)

    def device_name(self, device: Any) -> str:
        return device

    def describe_device(self, device: Any) -> tuple[str, int | None]:
        is_gpu = device.startswith("gpu")
        return devices.kind_of(device), devices.memory_limit("GPU") if is_gpu else None

    def gpu_memory_share(self) -> float:
        return 0.94  # TensorFlow leaves about 6% to the driver and its libraries.

    def slice_of(self, device: Any) -> int | None:
        return None

    def order_for_network(self, shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
        return np.array(devices).reshape(shape)

    def native_mesh(self, mesh: Mesh) -> Any:
        dispatch.install()
        return meshes.dtensor_mesh(mesh)

    def native_layout(self, placement: Placement) -> Any:
        dispatch.install()
        return meshes.dtensor_layout(placement)[0]

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, tf.Tensor) and x.shape.rank is not None

    def is_traced(self, x: Any) -> bool:
        return tf.is_symbolic_tensor(x)

    def read(self, x: Any) -> Any:
        return tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else tf.convert_to_tensor(x)

    def placement_of(self, x: Any) -> Placement | None:
        tensor = x.handle if isinstance(x, tf.Variable) else x
        shards = tensors.shards_of(tensor) if isinstance(tensor, ops.EagerTensor) else None
        return None if shards is None else shards.placement

    def host_array(self, value: Any, dtype: str | None) -> np.ndarray:
        if dtype is None and not hasattr(value, "dtype"):
            with tf.init_scope():
                value = tf.convert_to_tensor(value)  # Python's floats become float32.
        array = np.asarray(value)
        return array.astype(tf.as_dtype(dtype).as_numpy_dtype, copy=False) if dtype else array

    def to_host(self, x: Any) -> np.ndarray:
        return np.asarray(self.read(x).numpy())

    def samples(self, variable: Any, mesh: Mesh) -> dict[int, np.ndarray]:
        with tf.init_scope(), record.stop_recording():
            shards: Any = tensors.shards_of(variable._value.read_value())
            pairs = zip(meshes.own_devices(mesh), shards.parts, strict=True)
            return {device: tf.reshape(part, [-1])[:64].numpy() for device, part in pairs}

    def place(self, value: Any, placement: Placement) -> Any:
        dispatch.install()
        with tf.init_scope():
            if isinstance(value, tf.Variable):
                value = value.read_value()
            now = self.placement_of(value)
            if now is None or now.mesh != placement.mesh:
                return tensors.from_host(self.host_array(value, None), placement)
            if now != placement:
                value = execution.relayout(value, placement.mesh, placement.spec)
            return tensors.relabel(value, placement)

    def constrain(self, x: Any, mesh: Mesh, spec: OpenSpec) -> Any:
        if x.dtype.as_datatype_enum in OPAQUE:
            return x
        if not tf.executing_eagerly():
            marked = tf.raw_ops.Identity(input=x)
            marked.op._set_attr(
                CONSTRAINT_ATTR, attr_value_pb2.AttrValue(s=json.dumps(spec).encode())
            )
            return marked
        dispatch.install()
        result = execution.relayout(x, mesh, spec)
        if None not in spec:
            result = tensors.relabel(result, Placement(mesh, mesh.fit(x.shape, spec)))  # type: ignore[arg-type]
        record.record_operation("Identity", [result], [x], lambda grad: [grad], lambda jvp: [jvp])
        return result

    def create(self, make: Callable[[], Any], placement: Placement) -> Any:
        dispatch.install()
        with tf.init_scope(), record.stop_recording():
            value = self._create_sharded(make, placement)
            if value is None:
                with tf.device(devices.host()):
                    value = make()
            return self.place(value, placement)

    def _create_sharded(self, make: Callable[[], Any], placement: Placement) -> Any:
        """None if the initializer would have to hold the whole variable on some device."""
        mesh = placement.mesh
        if not mesh.splits(placement.spec):
            return None
        computed = []

        def make_sharded() -> Any:
            computed.append(make())
            if not tf.is_symbolic_tensor(computed[-1]):
                raise TypeError("There is nothing left to partition.")
            return self.constrain(computed[-1], mesh, placement.spec)

        try:
            function = tf.function(make_sharded, autograph=False).get_concrete_function()
        except Exception:  # noqa: BLE001
            # It needs concrete values, or gave one. If it is simply broken, it raises again.
            return computed[-1] if computed and not tf.is_symbolic_tensor(computed[-1]) else None
        call = execution.Call(function.captured_inputs, mesh)
        program = execution.partition_function(function._inference_function, call)
        size = computed[-1].shape.num_elements() * computed[-1].dtype.size
        if program.largest_whole >= max(size, _SCALAR_LIKE_BYTES):
            with tf.device(devices.host()):
                return function()
        return call.run(program)[0]

    def stand_in(self, variable: Any, placement: Placement) -> Any:
        raise ValueError("A dry run needs JAX. Set KERAS_BACKEND=jax.")

    def store(self, variable: Any, value: Any) -> None:
        variables.store(variable, value)

    def stored_value(self, variable: Any) -> Any:
        return variable._value

    def train_flops(self, model: Any, batch: Any) -> float:
        return model_flops(trace_step(model, "train", batch)[0])

    def label_ops(self, layer_path: str) -> None:
        reports.label_ops(layer_path)
