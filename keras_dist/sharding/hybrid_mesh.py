"""A mesh whose devices are ordered to match the physical network."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from keras_dist.backends import backend
from keras_dist.cluster.topology import platform_of_device, slices_of
from keras_dist.core.export import export
from keras_dist.core.mesh import fill_sizes, parse_axis_names, parse_sizes
from keras_dist.core.types import Device
from keras_dist.runtime.reporting import report
from keras_dist.sharding.device_mesh import DeviceMesh, flat_devices, resolve_devices

_ALWAYS = ("data", "fsdp", "tensor")


@export
class HybridMesh(DeviceMesh):
    """A `DeviceMesh` over one or more slices, whose later axes join the closest devices.

    A slice is a set of devices on one fast network (ICI): a TPU slice, or the GPUs of one node or
    NVLink domain. The slow network (DCN) joins slices. An axis's size is its DCN size times its ICI
    size.

    Args:
        ici_mesh_shape: Each axis's size inside a slice. One may be -1.
        dcn_mesh_shape: Each axis's size across slices. One may be -1.
        axis_names: A name for each axis, from the least network traffic to the most.
        devices: By default, all of them.

    ```python
    mesh = keras_dist.HybridMesh((1, -1), (-1, 1), ("data", "fsdp"))
    ```
    """

    def __init__(
        self,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int],
        axis_names: Sequence[str],
        devices: Iterable[Device] | None = None,
    ):
        ici = parse_sizes(ici_mesh_shape, "The sizes inside a slice (ICI)")
        dcn = parse_sizes(dcn_mesh_shape, "The sizes across slices (DCN)")
        if len(ici) != len(dcn):
            raise ValueError(f"The ICI sizes {ici} and the DCN sizes {dcn} must be equally many.")
        names = parse_axis_names(axis_names, len(ici))
        given = flat_devices(devices)
        as_given = dict(zip(resolve_devices(given), given, strict=True))
        resolved = list(as_given)
        slices = _groups(resolved, slices_of(resolved))
        if len(set(sizes := list(map(len, slices)))) != 1:
            raise ValueError(
                f"Every slice must bring equally many devices, but they bring {sizes}."
            )
        if not _fits(ici, dcn, slices):  # The sizes may count each process of a node as a slice.
            by_process = _groups(resolved, list(map(backend().processes.owner_of, resolved)))
            is_finer = len(by_process) > len(slices) and platform_of_device(resolved[0]) != "tpu"
            slices = by_process if is_finer and _fits(ici, dcn, by_process) else slices
        self.ici_mesh_shape, self.dcn_mesh_shape = _fill(ici, dcn, names, slices)

        arranged = backend().devices.arrange(self.ici_mesh_shape, self.dcn_mesh_shape, slices)
        super().__init__(arranged.shape, names, [as_given[device] for device in arranged.flat])
        if "tensor" in names and self.dcn_mesh_shape[names.index("tensor")] > 1:
            warn_of_tensor_axis_across_slices("tensor")

    @classmethod
    def from_parallelism(
        cls,
        ici_data_parallelism: int = 1,
        ici_fsdp_parallelism: int = -1,
        ici_tensor_parallelism: int = 1,
        dcn_data_parallelism: int = -1,
        dcn_fsdp_parallelism: int = 1,
        dcn_tensor_parallelism: int = 1,
        devices: Iterable[Device] | None = None,
        *,
        ici_context_parallelism: int = 1,
        dcn_context_parallelism: int = 1,
        ici_expert_parallelism: int = 1,
        dcn_expert_parallelism: int = 1,
        ici_pipeline_parallelism: int = 1,
        dcn_pipeline_parallelism: int = 1,
    ) -> HybridMesh:
        """A mesh with the axes `("data", "fsdp", "tensor")`. One size in each group may be -1.

        By default, FSDP takes the devices of a slice and only the data axis crosses slices. The
        axis `"pipeline"` comes before `"fsdp"`, and `"expert"` and `"context"` before `"tensor"`,
        each only if its size is above 1.

        ```python
        mesh = keras_dist.HybridMesh.from_parallelism(ici_tensor_parallelism=2)
        ```
        """
        sizes = {
            "data": (ici_data_parallelism, dcn_data_parallelism),
            "pipeline": (ici_pipeline_parallelism, dcn_pipeline_parallelism),
            "fsdp": (ici_fsdp_parallelism, dcn_fsdp_parallelism),
            "expert": (ici_expert_parallelism, dcn_expert_parallelism),
            "context": (ici_context_parallelism, dcn_context_parallelism),
            "tensor": (ici_tensor_parallelism, dcn_tensor_parallelism),
        }
        devices = flat_devices(devices)
        while True:  # A size of -1 may turn out to be 1.
            sizes = {name: x for name, x in sizes.items() if name in _ALWAYS or x != (1, 1)}
            ici, dcn = zip(*sizes.values(), strict=True)
            mesh = cls(ici, dcn, tuple(sizes), devices)
            filled = zip(mesh.ici_mesh_shape, mesh.dcn_mesh_shape, strict=True)
            sizes = dict(zip(sizes, filled, strict=True))
            if all(name in _ALWAYS or pair != (1, 1) for name, pair in sizes.items()):
                return mesh


def warn_of_tensor_axis_across_slices(axis: str, *, strict: bool = False) -> None:
    report(
        f"The tensor axis {axis!r} crosses slices, so every layer's activations travel over the "
        "slow network between them. Keep it inside a slice, and put the data axis across slices.",
        strict=strict,
    )


def _groups(devices: Sequence[Device], labels: Sequence[int]) -> list[list[Device]]:
    members = defaultdict(list)
    for device, label in zip(devices, labels, strict=True):
        members[label].append(device)
    return [members[label] for label in sorted(members)]


def _fits(ici: tuple[int, ...], dcn: tuple[int, ...], slices: list[list[Device]]) -> bool:
    are_alike = len(set(map(len, slices))) == 1
    return are_alike and bool(fill_sizes(ici, len(slices[0])) and fill_sizes(dcn, len(slices)))


def _fill(
    ici: tuple[int, ...], dcn: tuple[int, ...], names: Sequence[str], slices: list[list[Device]]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    per_slice = len(slices[0])
    filled_ici, filled_dcn = fill_sizes(ici, per_slice), fill_sizes(dcn, len(slices))
    if filled_ici and filled_dcn:
        return filled_ici, filled_dcn

    def spelled(sizes: tuple[int, ...]) -> str:
        return ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))

    raise ValueError(
        f"The sizes do not multiply up to the {per_slice * len(slices)} device(s), which are "
        f"{len(slices)} slice(s) of {per_slice}. The ICI sizes ({spelled(ici)}) must multiply to "
        f"{per_slice}, and the DCN sizes ({spelled(dcn)}) to {len(slices)}. Slices come from the "
        "devices; to lay out one slice's devices freely, use DeviceMesh."
    )
