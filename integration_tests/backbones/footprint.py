"""How weights are spread, read from the backend's shards and not from keras_dist's records."""

import collections
import dataclasses
import math

import keras
import numpy as np


@dataclasses.dataclass(frozen=True)
class Footprint:
    """How a model's weights are spread over the devices.

    Attributes:
        device_share: the share of all weight bytes that the fullest device holds.
        sharded_matrix_share: the share of matrix (rank >= 2) bytes that no device holds whole.
        whole_matrices: the paths of the other matrices, largest first.
    """

    device_share: float
    sharded_matrix_share: float
    whole_matrices: list[str]


def measure(variables) -> Footprint:
    """Measures the shards of `variables` that the devices hold now."""
    bytes_by_device = collections.Counter()
    matrices, whole_matrices = [], []
    for variable in variables:
        shards = _shard_bytes_by_device(variable)
        bytes_by_device.update(shards)
        if len(variable.shape) >= 2:
            matrices.append(variable)
            if max(shards.values()) == _bytes(variable):
                whole_matrices.append(variable)
    whole_matrices.sort(key=_bytes, reverse=True)
    return Footprint(
        device_share=max(bytes_by_device.values()) / sum(map(_bytes, variables)),
        sharded_matrix_share=1 - sum(map(_bytes, whole_matrices)) / sum(map(_bytes, matrices)),
        whole_matrices=[variable.path for variable in whole_matrices],
    )


def _bytes(variable):
    return math.prod(variable.shape) * np.dtype(variable.dtype).itemsize


def _shard_bytes_by_device(variable):
    if keras.backend.backend() == "jax":
        return {shard.device: shard.data.nbytes for shard in variable.value.addressable_shards}

    from tensorflow.experimental import dtensor

    value = variable.value.read_value()
    shards = dtensor.unpack(value) if dtensor.is_dtensor(value) else [value]
    return {shard.device: shard.numpy().nbytes for shard in shards}
