"""Sharding rules for random ops. Each device draws its part of what a single device would draw.

Philox makes element i from its counter plus a function of i, so any run of consecutive elements
can be drawn by itself.
"""

import math

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Ref
from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule, Results, Site, rule_for
from keras_dist.backends.tensorflow.spmd.transfers import Sharded
from keras_dist.core.spec import pad, used_axes

PHILOX_OR_AUTO = (1, 3)
GROUP = 4
_DTYPES_IN_GROUPS = (tf.float32, tf.float16, tf.bfloat16, tf.int32)
# How far the counter moves for each group. Rejection sampling reserves room for its retries.
COUNTER_STEP = {
    "StatelessRandomUniformV2": 1,
    "StatelessRandomUniformIntV2": 1,
    "StatelessRandomNormalV2": 1,
    "StatelessTruncatedNormalV2": 256,
}


@rule_for(*COUNTER_STEP)
def _random(op: Op) -> LoweredRule | None:
    result = op.outputs[0]
    if op.xla or op.const(3) not in PHILOX_OR_AUTO or op.inputs[2].dims != (2,):
        return None
    if not result.info.is_static or tf.as_dtype(result.info.dtype) not in _DTYPES_IN_GROUPS:
        return None
    return LoweredRule([], [range(result.rank)], lowering=_drawn)


def _drawn(site: Site) -> Results:
    """Has each device draw whole rows, and then reshards them if shards are not whole rows."""
    shape, spec, mesh = site.op.outputs[0].dims, site.op.outputs[0].spec, site.mesh
    first = next(dim for dim, axes in enumerate(spec) if axes)
    rows = math.prod(shape[:first])
    shape, spec = shape[first:], spec[first:]
    if rows > 1:
        shape, spec = (rows, *shape), ((), *spec)
    others, kept = used_axes(spec[1:]), -(-shape[0] // mesh.count(spec[0]))
    each = -(-kept // mesh.count(others))  # The last may draw rows that are then dropped.
    refs = {}
    for device in site.writers:
        start = kept * mesh.shard_index(device, spec[0]) + each * mesh.shard_index(device, others)
        refs[device] = _draw_rows(site, device, start, start + each, shape[1:])
    by_rows = pad((spec[0] + others,), len(spec))
    drawn = Sharded(refs, (each * mesh.count(by_rows[0]), *shape[1:]), by_rows)
    refs = site.network.reshard(drawn, spec)
    if each * mesh.count(others) > kept:
        bounds = [0] * len(shape), [kept, *[-1] * len(shape[1:])]
        refs = {d: on.op("Slice", refs[d], *map(on.ints, bounds)) for d, on in site.writers.items()}
    return {d: [on.reshape(refs[d], site.result_shape)] for d, on in site.writers.items()}


def _draw_rows(site: Site, device: int, start: int, stop: int, row: tuple[int, ...]) -> Ref:
    on = site.writers[device]
    shape, key, counter, *rest = site.inputs[device]
    count = (stop - start) * math.prod(row)
    groups, extra = divmod(start * math.prod(row), GROUP)
    skip = on.like(counter, [groups * COUNTER_STEP[site.op.type], 0])
    inputs = [on.like(shape, [extra + count]), key, on.op("AddV2", counter, skip), *rest]
    (drawn,) = site.run(device, inputs)
    if extra:
        drawn = on.op("Slice", drawn, on.ints([extra]), on.ints([-1]))
    return on.reshape(drawn, [stop - start, *row])
