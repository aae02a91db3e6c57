"""Sharding rules for ops that rearrange or repeat elements."""

from keras_dist.backends.tensorflow.spmd.builder import Ref
from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import (
    LoweredRule,
    Site,
    each_device,
    given_result_shape,
    rule_for,
)
from keras_dist.core.op_rules import all_but, broadcast, reshape_rule


@each_device
def reshaped(site: Site, device: int) -> list[Ref]:
    return [site.writers[device].reshape(site.inputs[device][0], site.result_shape)]


@rule_for("Reshape", "ExpandDims", "Squeeze")
def _reshape(op: Op) -> LoweredRule | None:
    before, after = op.inputs[0], op.outputs[0]
    if not (before.info.is_static and after.info.is_static) or 0 in before.dims:
        return None
    rule = reshape_rule(before.dims, after.dims)
    return LoweredRule(rule.inputs, rule.outputs, lowering=reshaped, linear=True)


@rule_for("Transpose", "ConjugateTranspose")
def _transpose(op: Op) -> LoweredRule | None:
    if op.const(1) is None:
        return None
    rank = op.inputs[0].rank
    return LoweredRule([range(rank)], [[int(dim) % rank for dim in op.const(1)]], linear=True)


@rule_for("ConcatV2")
def _concat(op: Op) -> LoweredRule | None:
    if op.const(-1) is None:
        return None
    dims = all_but(op.outputs[0].rank, *op.const(-1).flat)
    return LoweredRule([dims] * (len(op.inputs) - 1), [dims])


@rule_for("Split", "SplitV")
def _split(op: Op) -> LoweredRule | None:
    axis = op.const(0 if op.type == "Split" else 2)
    if axis is None:
        return None
    dims = all_but(op.outputs[0].rank, *axis.flat)
    return LoweredRule([(), dims] if op.type == "Split" else [dims], [dims] * len(op.outputs))


@rule_for("Pack", "Unpack")
def _stack(op: Op) -> LoweredRule:
    stack = op.outputs[0] if op.type == "Pack" else op.inputs[0]
    stacked = all_but(stack.rank, op.attrs["axis"].i)
    single = [factor for factor in stacked if factor is not None]
    if op.type == "Pack":
        return LoweredRule([single] * len(op.inputs), [stacked])
    return LoweredRule([stacked], [single] * len(op.outputs))


@rule_for("ReverseV2", "Roll")
def _reorder(op: Op) -> LoweredRule | None:
    if op.const(-1) is None:
        return None
    dims = all_but(op.inputs[0].rank, *op.const(-1).flat)
    return LoweredRule([dims], [dims])


@rule_for("ReverseSequence")
def _reverse_sequence(op: Op) -> LoweredRule:
    dims = all_but(op.inputs[0].rank, op.attrs["seq_dim"].i)
    return LoweredRule([dims, [dims[op.attrs["batch_dim"].i]]], [dims])


@rule_for("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def _pad(op: Op) -> LoweredRule:
    sizes = zip(op.inputs[0].dims, op.outputs[0].dims, strict=True)
    dims = [dim if before == after else None for dim, (before, after) in enumerate(sizes)]
    return LoweredRule([dims], [dims])


@rule_for("Fill", "BroadcastTo")
def _expand(op: Op) -> LoweredRule | None:
    rank = op.outputs[0].rank
    if not op.outputs[0].info.is_static:
        return None
    if op.type == "Fill":
        return LoweredRule([], [range(rank)], lowering=given_result_shape(0))
    source = broadcast(op.inputs[0].rank, rank)
    return LoweredRule([source], [range(rank)], lowering=given_result_shape(1))


@rule_for("Tile")
def _tile(op: Op) -> LoweredRule | None:
    if not (op.inputs[0].info.is_static and op.outputs[0].info.is_static) or 0 in op.inputs[0].dims:
        return None
    sizes = zip(op.inputs[0].dims, op.outputs[0].dims, strict=True)
    dims = [dim if before in (1, after) else None for dim, (before, after) in enumerate(sizes)]
    return LoweredRule([dims], [dims], lowering=_tiled)


@each_device
def _tiled(site: Site, device: int) -> list[Ref]:
    tile, multiples = site.inputs[device]
    on = site.writers[device]
    before = site.mesh.shard_shape(site.op.inputs[0].dims, site.op.wanted[0])
    counts = [after // size for after, size in zip(site.result_shape, before, strict=True)]
    return site.run(device, [tile, on.like(multiples, counts)])
