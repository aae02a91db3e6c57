"""Which process holds which devices and shards."""

import functools

from keras_dist.backends import backend
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import used_axes


def process_count() -> int:
    return backend().processes.count()


def process_index() -> int:
    return backend().processes.index()


def is_first_process() -> bool:
    return process_index() == 0


def spans_processes(mesh: Mesh) -> bool:
    return process_count() > 1 and len(owners(mesh)) > 1


@functools.cache
def owners(mesh: Mesh) -> dict[int, list[int]]:
    """Maps each process to the indices of its devices in the mesh."""
    found: dict[int, list[int]] = {}
    for index, device in enumerate(mesh.devices):
        found.setdefault(backend().processes.owner_of(device), []).append(index)
    return dict(sorted(found.items()))


@functools.cache
def is_spread(placement: Placement | None) -> bool:
    """Whether some process lacks one of the shards."""
    if placement is None or not spans_processes(placement.mesh):
        return False
    mesh, axes = placement.mesh, used_axes(placement.spec)
    held = ({mesh.shard_index(device, axes) for device in own} for own in owners(mesh).values())
    return any(len(shards) < mesh.count(axes) for shards in held)
