"""Ops that rearrange or repeat elements."""

from typing import Any

from keras_dist.backends.tensorflow.spmd.builder import Ref
from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import (
    Factor,
    Rule,
    Site,
    all_but,
    broadcast,
    each_device,
    given_result_shape,
    rule_for,
)


@each_device
def reshaped(site: Site, device: int) -> list[Ref]:
    return [site.writers[device].reshape(site.inputs[device][0], site.result_shape)]


@rule_for("Reshape", "ExpandDims", "Squeeze")
def _reshape(op: Op) -> Rule | None:
    """A dimension stays split if, before and after, equally many blocks precede it."""
    before, after = op.inputs[0], op.outputs[0]
    if not (before.info.is_static and after.info.is_static) or 0 in before.dims:
        return None
    old, new = _blocks(before.dims), _blocks(after.dims)
    kept = [factor if factor in old else None for factor in new]
    return Rule([old], [kept], lowering=reshaped, linear=True)


def _blocks(shape: tuple[Any, ...]) -> list[Factor | None]:
    factors: list[Factor | None] = []
    preceding = 1
    for size in shape:
        factors.append(preceding if size > 1 else None)
        preceding *= size
    return factors


@rule_for("Transpose", "ConjugateTranspose")
def _transpose(op: Op) -> Rule | None:
    if op.const(1) is None:
        return None
    rank = op.inputs[0].rank
    return Rule([range(rank)], [[int(dim) % rank for dim in op.const(1)]], linear=True)


@rule_for("ConcatV2")
def _concat(op: Op) -> Rule | None:
    if op.const(-1) is None:
        return None
    dims = all_but(op.outputs[0].rank, *op.const(-1).flat)
    return Rule([dims] * (len(op.inputs) - 1), [dims])


@rule_for("Split", "SplitV")
def _split(op: Op) -> Rule | None:
    axis = op.const(0 if op.type == "Split" else 2)
    if axis is None:
        return None
    dims = all_but(op.outputs[0].rank, *axis.flat)
    return Rule([(), dims] if op.type == "Split" else [dims], [dims] * len(op.outputs))


@rule_for("Pack", "Unpack")
def _stack(op: Op) -> Rule:
    stack = op.outputs[0] if op.type == "Pack" else op.inputs[0]
    stacked = all_but(stack.rank, op.attrs["axis"].i)
    single = [factor for factor in stacked if factor is not None]
    if op.type == "Pack":
        return Rule([single] * len(op.inputs), [stacked])
    return Rule([stacked], [single] * len(op.outputs))


@rule_for("ReverseV2", "Roll")
def _reorder(op: Op) -> Rule | None:
    if op.const(-1) is None:
        return None
    dims = all_but(op.inputs[0].rank, *op.const(-1).flat)
    return Rule([dims], [dims])


@rule_for("ReverseSequence")
def _reverse_sequence(op: Op) -> Rule:
    dims = all_but(op.inputs[0].rank, op.attrs["seq_dim"].i)
    return Rule([dims, [dims[op.attrs["batch_dim"].i]]], [dims])


@rule_for("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def _pad(op: Op) -> Rule:
    sizes = zip(op.inputs[0].dims, op.outputs[0].dims, strict=True)
    dims = [dim if before == after else None for dim, (before, after) in enumerate(sizes)]
    return Rule([dims], [dims])


@rule_for("Fill", "BroadcastTo")
def _expand(op: Op) -> Rule | None:
    rank = op.outputs[0].rank
    if not op.outputs[0].info.is_static:
        return None
    if op.type == "Fill":
        return Rule([], [range(rank)], lowering=given_result_shape(0))
    return Rule([broadcast(op.inputs[0], rank)], [range(rank)], lowering=given_result_shape(1))


@rule_for("Tile")
def _tile(op: Op) -> Rule | None:
    if not (op.inputs[0].info.is_static and op.outputs[0].info.is_static) or 0 in op.inputs[0].dims:
        return None
    sizes = zip(op.inputs[0].dims, op.outputs[0].dims, strict=True)
    dims = [dim if before in (1, after) else None for dim, (before, after) in enumerate(sizes)]
    return Rule([dims], [dims], lowering=_tiled)


@each_device
def _tiled(site: Site, device: int) -> list[Ref]:
    tile, multiples = site.inputs[device]
    on = site.writers[device]
    before = site.mesh.shard_shape(site.op.inputs[0].dims, site.op.wanted[0])
    counts = [after // size for after, size in zip(site.result_shape, before, strict=True)]
    return site.run(device, [tile, on.like(multiples, counts)])
