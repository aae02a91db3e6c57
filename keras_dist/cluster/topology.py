"""What a mesh's devices are, and how they are connected."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import psutil

from keras_dist.backends import backend
from keras_dist.backends.ownership import process_count
from keras_dist.cluster import meetings
from keras_dist.core.chips import CHIPS, GPUS, chip_named, is_cpu, rough_figures
from keras_dist.core.formatting import format_bytes
from keras_dist.core.hardware import GIB, Hardware, parse_bandwidth
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Device
from keras_dist.runtime.reporting import report

_MEMORY_IF_UNREPORTED = 16 * GIB


def hardware_of(devices: Sequence[Device]) -> Hardware:
    """Returns the devices' speeds and memory from the table of chips, or else rough figures."""
    kind, memory = backend().devices.describe(devices[0])
    chip = chip_named(kind)
    if chip is not None:
        return dataclasses.replace(chip, memory=memory) if memory else as_usable(chip)
    if kind.lower() == "cpu":
        sharing = slices_of(devices).count(slices_of(devices)[0])
        memory = psutil.virtual_memory().total // sharing
    return rough_figures(kind, memory or _MEMORY_IF_UNREPORTED)


def with_node_bandwidth(
    chip: Hardware, rate: float | str | None, devices: Sequence[Device]
) -> Hardware:
    """Returns `chip` with its share of a node's link to the other nodes, if `rate` gives that."""
    if rate is None:
        return chip
    each = parse_bandwidth(rate, "node_bandwidth") * len(set(slices_of(devices))) / len(devices)
    return dataclasses.replace(chip, dcn_bandwidth=each)


def known_memory(devices: Sequence[Device]) -> int | None:
    """Returns a device's memory in bytes, or None if it would be a guess."""
    hardware = hardware_of(devices)
    _, reported = backend().devices.describe(devices[0])
    return hardware.memory if hardware.name in CHIPS or is_cpu(hardware) or reported else None


def as_usable(chip: Hardware) -> Hardware:
    """Returns `chip` with its memory cut to the share that the backend allocates."""
    share = backend().devices.gpu_memory_share() if chip.name in GPUS else 1
    return dataclasses.replace(chip, memory=int(share * chip.memory))


def report_if_unknown(hardware: Hardware, *, strict: bool) -> None:
    if hardware.name not in CHIPS and not is_cpu(hardware):
        report(
            f"keras-dist has no figures for the chip {hardware.name!r}, so it plans with an A100's "
            f"speeds and {format_bytes(hardware.memory)} of memory. Give the real ones as "
            f"hardware=keras_dist.Hardware(...), or name one of {list(CHIPS)}.",
            strict=strict,
        )


def platform_of(mesh: Mesh) -> str:
    """Returns the mesh's platform, such as "tpu". In a dry run, this machine may have another."""
    return platform_of_device(mesh.devices[0])


def platform_of_device(device: Device) -> str:
    return backend().devices.name_of(device).partition(":")[0]


def slices_of(devices: Sequence[Device]) -> list[int]:
    """Returns each device's slice id. A slice is a set of devices on one fast network."""
    known = list(map(backend().devices.slice_of, devices))
    if None not in known:
        return cast(list[int], known)
    kind = platform_of_device(devices[0])
    owners = list(map(backend().processes.owner_of, devices))
    if kind == "tpu":
        return [0] * len(devices)
    # A process with several virtual CPUs stands for a node, and one with a single one for a GPU.
    if kind == "cpu" and len(backend().devices.list_devices("cpu")) > process_count():
        return owners
    return list(map(meetings.node_of, owners))


def slices_along(mesh: Mesh, axes: Axes) -> int:
    """The most slices that a group of devices along these axes is spread over."""
    groups: dict[int, set[int]] = {}
    for device, own in enumerate(slices_of(mesh.devices)):
        groups.setdefault(mesh.holder(device, axes, 0), set()).add(own)
    return max(map(len, groups.values()))
