"""Listing devices, and creating virtual or compile-only ones."""

import operator

from keras_dist.backends import backend
from keras_dist.cluster.startup import join_if_launched
from keras_dist.core.chips import parse_gpu_topology
from keras_dist.core.export import export
from keras_dist.core.tpus import parse_topology
from keras_dist.core.types import Device

_MOST_GPUS = 2**16


@export
def use_virtual_devices(n: int) -> None:
    """Splits this process's CPU into `n` devices, to try sharding without accelerators.

    Call it before anything is computed and before devices are listed.

    Args:
        n: The number of devices.

    ```python
    keras_dist.use_virtual_devices(8)
    ```
    """
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"The number of virtual devices must be an integer, but is {n!r}.")
    if n < 1:
        raise ValueError(f"The number of virtual devices must be at least 1, but is {n}.")
    if not backend().devices.use_virtual_devices(operator.index(n)):
        raise TooLateError(
            f"use_virtual_devices({n}) came too late: the backend has already started, with "
            f"{len(list_devices('cpu'))} CPU device(s). Call it first, before any tensor, model or "
            "mesh is made and before devices are listed."
        )


class TooLateError(RuntimeError, ValueError):
    """Raised when the backend has already fixed its devices."""


@export
def list_devices(device_type: str | None = None) -> list[str]:
    """The names of the devices, such as `"gpu:0"`.

    Args:
        device_type: `"cpu"`, `"gpu"` or `"tpu"`. By default, the accelerators if there are any.

    Returns:
        An empty list if there is no device of that type.

    ```python
    keras_dist.list_devices("cpu")  # ['cpu:0', 'cpu:1', ...]
    ```
    """
    join_if_launched()
    if device_type is None:
        return backend().devices.list_devices(None)
    if not isinstance(device_type, str) or device_type.lower() not in ("cpu", "gpu", "tpu"):
        raise ValueError(f"device_type must be 'cpu', 'gpu' or 'tpu', but is {device_type!r}.")
    return backend().devices.list_devices(device_type.lower())


@export
def tpu_devices(topology: str, num_slices: int = 1) -> list[Device]:
    """Returns compile-only TPU devices for a mesh. They need no TPU, and cannot run anything.

    It needs the JAX backend and the `tpu` extra.

    Args:
        topology: One slice, such as `"v4-8"`, `"v5e-256"`, `"v5p-128"` or `"v6e-16"`, or its grid
            of chips, such as `"v4:2x2x4"`.
        num_slices: How many such slices.

    ```python
    mesh = keras_dist.HybridMesh.from_parallelism(devices=keras_dist.tpu_devices("v5e-8", 2))
    ```
    """
    parsed = parse_topology(topology)
    _check_count("num_slices", num_slices)
    return backend().devices.compile_only_tpus(parsed, num_slices)


@export
def gpu_devices(topology: str, num_nodes: int = 1) -> list[Device]:
    """Returns compile-only NVIDIA GPUs for a mesh. They need no GPU, and cannot run anything.

    It needs the JAX backend and the `cuda` extra.

    Args:
        topology: One node, such as `"h100-8"`: `a100`, `a100-40gb`, `h100`, `h200`, `b200`, `l4` or
            `t4`, and how many.
        num_nodes: How many such nodes.

    ```python
    mesh = keras_dist.HybridMesh.from_parallelism(devices=keras_dist.gpu_devices("h100-8", 2))
    ```
    """
    chip, per_node = parse_gpu_topology(topology)
    _check_count("num_nodes", num_nodes)
    if per_node * num_nodes > _MOST_GPUS:
        raise ValueError(f"{num_nodes} nodes of {topology!r} are more than {_MOST_GPUS} GPUs.")
    return backend().devices.compile_only_gpus(chip, per_node, num_nodes)


def _check_count(argument: str, count: object) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"{argument} must be a positive integer, but is {count!r}.")
