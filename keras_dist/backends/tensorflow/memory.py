"""Estimating a step's peak memory on one device from the lifetimes of its tensors."""

from collections.abc import Callable

from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT, OPAQUE, Block, Value

_VIEWS = {CONSTRAINT, "Reshape", "ExpandDims", "Squeeze", "EnsureShape", "ReadVariableOp"}


def temporary_bytes(block: Block, shards: Callable[[Value], int]) -> int:
    """Returns the peak bytes of intermediates. `shards` gives a tensor's likely shard count."""
    storage: dict[Value, Value] = {}
    last_use: dict[Value, int] = {}
    for index, op in enumerate(block.ops):
        if op.type in _VIEWS:
            storage[op.outputs[0]] = storage.get(op.inputs[0], op.inputs[0])
        last_use |= {storage.get(value, value): index for value in (*op.inputs, *op.outputs)}
    last_use |= {storage.get(value, value): len(block.ops) for value in block.results}
    freed_at = [0] * (len(block.ops) + 1)
    peak = held = 0
    for index, op in enumerate(block.ops):
        for value in op.outputs:
            if value not in storage and value.info.dtype not in OPAQUE:
                size = value.nbytes // shards(value)
                held += size
                freed_at[last_use[value]] += size
        inside = max((temporary_bytes(inner, shards) for inner in op.blocks), default=0)
        peak = max(peak, held + inside)
        held -= freed_at[index]
    return peak
