"""The keys under which the devices of a collective find each other, and their order in it."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from keras_dist.backends.tensorflow.spmd import opdefs
from keras_dist.backends.tensorflow.spmd.builder import Builder

# Far from the keys that DTensor and tf.distribute count up from zero.
_FIRST_KEY = 2**29
_instances = {False: itertools.count(_FIRST_KEY), True: itertools.count(2 * _FIRST_KEY)}
failures = {False: 0, True: 0}
"""Runs with collectives that have failed, by whether several processes shared them."""


class Group(NamedTuple):
    key: int
    ranks: tuple[int, ...]
    """For each member, its place in the runtime's results."""


def can_use_nccl(devices: Sequence[str]) -> bool:
    """A step that fails takes NCCL down for good. TensorFlow's own ring then stands in."""
    return all("GPU" in name for name in devices) and not any(failures.values())


def next_instance(is_shared: bool) -> int:
    """Processes write their shared programs in the same order, so they count those alike."""
    return next(_instances[is_shared])


def key_of(members: Sequence[str]) -> int:
    return _FIRST_KEY + zlib.crc32(" ".join(members).encode()) % (3 * _FIRST_KEY)


@functools.cache
def group_of(members: tuple[str, ...]) -> Group:
    """The runtime orders a group by names and links, so a first collective asks for that order."""
    key, builder, results = key_of(members), Builder([]), []
    for index, name in enumerate(members):
        if builder.is_own(name):
            on = builder.on(name)
            inputs = [on.const(np.array([index], np.int64)), *map(on.ints, (len(members), key, 0))]
            settings = {"T": tf.int64, "Nordering_token": 0, "communication_hint": "ring"}
            attrs = opdefs.attr_values("CollectiveGatherV2", settings)
            attrs = opdefs.complete_attrs("CollectiveGatherV2", attrs)
            results += builder.node("CollectiveGatherV2", inputs, attrs, name)[1]
    builder.finish(results)
    runtime = context.context()
    runtime.add_function_def(builder.function)
    with context.eager_mode(), runtime.device(None):
        order = execute.quick_execute(builder.name, len(results), [], (), runtime)[0].numpy()
    context.remove_function(builder.name)
    return Group(key, tuple(np.argsort(order).tolist()))
