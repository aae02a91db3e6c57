"""One global batch from several processes.

Each process hands its trainer arrays of the global shape, of which the devices take only their own
rows. The other rows may be zeros, which cost no memory until they are touched.
"""

import warnings
from typing import Any

import keras
import numpy as np

from keras_dist.backends import backend, cluster
from keras_dist.backends.batches import rows_of
from keras_dist.model.policy import Policy
from keras_dist.cluster.startup import checksum
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import pad


def rows_by_process(policy: Policy, count: int) -> dict[int, np.ndarray]:
    mesh = policy.grid
    spec, rows = mesh.fit((count,), policy.batch_spec(1)), np.arange(count)
    return {
        process: np.unique(np.concatenate([rows[mesh.box(d, (count,), spec)] for d in devices]))
        for process, devices in cluster.owners(mesh).items()
    }


def among_zeros(part: np.ndarray, rows: Any, count: int) -> np.ndarray:
    if len(part) == count:
        return part
    whole = np.zeros((count, *part.shape[1:]), part.dtype)
    whole[rows] = part
    return whole


def batch_checksum(batch: Any) -> int | None:
    arrays = [np.asarray(x) for x in keras.tree.flatten(batch) if _is_dense(x)]
    contents = (x.tolist() if x.dtype == object else x.tobytes() for x in arrays)
    return None if batch is None else checksum(*contents)


def check_same_batch(batch: Any) -> None:
    """None stands for the end of the data."""
    sums = cluster.exchange("the next batch", batch_checksum(batch), cluster.long_timeout())
    if len(set(sums)) > 1:
        fault = (
            "ends earlier in some processes"
            if None in sums
            else "gives the processes different batches"
        )
        raise cluster.DisagreementError(
            f"The data {fault}, so rows would be dropped and repeated. Every process must read the "
            "same global batches: give each shuffle and augmentation a seed, as in "
            "dataset.shuffle(n, seed=0). If each process brings its own part, give the "
            "distribution auto_shard_dataset=False."
        )


def _is_dense(x: Any) -> bool:
    return hasattr(x, "__array__") and "Ragged" not in type(x).__name__


def warn_of_unequal_lengths(detail: str) -> None:
    warnings.warn(
        f"The processes have unequal numbers of batches ({detail}), so all end the epoch with the "
        "shortest, and the rest is not used. Give every process equally many.",
        stacklevel=2,
    )


def joined(part: Any, policy: Policy) -> Any:
    """The global batch of each process's part. None as soon as one has none."""
    leaves = [
        x
        if x is None
        else keras.ops.convert_to_numpy(x)
        if keras.ops.is_tensor(x)
        else np.asarray(x)
        for x in keras.tree.flatten(part)
    ]
    described = (
        None if part is None else [rows_of(leaves), [x.shape[1:] for x in leaves if x is not None]]
    )
    parts = cluster.exchange("the next batch", described, cluster.long_timeout())
    if None in parts:
        if any(parts):
            warn_of_unequal_lengths(f"process {parts.index(None)} has no more")
        return None
    counts, shapes = zip(*parts, strict=True)
    if any(other != shapes[0] for other in shapes):
        raise cluster.DisagreementError(
            f"The processes' parts of a batch differ in more than their rows: {list(shapes)}. Pad "
            "them to the same shapes."
        )
    needed = rows_by_process(policy, sum(counts))
    is_in_place = tuple(map(len, needed.values())) == counts

    def join(x: Any) -> Any:
        if x is None or not x.ndim:
            return x
        if is_in_place:
            return among_zeros(x, needed[cluster.process_index()], sum(counts))
        return _gathered(x, counts, policy.grid)

    return keras.tree.pack_sequence_as(part, list(map(join, leaves)))


def _gathered(part: np.ndarray, counts: tuple[int, ...], mesh: Mesh) -> np.ndarray:
    """For when the devices of a process need rows that another has brought."""
    # All devices take part, because only then do CPUs run this after the step that is under way.
    devices = tuple(mesh.devices[i] for own in cluster.owners(mesh).values() for i in own)
    by_process = Mesh((len(counts), len(devices) // len(counts)), ("process", "device"), devices)
    stack = np.zeros((len(counts), max(counts), *part.shape[1:]), part.dtype)
    stack[cluster.process_index(), : len(part)] = part
    placement = Placement(by_process, pad((("process",),), stack.ndim))
    stack = backend().to_host(backend().place(stack, placement))
    return np.concatenate([own[:count] for own, count in zip(stack, counts, strict=True)])
