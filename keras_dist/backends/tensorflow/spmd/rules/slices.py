"""Sharding rules for ops that read or write a rectangular part of a tensor."""

from typing import NamedTuple

from keras_dist.backends.tensorflow.spmd.ir import Op, Value
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule, given_result_shape, rule_for
from keras_dist.backends.tensorflow.spmd.rules.shapes import reshaped
from keras_dist.backends.tensorflow.spmd.transfers import Span
from keras_dist.core.op_rules import Factor


def _taken_whole(tensor: Value, part: Value) -> list[Factor | None]:
    sizes = zip(tensor.dims, part.dims, strict=True)
    return [dim if size == taken else None for dim, (size, taken) in enumerate(sizes)]


@rule_for("Slice", "XlaDynamicSlice")
def _slice(op: Op) -> LoweredRule | None:
    tensor, part = op.inputs[0], op.outputs[0]
    if not part.info.is_static or 0 in part.dims:
        return None
    dims = _taken_whole(tensor, part)
    if op.type == "XlaDynamicSlice" or op.const(1) is None or not tensor.info.is_static:
        return LoweredRule([dims], [dims], lowering=given_result_shape(2))
    window = [(int(a), int(a) + size) for a, size in zip(op.const(1), part.dims, strict=True)]
    bounds = zip(window, tensor.dims, strict=True)
    if any(start < 0 or stop > size for (start, stop), size in bounds):
        return None
    return LoweredRule([dims], [dims], lowering=reshaped, window=window)


@rule_for("XlaDynamicUpdateSlice")
def _update_slice(op: Op) -> LoweredRule:
    dims = _taken_whole(op.inputs[0], op.inputs[1])
    return LoweredRule([dims, dims], [dims])


class _Strided(NamedTuple):
    tensor: list[Factor | None]
    part: list[Factor | None]
    window: list[Span] | None
    """The slice's range in each dimension, or None unless all are known and contiguous."""


def _parse_strided(op: Op, tensor: Value) -> _Strided | None:
    begin, end, strides = op.const(1), op.const(2), op.const(3)
    if strides is None:
        return None

    def flag(mask: str, position: int) -> bool:
        return bool(op.attrs[f"{mask}_mask"].i >> position & 1)

    positions = range(len(strides))
    named = sum(not flag("ellipsis", i) and not flag("new_axis", i) for i in positions)
    # One entry per step: a position in the op's arguments, or None for a dimension taken whole.
    steps: list[int | None] = []
    for position in positions:
        steps += [None] * (tensor.rank - named) if flag("ellipsis", position) else [position]
    if not any(flag("ellipsis", position) for position in positions):
        steps += [None] * (tensor.rank - named)

    result = _Strided([], [], [])
    window: list[Span] = []
    is_box = tensor.info.is_static
    for step in steps:
        if step is not None and flag("new_axis", step):
            result.part.append(None)
            continue
        dim = len(result.tensor)
        size = tensor.dims[dim]
        taken = None if size is None else range(size)
        if step is not None and taken is not None:
            start = None if flag("begin", step) else begin is not None and int(begin[step])
            stop = None if flag("end", step) else end is not None and int(end[step])
            if flag("shrink_axis", step):
                taken = None if begin is None else range(size)[begin[step] :][:1]
            else:
                known = start is not False and stop is not False
                taken = taken[start : stop : int(strides[step])] if known else None
        shrunk = step is not None and flag("shrink_axis", step)
        factor = dim if taken is not None and taken == range(size) and not shrunk else None
        result.tensor.append(factor)
        if not shrunk:
            result.part.append(factor)
        if taken and (taken.step == 1 or len(taken) == 1):
            window.append((taken[0], taken[0] + len(taken)))
        else:
            is_box = False
    return result._replace(window=window if is_box else None)


@rule_for("StridedSlice")
def _strided_slice(op: Op) -> LoweredRule | None:
    parsed = _parse_strided(op, op.inputs[0])
    if parsed is None:
        return None
    if parsed.window is None or not op.outputs[0].info.is_static:
        # Bounds beyond a shard's end are clamped, so they still take all of it.
        return LoweredRule([parsed.tensor], [parsed.part])
    return LoweredRule([parsed.tensor], [parsed.part], lowering=reshaped, window=parsed.window)


@rule_for("StridedSliceGrad")
def _strided_slice_grad(op: Op) -> LoweredRule | None:
    parsed = _parse_strided(op, op.outputs[0])
    if parsed is None or not op.outputs[0].info.is_static:
        return None
    inputs = [(), (), (), (), parsed.part]
    return LoweredRule(inputs, [parsed.tensor], lowering=given_result_shape(0))
