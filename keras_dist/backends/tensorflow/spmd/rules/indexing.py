"""Sharding rules for ops that look up or scatter by index."""

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Ref, Writer
from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import (
    LoweredRule,
    Site,
    each_device,
    given_result_shape,
    rule_for,
)
from keras_dist.core.op_rules import Factor

_ROWS = "rows"


def _named(name: str, count: int) -> list[Factor | None]:
    return [(name, index) for index in range(count)]


def _own_rows(site: Site, device: int, indices: Ref, size: int) -> tuple[Ref, Ref]:
    """Returns the indices relative to this device's rows, and a mask of those of other devices.

    An index that is out of range is nobody else's, so the kernel reports it as on one device.
    """
    on = site.writers[device]
    rows = -(-size // site.count(_ROWS))
    start = rows * site.index(device, _ROWS)

    def within(low: int, high: int) -> Ref:
        above = on.op("GreaterEqual", indices, on.like(indices, low))
        return on.op("LogicalAnd", above, on.op("Less", indices, on.like(indices, high)))

    foreign = on.op("LogicalOr", within(0, start), within(start + rows, size))
    return on.op("Sub", indices, on.like(indices, start)), foreign


def _replace_where(on: Writer, condition: Ref, value: int, tensor: Ref) -> Ref:
    return on.op("SelectV2", condition, on.like(tensor, value), tensor)


@rule_for("GatherV2")
def _gather(op: Op) -> LoweredRule | None:
    table, indices, _ = op.inputs
    if op.const(2) is None:
        return None
    axis = int(op.const(2)) % table.rank
    batch_dims = op.attrs["batch_dims"].i
    batch_dims += indices.rank if batch_dims < 0 else 0
    before, after = _named("before", axis), _named("after", table.rank - axis - 1)
    looked_up = _named("index", indices.rank - batch_dims)
    # Devices look up the rows that they hold and give zeros for the rest, which are then summed.
    summable = batch_dims == 0 and indices.info.is_static and _has_sums(op, indices.info.dtype)
    inputs = [[*before, _ROWS if summable else None, *after], before[:batch_dims] + looked_up]
    return LoweredRule(inputs, [before + looked_up + after], "AddN", _gathered)


def _has_sums(op: Op, index_dtype: int) -> bool:
    dtype = tf.as_dtype(op.outputs[0].info.dtype)
    wide_index = tf.as_dtype(index_dtype) in (tf.int32, tf.int64)
    return wide_index and (dtype.is_floating or dtype.is_integer)


@each_device
def _gathered(site: Site, device: int) -> list[Ref]:
    if site.count(_ROWS) == 1:
        return site.run(device, site.inputs[device])
    on, op = site.writers[device], site.op
    table, indices, axis = site.inputs[device]
    dim = int(op.const(2)) % op.inputs[0].rank
    local, foreign = _own_rows(site, device, indices, op.inputs[0].dims[dim])
    (found,) = site.run(device, [table, _replace_where(on, foreign, 0, local), axis])
    index_shape = site.mesh.shard_shape(op.inputs[1].dims, op.wanted[1])
    foreign = on.reshape(foreign, [*index_shape, *[1] * (op.inputs[0].rank - dim - 1)])
    return [_replace_where(on, foreign, 0, found)]


@rule_for("UnsortedSegmentSum")
def _segment_sum(op: Op) -> LoweredRule:
    data, ids, _ = op.inputs
    items, rest = _named("item", ids.rank), _named("rest", data.rank - ids.rank)
    rows = _ROWS if _has_sums(op, ids.info.dtype) else None
    return LoweredRule([items + rest, items], [[rows, *rest]], "AddN", _summed_segments)


@each_device
def _summed_segments(site: Site, device: int) -> list[Ref]:
    data, ids, count = site.inputs[device]
    if site.count(_ROWS) > 1:
        on, size = site.writers[device], site.op.outputs[0].dims[0]
        local, foreign = _own_rows(site, device, ids, size)
        # The kernel drops negative ids.
        ids = _replace_where(on, foreign, -1, local)
        count = on.like(count, -(-size // site.count(_ROWS)))
    return site.run(device, [data, ids, count])


@rule_for("GatherNd", "ScatterNd", "TensorScatterUpdate", "TensorScatterAdd")
def _by_coordinates(op: Op) -> LoweredRule | None:
    indices = op.inputs[0 if op.type == "ScatterNd" else 1]
    table = op.inputs[0] if op.type == "GatherNd" else op.outputs[0]
    if indices.rank < 2 or indices.dims[-1] is None or not table.info.is_static:
        return None
    items, rest = _named("item", indices.rank - 1), _named("rest", table.rank - indices.dims[-1])
    table_dims = [*[None] * indices.dims[-1], *rest]
    if op.type == "GatherNd":
        return LoweredRule([table_dims, items], [items + rest])
    if op.type == "ScatterNd":
        reducer = "AddN" if _has_sums(op, indices.info.dtype) else None
        return LoweredRule([items, items + rest], [table_dims], reducer, given_result_shape(2))
    return LoweredRule([table_dims, (), [*[None] * len(items), *rest]], [table_dims])


@rule_for("OneHot")
def _one_hot(op: Op) -> LoweredRule:
    dims: list[Factor | None] = list(range(op.inputs[0].rank))
    axis = op.attrs["axis"].i % (len(dims) + 1)
    return LoweredRule([dims], [[*dims[:axis], None, *dims[axis:]]])
