"""`DeviceMesh`, and resolving the devices that it is given."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.cluster.startup import join_if_launched, join_runtimes_processes
from keras_dist.cluster.topology import platform_of_device
from keras_dist.core.export import export
from keras_dist.core.mesh import Mesh, fill_sizes, parse_axis_names, parse_sizes
from keras_dist.core.types import Device, Size

_public_meshes: weakref.WeakValueDictionary[Mesh, DeviceMesh] = weakref.WeakValueDictionary()


@export
class DeviceMesh(keras.distribution.DeviceMesh):
    """Devices arranged in a grid with named axes.

    Args:
        shape: The size of each axis. One may be -1, and takes the remaining devices.
        axis_names: A name for each axis.
        devices: Names from `list_devices()`, in row-major order. By default, all of them.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    ```
    """

    def __init__(
        self,
        shape: Sequence[int],
        axis_names: Sequence[str],
        devices: Iterable[Device] | None = None,
    ):
        sizes = parse_sizes(shape, "A mesh's shape")
        names = parse_axis_names(axis_names, len(sizes))
        given = flat_devices(devices)
        filled = fill_sizes(sizes, len(given))
        if filled is None:
            raise ValueError(
                f"A mesh of shape {sizes} does not fit {len(given)} device(s). Change the shape, "
                "pass some of the devices as `devices`, or make more with "
                "keras_dist.use_virtual_devices(n)."
            )
        super().__init__(filled, names, given)
        self.abstract_mesh = Mesh(filled, names, resolve_devices(given))
        _public_meshes.setdefault(self.abstract_mesh, self)

    @property
    def backend_mesh(self) -> Any:
        """The `jax.sharding.Mesh` or `dtensor.Mesh`."""
        return backend().arrays.native_mesh(self.abstract_mesh)

    def __eq__(self, other: object) -> bool:
        is_mesh = isinstance(other, keras.distribution.DeviceMesh)
        return is_mesh and as_mesh(other).abstract_mesh == self.abstract_mesh

    def __hash__(self) -> int:
        return hash(self.abstract_mesh)

    def __deepcopy__(self, memo: object) -> DeviceMesh:
        return self

    def __getstate__(self) -> dict[str, Any]:
        names = list(map(backend().devices.name_of, self.abstract_mesh.devices))
        devices = np.reshape(names, self.shape)
        return {**vars(self), "abstract_mesh": None, compat.MESH_DEVICES: devices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        devices = resolve_devices(flat_devices(self.devices))
        self.abstract_mesh = Mesh(tuple(self.shape), tuple(self.axis_names), devices)


def flat_devices(devices: Any) -> list[Device]:
    join_if_launched()
    if devices is None:
        return backend().devices.list_devices(None)
    if isinstance(devices, str) or not hasattr(devices, "__iter__"):
        raise TypeError(f"devices must be a list of devices, but is {devices!r}.")
    nested = devices.tolist() if isinstance(devices, np.ndarray) else list(devices)
    return [
        device
        for item in nested
        for device in (flat_devices(item) if isinstance(item, list | np.ndarray) else [item])
    ]


def resolve_devices(devices: Sequence[Device]) -> tuple[Size, ...]:
    resolved = tuple(map(backend().devices.resolve, devices))
    if None in resolved:
        raise ValueError(
            f"There is no device {devices[resolved.index(None)]!r}. "
            f"The devices are {backend().devices.list_devices(None)}."
        )
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"A mesh can hold each device only once, but got {list(devices)}.")
    if len(set(map(platform_of_device, resolved))) > 1:
        raise ValueError(f"A mesh's devices must be of one type, but are {list(devices)}.")
    if resolved:
        join_runtimes_processes(resolved)
    return resolved


def as_mesh(mesh: keras.distribution.DeviceMesh) -> DeviceMesh:
    if isinstance(mesh, DeviceMesh):
        return mesh
    if isinstance(mesh, keras.distribution.DeviceMesh):
        return DeviceMesh(mesh.shape, tuple(mesh.axis_names), mesh.devices)
    raise TypeError(f"Expected a DeviceMesh, but got {mesh!r}.")


def public_mesh(mesh: Mesh) -> DeviceMesh:
    """Returns the user's own `DeviceMesh` for this mesh, or else a new one."""
    known = _public_meshes.get(mesh)
    return DeviceMesh(mesh.shape, mesh.axis_names, mesh.devices) if known is None else known


def check_same_mesh(first: DeviceMesh, second: DeviceMesh, subject: str) -> None:
    if first.abstract_mesh != second.abstract_mesh:
        described = (
            f"{m.abstract_mesh} over {m.devices.ravel().tolist()}" for m in (first, second)
        )
        raise ValueError(f"{subject} differ: {' and '.join(described)}. Use one mesh for both.")
