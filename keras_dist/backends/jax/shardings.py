"""Translation between our placements and JAX's shardings."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.padding import padded_copy
from keras_dist.core.spec import OpenSpec, pad, parse_spec, to_public
from keras_dist.core.types import Device, Tensor
from keras_dist.runtime.activation import patches


@functools.cache
def jax_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    patches.ensure()
    return jax.sharding.Mesh(np.array(mesh.devices).reshape(mesh.shape), mesh.axis_names)


@functools.cache
def sharding(mesh: Mesh, spec: OpenSpec) -> NamedSharding:
    entries = (
        PartitionSpec.UNCONSTRAINED if axes is None else to_public((axes,))[0] for axes in spec
    )
    return NamedSharding(jax_mesh(mesh), PartitionSpec(*entries))


def placement_of(x: Tensor) -> Placement | None:
    found = getattr(x, "sharding", None)
    return _placement(found, x.ndim) if isinstance(found, NamedSharding) else None


@functools.cache
def _placement(found: Any, rank: int) -> Placement:
    devices = found.mesh.devices
    mesh = Mesh(devices.shape, tuple(found.mesh.axis_names), tuple(devices.flat))
    return Placement(mesh, pad(parse_spec(list(found.spec)), rank))


@functools.cache
def can_run(device: Device) -> bool:
    """Whether a device is real, and not compile-only."""
    try:
        return device in jax.devices(device.platform)
    except RuntimeError:
        return False


def own_device(mesh: Mesh) -> Device:
    """Returns the mesh's first device that this process can use, or else its first."""
    devices: tuple[Device, ...] = mesh.devices
    own = (x for x in devices if can_run(x) and x.process_index == jax.process_index())
    return next(own, mesh.devices[0])


def check_can_run(mesh: Mesh) -> None:
    if not can_run(mesh.devices[0]):
        raise ValueError(
            f"The devices of the mesh {mesh} come from gpu_devices() or tpu_devices(), so they "
            "compile but hold no data. Build the model inside keras_dist.dry_run(), or use real "
            "devices."
        )


def from_host(array: np.ndarray, placement: Placement) -> jax.Array:
    mesh, spec = placement.mesh, placement.spec
    each = mesh.shard_shape(array.shape, spec)
    # A copy, because on a CPU the device would share memory that the caller may change.
    return jax.make_array_from_callback(
        mesh.padded_shape(array.shape, spec),
        sharding(mesh, spec),
        lambda box: padded_copy(array[box], each),
    )
