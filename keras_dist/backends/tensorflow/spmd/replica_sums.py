"""Leaves a sum over the replicas pending through linear ops, loops and branches, up to a `Terms`.

Any tensor can be taken as terms, if all replicas but the first take zeros, and any other user of a
pending sum finishes it. So a choice made here changes only the traffic.
"""

from collections.abc import Iterable

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT, OPAQUE, TERMS, Block, Op, Value
from keras_dist.backends.tensorflow.spmd.planner import Plan
from keras_dist.core.op_rules import axes_of
from keras_dist.core.spec import Axes, used_axes, without

LINEAR_IN_ALL = """
    Add AddN AddV2 BroadcastTo Cast ConcatV2 ExpandDims Mean Neg Pack Pad Reshape
    ReverseV2 Select SelectV2 Slice Split SplitV Squeeze StridedSlice StridedSliceGrad Sub Sum Tile
    Transpose Unpack UnsortedSegmentSum
""".split()
LINEAR_IN_ONE = {
    **dict.fromkeys("BatchMatMulV2 Einsum MatMul Mul".split(), (0, 1)),
    **dict.fromkeys("DivNoNan RealDiv ReluGrad SoftplusGrad".split(), (0,)),
    **dict.fromkeys("ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad".split(), (1,)),
}
"""The inputs that may be that one."""


def keep_pending(plan: Plan, block: Block) -> None:
    stacks = (op.outputs[0].spec[0] for op in block.walk() if op.type == TERMS)
    for axes in dict.fromkeys(filter(None, stacks)):
        sums = _Sums(plan, axes)
        sums.find(block)
        sums.keep(block)


class _Sums:
    def __init__(self, plan: Plan, axes: Axes) -> None:
        self._plan, self._axes = plan, axes
        self._sums: set[Value] = set()
        """What is linear in partial sums over the axes."""
        self._wanted: set[Value] = set()

    def find(self, block: Block) -> None:
        for op in block.ops:
            if op.blocks:
                self._find_inside(op)
            is_linear = any(op.inputs[n] in self._sums for n in self._linear_inputs(op))
            self._sums.update(x for x in op.outputs if is_linear or self._is_pending(x))

    def _find_inside(self, op: Op) -> None:
        is_loop = op.type == "While"
        arguments, bodies = op.inputs[not is_loop :], op.blocks[is_loop:]
        for body in bodies:
            pairs = zip(body.params, arguments, strict=True)
            self._sums.update(
                own for own, x in pairs if x in self._sums and self._may_be_terms(own)
            )
            self.find(body)
            found = [n for n, x in enumerate(body.results) if x in self._sums]
            found = [n for n in found if self._may_be_terms(op.outputs[n])]
            self._sums.update(op.outputs[n] for n in found)
            if is_loop and found:
                self._sums.update(body.params[n] for n in found)
                self.find(body)

    def keep(self, block: Block) -> None:
        for op in reversed(block.ops):
            wanted = [n for n, x in enumerate(op.outputs) if x in self._wanted and x in self._sums]
            if op.type == TERMS and op.outputs[0].spec[0] == self._axes:
                self._wanted.add(op.inputs[0])
            elif op.blocks:
                self._keep_inside(op, wanted)
            elif wanted and (inputs := self._linear_inputs(op)):
                self._take_as_terms(op, op.inputs, inputs)
                self._leave_pending(op.outputs)

    def _keep_inside(self, op: Op, outputs: list[int]) -> None:
        is_loop = op.type == "While"
        self._leave_pending(op.outputs[n] for n in outputs)
        for body in op.blocks[is_loop:]:
            self._take_as_terms(body, body.results, outputs)
            self.keep(body)
        params = (enumerate(body.params) for body in op.blocks)
        read = {n for own in params for n, x in own if x in self._wanted and x in self._sums}
        places = outputs if is_loop else sorted(read)
        self._take_as_terms(op, op.inputs, [n + (not is_loop) for n in places])
        self._leave_pending(body.params[n] for body in op.blocks for n in places)

    def _take_as_terms(self, user: Op | Block, values: list[Value], places: Iterable[int]) -> None:
        for place in places:
            passed = self._plan.passed_terms[user]
            passed[place] = self._with_axes(passed.get(place, ()))
            self._wanted.add(values[place])

    def _leave_pending(self, values: Iterable[Value]) -> None:
        for value in values:
            value.partial = self._with_axes(value.partial)

    def _with_axes(self, partial: Axes) -> Axes:
        return partial + without(self._axes, partial)

    def _is_pending(self, x: Value) -> bool:
        return x.reducer == "AddN" and not set(x.partial).isdisjoint(self._axes)

    def _may_be_terms(self, x: Value) -> bool:
        is_plain = x.info.const is None and not x.info.varying and not x.written_as
        return is_plain and _is_float(x) and set(used_axes(x.spec)).isdisjoint(self._axes)

    def _linear_inputs(self, op: Op) -> list[int]:
        """Returns the inputs that the op would take as terms."""
        if op not in self._plan.rules and op.type != CONSTRAINT:
            return []
        is_split = not set(axes_of(self._plan.splits.get(op, {}))).isdisjoint(self._axes)
        if is_split or not all(map(self._may_be_terms, op.outputs)):
            return []
        if op.type in (*LINEAR_IN_ALL, CONSTRAINT):
            return [n for n, x in enumerate(op.inputs) if _is_float(x)]
        places = [n for n in LINEAR_IN_ONE.get(op.type, ()) if op.inputs[n] in self._sums]
        return sorted(places, key=lambda n: op.inputs[n].nbytes)[-1:]


def _is_float(x: Value) -> bool:
    """Rounding to eight bits is too coarse to count as linear."""
    dtype = None if x.info.dtype in (0, *OPAQUE) else tf.as_dtype(x.info.dtype)
    return dtype is not None and dtype.is_floating and dtype.size > 1
