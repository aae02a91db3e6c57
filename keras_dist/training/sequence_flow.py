"""Following a split sequence through a step, to the ops that need it whole."""

from collections.abc import Collection, Iterator

from keras_dist.core.graph import Graph, Op, Value
from keras_dist.core.spec import Axes, OpenSpec


def gathering_ops(graph: Graph, axes: Axes, harmless: Collection[str]) -> Iterator[Op]:
    """`axes` split the sequence. Outside loops, the `harmless` ops never need it whole.

    Nor does it matter if an op does that has only one number for each token.
    """
    split: dict[Value, set[int]] = {}
    batches = {op.outputs[0].shape[:2] for op in graph.batch}

    def dims_in(spec: OpenSpec) -> set[int]:
        return {dim for dim, own in enumerate(spec) if set(own or ()) & set(axes)}

    for op in graph.ops:
        given = [(place, dim) for place, x in enumerate(op.inputs) for dim in split.get(x, ())]
        is_mask = all(len(x.shape) < 3 for x in (*op.inputs, *op.outputs))
        is_harmless = op.runs == 1 and (op.name in harmless or is_mask)
        if op.fixed is not None:
            for value, spec in zip(op.outputs, op.fixed[len(op.inputs) :], strict=True):
                is_own = given or op.name in ("batch", "region") or value.shape[:2] in batches
                split[value] = dims_in(spec) if is_own else set()
            is_gathered = any(not dims_in(op.fixed[place]) for place, _ in given)
        elif op.rule is not None:
            factors = {op.rule.inputs[place][dim] for place, dim in given}
            for value, dims in zip(op.outputs, op.rule.outputs, strict=False):
                split[value] = {dim for dim, own in enumerate(dims) if own in factors - {None}}
            # Scores have the sequence twice, and stay split if either dimension can.
            whole = {place for place, _ in given}
            whole -= {place for place, dim in given if op.rule.inputs[place][dim] is not None}
            is_gathered = bool(whole)
            if is_gathered and is_harmless:
                _keep_dims(op, given, split)
        if given and is_gathered and not is_harmless:
            yield op


def _keep_dims(op: Op, given: list[tuple[int, int]], split: dict[Value, set[int]]) -> None:
    for value in op.outputs:
        same_rank = (dim for place, dim in given if len(op.inputs[place].shape) == len(value.shape))
        split[value] |= {dim for dim in same_rank if value.shape[dim] > 1}
