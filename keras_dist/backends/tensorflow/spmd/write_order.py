"""Keeping a step that fails from leaving some devices' variables updated and others' not.

The executor stops wherever it is when an op fails. So writes wait for every op that can fail. A
write that such an op needs comes first, and is finished on all devices before that op starts.
"""

import itertools

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd import manual_ops, variable_ops
from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT, TERMS, Block, Op
from keras_dist.backends.tensorflow.spmd.planner import Plan
from keras_dist.backends.tensorflow.spmd.rules.elementwise import DIVISIONS

_CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2", "EagerPyFunc", "PyFunc", "PyFuncStateless"}
_REFUSING_SOME_VALUES = tuple(
    """
    Gather Scatter TensorScatter SparseSoftmaxCrossEntropy UnsortedSegment Bincount DenseBincount
    Cholesky MatrixInverse MatrixSolve Lu SelfAdjointEig Svd
    """.split()
)
_NEVER_FAILING = {CONSTRAINT, TERMS, manual_ops.MANUAL, "Const", *variable_ops.SHARD_BY_SHARD}


def is_barrier(op: Op) -> bool:
    return op.type == "NoOp" and op.name.endswith("/barrier")


def order_writes(block: Block, plan: Plan, ends_together: bool = False) -> None:
    """Reorders the block's ops, and adds the barriers.

    `ends_together` counts the block's end as a write, so no process finishes if another fails.
    """
    for op in block.ops:
        for inner in op.blocks:
            order_writes(inner, plan)
    writes = set(filter(_writes, block.ops))
    if ends_together:
        block.ops.append(Op("NoOp", "end", {}, []))
        writes.add(block.ops[-1])
    fallible = {op for op in block.ops if writes and _can_fail(op, plan)}
    if not fallible:
        return
    needed = set(fallible)
    for op in reversed(block.ops):
        if op in needed:
            needed.update(op.after, filter(None, (value.producer for value in op.inputs)))
    ordered = sorted(block.ops, key=lambda op: op not in needed)

    def role(op: Op) -> object:
        # A loop or branch that both writes and can fail forms a group of its own.
        return op if op in writes and op in fallible else op in writes

    involved = (op for op in ordered if op in writes or op in fallible)
    groups = [list(group) for _, group in itertools.groupby(involved, role)]
    barriers = {}
    for earlier, later in itertools.pairwise(groups):
        barrier = barriers[later[0]] = Op("NoOp", f"{later[0].name}/barrier", {}, [], after=earlier)
        for op in later:
            op.after = [*op.after, barrier]
    block.ops = [each for op in ordered for each in (barriers.get(op), op) if each]


def _writes(op: Op) -> bool:
    if op.blocks:
        return any(_writes(inner) for block in op.blocks for inner in block.ops)
    is_update = op.type in variable_ops.ASSIGNMENTS or op.type in variable_ops.SCATTERS
    return is_update and variable_ops.acts_on_shards(op)


def _can_fail(op: Op, plan: Plan) -> bool:
    """Whether some input values, such as an index out of range, could make the op fail."""
    if op.blocks:
        return any(_can_fail(inner, plan) for block in op.blocks for inner in block.ops)
    if op.type in _CHECKS:
        return True
    # A gradient uses the indices and shapes that its forward op has accepted.
    if op.type in _NEVER_FAILING or op.type == "NoOp" or "gradient_tape/" in op.name:
        return False
    if op.type in DIVISIONS:
        return tf.as_dtype(op.outputs[0].info.dtype).is_integer and op.const(1) is None
    is_understood = op in plan.rules and all(value.info.is_static for value in op.inputs)
    return op.type.startswith(_REFUSING_SOME_VALUES) or not is_understood
