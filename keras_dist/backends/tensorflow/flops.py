"""Counting a model's FLOPs: those of its matmuls and convolutions."""

import math
from typing import Any

from keras_dist.backends.tensorflow.spmd.ir import Block, Op, Value
from keras_dist.backends.tensorflow.spmd.rules import rule_of
from keras_dist.core.flop_shares import share_in
from keras_dist.core.mesh import Mesh

_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
REPEATED = "computed_again"
"""The op name of a matmul that our own backward pass recomputes. It adds no model FLOPs."""


def model_flops(block: Block, mesh: Mesh | None = None) -> float:
    """Sums a block's FLOPs. Given a mesh, a manual region's op counts once per distinct shard."""
    return sum(flops_of(op, mesh) for op in block.ops if not op.name.endswith(REPEATED))


def flops_of(op: Op, mesh: Mesh | None = None) -> float:
    if op.blocks:
        inner = [model_flops(block, mesh) for block in op.blocks]
        return share_in(op.name) * (sum(inner) * trips_of(op) if op.type == "While" else max(inner))
    if not (own := _own_flops(op)):
        return 0.0
    varying = frozenset().union(*(value.info.varying for value in op.inputs))
    return own * share_in(op.name) * (mesh.count(varying) if mesh else 1)


def _own_flops(op: Op) -> float:
    if op.type in _PRODUCTS and (rule := rule_of(op)):
        return 2.0 * math.prod(rule.sizes.values())
    if op.type.startswith(("Conv2D", "Conv3D", "DepthwiseConv2d")) or op.type == "Conv":
        kernel = op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1]
        result = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
        channels = math.prod(kernel.dims[-2 if op.type.startswith("Depthwise") else -1 :])
        return 2.0 * _size(result) * _size(kernel) / max(channels, 1)
    return 0.0


def trips_of(loop: Op) -> int:
    """Estimates a loop's iterations: its tensor lists' length, or else its limit, or else one."""
    lengths = [value.info.length for value in loop.inputs if value.info.length]
    limit: Any = loop.const(1) if len(loop.inputs) > 1 else None
    is_limited = limit is not None and limit.ndim == 0 and limit > 0
    return max(lengths, default=int(limit) if is_limited else 1)


def _size(value: Value) -> int:
    return math.prod(size or 1 for size in value.dims)
