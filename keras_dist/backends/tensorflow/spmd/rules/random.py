"""Random numbers: the ones that a single device would draw, but each drawn only where needed.

Philox makes element i from its counter plus a function of i, so any run of consecutive elements
can be drawn by itself.
"""

import functools
import math

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Ref
from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule, Site, rule_for
from keras_dist.backends.tensorflow.spmd.transfers import Pieces, even_cuts, own_box
from keras_dist.core.spec import used_axes

PHILOX_OR_AUTO = (1, 3)
_GROUP = 4
_DTYPES_IN_GROUPS = (tf.float32, tf.float16, tf.bfloat16, tf.int32)
# How far the counter moves for each group. Rejection sampling reserves room for its retries.
_COUNTER_STEP = {
    "StatelessRandomUniformV2": 1,
    "StatelessRandomUniformIntV2": 1,
    "StatelessRandomNormalV2": 1,
    "StatelessTruncatedNormalV2": 256,
}


@rule_for(*_COUNTER_STEP)
def _random(op: Op) -> LoweredRule | None:
    result = op.outputs[0]
    if op.xla or op.const(3) not in PHILOX_OR_AUTO or op.inputs[2].dims != (2,):
        return None
    if not result.info.is_static or tf.as_dtype(result.info.dtype) not in _DTYPES_IN_GROUPS:
        return None
    return LoweredRule([], [range(result.rank)], lowering=_drawn)


def _drawn(site: Site) -> list[list[Ref]]:
    """Each device draws some whole rows. Where shards are not whole rows, they then exchange."""
    shape, spec = site.op.outputs[0].dims, site.op.outputs[0].spec
    first = next(dim for dim, axes in enumerate(spec) if axes)
    rows = math.prod(shape[:first])
    shape, spec = shape[first:], spec[first:]
    if rows > 1:
        shape, spec = (rows, *shape), ((), *spec)
    axes = used_axes(spec)
    cuts = even_cuts(shape[0], site.mesh.count(axes))

    @functools.cache
    def draw(device: int) -> Ref:
        index = site.mesh.shard_index(device, axes)
        return _draw_rows(site, device, cuts[index], cuts[index + 1], shape[1:])

    pieces = Pieces(
        [cuts, *([0, size] for size in shape[1:])],
        lambda device, place: [draw(site.mesh.holder(device, axes, place[0]))],
    )
    boxes = [own_box(site.mesh, device, shape, spec) for device in range(len(site.writers))]
    shards = site.collector.collect(pieces, boxes)
    return [
        [on.reshape(ref, site.result_shape)] for on, ref in zip(site.writers, shards, strict=True)
    ]


def _draw_rows(site: Site, device: int, start: int, stop: int, row: tuple[int, ...]) -> Ref:
    on = site.writers[device]
    shape, key, counter, *rest = site.inputs[device]
    count = (stop - start) * math.prod(row)
    groups, extra = divmod(start * math.prod(row), _GROUP)
    skip = on.like(counter, [groups * _COUNTER_STEP[site.op.type], 0])
    inputs = [on.like(shape, [extra + count]), key, on.op("AddV2", counter, skip), *rest]
    (drawn,) = site.run(device, inputs)
    if extra:
        drawn = on.op("Slice", drawn, on.ints([extra]), on.ints([-1]))
    return on.reshape(drawn, [stop - start, *row])
