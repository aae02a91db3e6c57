"""JAX's devices, and their order in a mesh."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from keras_dist.backends.jax import gpus, shardings, tpus
from keras_dist.core.mesh import stack_slices
from keras_dist.core.types import Device, Shape

gpu_memory_share = gpus.memory_share
compile_only_gpus = gpus.compile_only_devices
compile_only_tpus = tpus.compile_only_devices


@functools.cache
def _devices_by_name(platform: str | None) -> dict[str, Any]:
    try:
        return {name_of(device): device for device in jax.devices(platform)}
    except RuntimeError:
        if platform is None:
            raise
        return {}


def use_virtual_devices(count: int) -> bool:
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        return jax.local_device_count("cpu") == count
    return True


def list_devices(device_type: str | None) -> list[str]:
    return list(_devices_by_name(device_type))


def resolve(device: Device) -> Hashable | None:
    if isinstance(device, jax.Device):
        return device
    platform, _, index = str(device).lower().partition(":")
    return _devices_by_name(platform).get(f"{platform}:{index or 0}")


def name_of(device: Device) -> str:
    return f"{device.platform}:{device.id}"


def describe(device: Device) -> tuple[str, int | None]:
    own = shardings.can_run(device) and device.process_index == jax.process_index()
    return device.device_kind, ((own and device.memory_stats()) or {}).get("bytes_limit")


def memory_in_use(device: Device) -> tuple[int, int] | None:
    stats = device.memory_stats() if device.platform != "cpu" else None
    return (stats["bytes_in_use"], stats["peak_bytes_in_use"]) if stats else None


def slice_of(device: Device) -> int | None:
    if device.platform == "gpu" and not shardings.can_run(device):
        return device.process_index  # One process per node. `slice_index` is always 0 here.
    # XLA gives GPUs of one node, or of one NVLink domain, the same index.
    return None if device.platform == "cpu" else getattr(device, "slice_index", None)


def arrange(ici: Shape, dcn: Shape, slices: list[list[Device]]) -> np.ndarray:
    if slices[0][0].platform != "tpu":
        return stack_slices(ici, dcn, slices)
    devices = [device for members in slices for device in members]
    if len(slices) == 1:
        mesh = mesh_utils.create_device_mesh(ici, devices, allow_split_physical_axes=True)
    else:
        mesh = mesh_utils.create_hybrid_device_mesh(
            ici, dcn, devices, allow_split_physical_axes=True
        )
    return np.apply_along_axis(_as_path, -1, mesh.reshape(-1, ici[-1])).reshape(mesh.shape)


def _as_path(group: np.ndarray) -> np.ndarray:
    """Orders a block of TPU chips, which JAX may list row by row, so that each adjoins the next."""
    coords = np.array([device.coords for device in group])
    if (np.abs(np.diff(coords, axis=0)).sum(axis=1) <= 1).all():
        return group
    coords -= coords.min(axis=0)
    # Every other row runs backwards.
    turns = np.cumsum(coords, axis=1) - coords
    return group[np.lexsort(np.where(turns % 2, -coords, coords).T[::-1])]
