"""The group and instance keys of TensorFlow's collectives, and the ranks of their devices."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tensorflow.python.eager import context, execute

from keras_dist.backends.tensorflow.spmd.builder import Builder

# Far from the keys that DTensor and tf.distribute count up from zero.
_FIRST_KEY = 2**29
_instances = {False: itertools.count(_FIRST_KEY), True: itertools.count(2 * _FIRST_KEY)}
failures = {False: 0, True: 0}
"""The number of failed runs with collectives, keyed by whether they spanned processes."""


class Group(NamedTuple):
    key: int
    ranks: tuple[int, ...]
    """Each member's position in the results of a collective."""


def can_use_nccl(devices: Sequence[str]) -> bool:
    """Whether to use NCCL, not TensorFlow's ring: on GPUs, until a failed step takes it down."""
    return all("GPU" in name for name in devices) and not any(failures.values())


def next_instance(is_shared: bool) -> int:
    """Returns a new instance key. Processes agree, as they write shared programs in one order."""
    return next(_instances[is_shared])


def key_of(members: Sequence[str]) -> int:
    return _FIRST_KEY + zlib.crc32(" ".join(members).encode()) % (3 * _FIRST_KEY)


@functools.cache
def group_of(members: tuple[str, ...]) -> Group:
    """Returns a group's key and ranks. The runtime picks the ranks, so an all-gather reads them."""
    key, builder, results = key_of(members), Builder([]), []
    for index, name in enumerate(members):
        if builder.is_own(name):
            on = builder.on(name)
            inputs = [on.const(np.array([index], np.int64)), *map(on.ints, (len(members), key, 0))]
            results.append(on.op("CollectiveGatherV2", *inputs, [], communication_hint="ring"))
    builder.finish(results)
    runtime = context.context()
    runtime.add_function_def(builder.function)
    with context.eager_mode(), runtime.device(None):
        order = execute.quick_execute(builder.name, len(results), [], (), runtime)[0].numpy()
    context.remove_function(builder.name)
    return Group(key, tuple(np.argsort(order).tolist()))
