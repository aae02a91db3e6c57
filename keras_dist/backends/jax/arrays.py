"""The backend protocol on JAX."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from keras_dist.backends.jax import gpus, shardings, stand_ins
from keras_dist.backends.jax.create import create
from keras_dist.backends.jax.flops import model_flops
from keras_dist.backends.jax.manual import JaxManual
from keras_dist.backends.jax.processes import JaxProcesses, gather_on_conversion, to_host
from keras_dist.backends.jax.tracer import trace_step
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec, close, whole


@functools.cache
def _devices_by_name(platform: str | None) -> dict[str, Any]:
    try:
        return {f"{device.platform}:{device.id}": device for device in jax.devices(platform)}
    except RuntimeError:
        if platform is None:
            raise
        return {}


class JaxBackend:
    manual = JaxManual()
    processes = JaxProcesses()

    def use_virtual_devices(self, count: int) -> bool:
        try:
            jax.config.update("jax_num_cpu_devices", count)
        except RuntimeError:
            return jax.local_device_count("cpu") == count
        return True

    def list_devices(self, device_type: str | None) -> list[str]:
        return list(_devices_by_name(device_type))

    def resolve_device(self, device: Any) -> Hashable | None:
        if isinstance(device, jax.Device):
            return device
        platform, _, index = str(device).lower().partition(":")
        return _devices_by_name(platform).get(f"{platform}:{index or 0}")

    def device_name(self, device: Any) -> str:
        return f"{device.platform}:{device.id}"

    def describe_device(self, device: Any) -> tuple[str, int | None]:
        own = shardings.can_run(device) and device.process_index == jax.process_index()
        return device.device_kind, ((own and device.memory_stats()) or {}).get("bytes_limit")

    def gpu_memory_share(self) -> float:
        return gpus.memory_share()

    def slice_of(self, device: Any) -> int | None:
        if device.platform == "gpu" and not shardings.can_run(device):
            return device.process_index  # Each stands for a node, and all claim the first slice.
        # XLA gives GPUs of one node, or of one NVLink domain, the same index.
        return None if device.platform == "cpu" else getattr(device, "slice_index", None)

    def order_for_network(self, shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
        if devices[0].platform != "tpu":
            return np.array(devices).reshape(shape)
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return np.apply_along_axis(_as_path, -1, grid)

    def native_mesh(self, mesh: Mesh) -> Any:
        return shardings.jax_mesh(mesh)

    def native_layout(self, placement: Placement) -> Any:
        return shardings.sharding(placement.mesh, placement.spec)

    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def is_traced(self, x: Any) -> bool:
        return isinstance(x, jax.core.Tracer)

    def read(self, x: Any) -> Any:
        return x if self.is_tensor(x) else x.todense()

    def placement_of(self, x: Any) -> Placement | None:
        return shardings.placement_of(x)

    def host_array(self, value: Any, dtype: str | None) -> np.ndarray:
        array = np.asarray(value)
        return array.astype(jax.dtypes.canonicalize_dtype(dtype or array.dtype), copy=False)

    def to_host(self, x: Any) -> np.ndarray:
        return to_host(x)

    def samples(self, variable: Any, mesh: Mesh) -> dict[int, np.ndarray]:
        def start_of(data: Any) -> np.ndarray:
            is_view = next(iter(data.devices())).platform == "cpu"
            return np.asarray((np.asarray(data) if is_view else data).ravel()[:64])

        shards = variable._value.addressable_shards
        with jax.core.eval_context():
            return {mesh.devices.index(shard.device): start_of(shard.data) for shard in shards}

    def place(self, value: Any, placement: Placement) -> Any:
        target = self.native_layout(placement)
        shardings.check_can_run(placement.mesh)
        if not target.is_fully_addressable:
            gather_on_conversion()
        if isinstance(value, jax.Array):
            if value.is_fully_addressable and target.is_fully_addressable:
                return jax.device_put(value, target)
            now = self.placement_of(value)
            if now and now.mesh.devices == placement.mesh.devices:
                return jax.device_put(value, target)
            value = to_host(value)  # JAX cannot move an array between any two sets of processes.
        return shardings.from_host(self.host_array(value, None), target)

    def constrain(self, x: Any, mesh: Mesh, spec: OpenSpec) -> Any:
        if not self.is_traced(x):
            if not shardings.can_run(mesh.devices[0]):
                return x  # A constant in a dry run.
            now = self.placement_of(x)
            closed = close(spec, now.spec if now and now.mesh == mesh else whole(x.ndim))
            return self.place(x, Placement(mesh, mesh.fit(x.shape, closed)))
        if jax.sharding.get_abstract_mesh().manual_axes:
            return x  # Inside the user's own `shard_map`, tensors are single shards.
        if not is_staged(x):
            # Under `grad` or `vmap` with no `jit`, arrays exist, so their shards must be even.
            spec = mesh.fit(x.shape, close(spec, whole(x.ndim)))
        elif not shardings.uneven_shards_allowed():
            fitted = mesh.fit(x.shape, close(spec, whole(x.ndim)))
            spec = tuple(axes and kept for axes, kept in zip(spec, fitted, strict=True))
        return jax.lax.with_sharding_constraint(x, shardings.sharding(mesh, spec))

    def create(self, make: Callable[[], Any], placement: Placement) -> Any:
        shardings.check_can_run(placement.mesh)
        with jax.core.eval_context():
            if not placement.mesh.splits(placement.spec):
                return self.place(make(), placement)
            if self.processes.count() > 1:
                gather_on_conversion()
            return create(make, self.native_layout(placement))

    def stand_in(self, variable: Any, placement: Placement) -> Any:
        stand_ins.adopt(variable)
        dtype = jax.dtypes.canonicalize_dtype(variable.dtype)
        return jax.ShapeDtypeStruct(variable.shape, dtype, sharding=self.native_layout(placement))

    def store(self, variable: Any, value: Any) -> None:
        variable._value = value

    def stored_value(self, variable: Any) -> Any:
        return variable._value

    def train_flops(self, model: Any, batch: Any) -> float:
        return model_flops(trace_step(model, "train", batch).jaxpr)

    def label_ops(self, layer_path: str) -> None:
        """JAX's partitioner takes every op, so there is nothing to report."""


def _as_path(group: np.ndarray) -> np.ndarray:
    """JAX picks adjacent chips for the last axis, but may list a block of them row by row."""
    coords = np.array([device.coords for device in group])
    if (np.abs(np.diff(coords, axis=0)).sum(axis=1) <= 1).all():
        return group
    coords -= coords.min(axis=0)
    # Every other row runs backwards.
    turns = np.cumsum(coords, axis=1) - coords
    return group[np.lexsort(np.where(turns % 2, -coords, coords).T[::-1])]


def is_staged(tracer: Any) -> bool:
    """Whether a tracer stands for a value in a program, and not for an array that exists."""
    trace = getattr(tracer, "_trace", None)
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
