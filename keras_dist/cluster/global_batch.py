"""Assembling one global batch from several processes.

Each process hands its trainer arrays of the global shape, of which the devices take only their own
rows. The other rows may be zeros, which cost no memory until they are touched.
"""

import warnings
from typing import Any

import keras
import numpy as np

from keras_dist.backends import backend
from keras_dist.backends.batches import rows_of
from keras_dist.backends.ownership import owners, process_index
from keras_dist.cluster import meetings
from keras_dist.cluster.meetings import checksum
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.errors import DisagreementError
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import pad
from keras_dist.core.types import Nested, Tensor


def rows_by_process(roles: AxisRoles, count: int) -> dict[int, np.ndarray]:
    mesh = roles.mesh
    spec, rows = roles.batch_placement((count,)).spec, np.arange(count)
    return {
        process: np.unique(np.concatenate([rows[mesh.box(d, (count,), spec)] for d in devices]))
        for process, devices in owners(mesh).items()
    }


def scatter_rows(part: np.ndarray, rows: Any, count: int) -> np.ndarray:
    """An array of `count` rows that holds `part` at `rows`, and zeros elsewhere."""
    if len(part) == count:
        return part
    scattered = np.zeros((count, *part.shape[1:]), part.dtype)
    scattered[rows] = part
    return scattered


def batch_checksum(batch: Nested) -> int | None:
    arrays = [np.asarray(x) for x in keras.tree.flatten(batch) if _is_dense(x)]
    contents = (x.tolist() if x.dtype == object else x.tobytes() for x in arrays)
    return None if batch is None else checksum(*contents)


def check_same_batch(batch: Nested) -> None:
    """Raises unless every process has the same next batch. None means the end of the data."""
    sums = meetings.exchange("the next batch", batch_checksum(batch), meetings.long_timeout())
    if len(set(sums)) > 1:
        fault = "gives the processes different batches"
        if None in sums:
            fault = "ends earlier in some processes"
        raise DisagreementError(
            f"The data {fault}, so rows would be dropped and repeated. Every process must read the "
            "same global batches: give each shuffle and augmentation a seed, as in "
            "dataset.shuffle(n, seed=0). If each process brings its own part, give the "
            "distribution auto_shard_dataset=False."
        )


def _is_dense(x: Tensor) -> bool:
    return hasattr(x, "__array__") and "Ragged" not in type(x).__name__


def warn_of_unequal_lengths(detail: str) -> None:
    warnings.warn(
        f"The processes have unequal numbers of batches ({detail}), so all end the epoch with the "
        "shortest, and the rest is not used. Give every process equally many.",
        stacklevel=2,
    )


def _as_numpy(x: Tensor) -> np.ndarray:
    return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else np.asarray(x)


def joined(part: Nested, roles: AxisRoles) -> Any:
    """Returns the global batch made of every process's part, or None if any has run out."""
    leaves = [x if x is None else _as_numpy(x) for x in keras.tree.flatten(part)]
    row_shapes = [x.shape[1:] for x in leaves if x is not None]
    described = None if part is None else [rows_of(leaves), row_shapes]
    parts = meetings.exchange("the next batch", described, meetings.long_timeout())
    if None in parts:
        if any(parts):
            warn_of_unequal_lengths(f"process {parts.index(None)} has no more")
        return None
    counts, shapes = zip(*parts, strict=True)
    if any(other != shapes[0] for other in shapes):
        raise DisagreementError(
            f"The processes' parts of a batch differ in more than their rows: {list(shapes)}. Pad "
            "them to the same shapes."
        )
    needed = rows_by_process(roles, sum(counts))
    is_in_place = tuple(map(len, needed.values())) == counts

    def join(x: Tensor) -> Tensor:
        if x is None or not x.ndim:
            return x
        if is_in_place:
            return scatter_rows(x, needed[process_index()], sum(counts))
        return _gathered(x, counts, roles.mesh)

    return keras.tree.pack_sequence_as(part, list(map(join, leaves)))


def _gathered(part: np.ndarray, counts: tuple[int, ...], mesh: Mesh) -> np.ndarray:
    """All-gathers the parts of a batch, for when devices need rows that another process read."""
    # All devices take part, because only then do CPUs run this after the step that is under way.
    devices = tuple(mesh.devices[i] for own in owners(mesh).values() for i in own)
    by_process = Mesh((len(counts), len(devices) // len(counts)), ("process", "device"), devices)
    stack = np.zeros((len(counts), max(counts), *part.shape[1:]), part.dtype)
    stack[process_index(), : len(part)] = part
    placement = Placement(by_process, pad((("process",),), stack.ndim))
    stack = backend().arrays.to_host(backend().arrays.place(stack, placement))
    return np.concatenate([own[:count] for own, count in zip(stack, counts, strict=True)])
