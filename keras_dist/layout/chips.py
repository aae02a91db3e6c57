"""What a mesh's devices are, and how they are connected."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import psutil

from keras_dist.backends import backend
from keras_dist.specs.hardware import CHIPS, Hardware, chip_named, rough_figures
from keras_dist.specs.mesh import Mesh
from keras_dist.specs.spec import Axes


def hardware_of(devices: Sequence[Any]) -> Hardware:
    """From the table of chips or, for a device that is not in it, rough figures."""
    kind, memory = backend().describe_device(devices[0])
    chip = chip_named(kind)
    if chip is not None:
        return dataclasses.replace(chip, memory=memory or chip.memory)
    if kind.lower() == "cpu":
        sharing = slices_of(devices).count(backend().slice_of(devices[0]))
        memory = psutil.virtual_memory().total // sharing
    return rough_figures(kind, memory or CHIPS["v5e"].memory)


def platform_of(mesh: Mesh) -> str:
    """Such as "tpu". In a dry run it is not this process's own."""
    return backend().device_name(mesh.devices[0]).partition(":")[0]


def slices_of(devices: Sequence[Any]) -> list[int]:
    return list(map(backend().slice_of, devices))


def slices_along(mesh: Mesh, axes: Axes) -> int:
    """The most slices that a group of devices along these axes is spread over."""
    groups: dict[int, set[int]] = {}
    for device, own in enumerate(slices_of(mesh.devices)):
        groups.setdefault(mesh.holder(device, axes, 0), set()).add(own)
    return max(map(len, groups.values()))
