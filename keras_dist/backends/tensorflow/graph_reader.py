"""Reading a TensorFlow step into the planner's graph, with the partitioner's own rules."""

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_dist.backends.tensorflow import reports
from keras_dist.backends.tensorflow.flops import flops_of, trips_of
from keras_dist.backends.tensorflow.spmd import ir, manual_ops, variable_ops
from keras_dist.backends.tensorflow.spmd.planner import terms_spec
from keras_dist.backends.tensorflow.spmd.rules import rule_of
from keras_dist.core.graph import Graph, Kind, Op, Value
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import TERMS, Rule, same_dims
from keras_dist.core.spec import replicated
from keras_dist.runtime.trace import current_trace

_VIEWS = ("Reshape", "Transpose", "ExpandDims", "Squeeze", "BroadcastTo", "Fill", "EnsureShape")
_LOOKUPS = ("GatherV2", "UnsortedSegmentSum")


def value_like(value: ir.Value) -> Value:
    itemsize = 0 if value.info.dtype in ir.OPAQUE else tf.as_dtype(value.info.dtype).size
    return Value(tuple(size or 1 for size in value.dims), itemsize)


class GraphReader:
    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self._graph, self._mesh = graph, mesh
        self.values: dict[ir.Value, Value] = {}
        """The planner's value for each IR value. A variable's handle maps to its contents."""

    def _find(self, values: Sequence[ir.Value]) -> list[Value]:
        return [self.values.get(value) or value_like(value) for value in values]

    def read(self, block: ir.Block, runs: int) -> list[Value]:
        for op in block.ops:
            first = len(self._graph.ops)
            self.values.update(zip(op.outputs, self._op(op, runs), strict=False))
            label = reports.label_of(op.name) if current_trace().labels_ops else None
            self._graph.label_from(first, label)
        return self._find(block.results)

    def _op(self, op: ir.Op, runs: int) -> list[Value]:
        graph, inputs = self._graph, self._find(op.inputs)
        outputs = list(map(value_like, op.outputs))
        if op.blocks:
            return self._control_flow(op, inputs, runs)
        if op.type == "ReadVariableOp" and op.inputs[0] in self.values:
            return inputs
        if op.type in variable_ops.ASSIGNMENTS and inputs[0].shape == inputs[1].shape:
            graph.returns.append((inputs[1], inputs[0], runs))
        if op.type == manual_ops.MANUAL:
            enters, leaves = (manual_ops.end_spec(op, end) for end in ("enter", "leave"))
            if enters is not None:
                graph.add(Op("region", "opaque", None, inputs, [], runs=runs, fixed=(enters,)))
            if leaves is None:
                return outputs
            return graph.add_source("region", outputs, leaves).outputs
        if op.is_local or op.type == "Const":
            return outputs
        if op.type == "TensorListFromTensor" and current_trace().labels_ops:
            items = Rule([(None, *range(1, len(inputs[0].shape)))], [])
            graph.add(Op(op.type, "view", items, inputs[:1], [], runs=runs))
        if any(value.info.dtype in ir.OPAQUE for value in op.inputs + op.outputs):
            # A list's elements keep the layout that they went in with, which the plan leaves open.
            return [graph.add_source("list", [value]).outputs[0] for value in outputs]
        if op.type == ir.CONSTRAINT:
            return self._constraint(json.loads(op.attrs["spec"]), inputs, outputs, runs)
        if op.type == ir.TERMS:
            dims = tuple(range(len(inputs[0].shape)))
            stack = Op(op.type, "reduction", Rule([dims], [(TERMS, *dims)]), inputs, outputs)
            stack.runs, stack.pin = runs, terms_spec(op)
            return graph.add(stack)
        rule, flops = rule_of(op), flops_of(op)
        kind: Kind = "opaque"
        if rule is not None:
            kind = "view" if op.type in _VIEWS else "reduction" if rule.reducer else "fused"
            kind = "product" if flops or op.type in _LOOKUPS else kind
        return graph.add(Op(op.type, kind, rule, inputs, outputs, flops, runs))

    def _constraint(
        self, asked: Any, inputs: list[Value], outputs: list[Value], runs: int
    ) -> list[Value]:
        if not isinstance(asked, dict) and any(inputs == op.outputs for op in self._graph.batch):
            return inputs  # The model's constraint on its input repeats the batch's layout.
        shape = outputs[0].shape
        op = Op("constraint", "view", same_dims(len(shape)), inputs, outputs, runs=runs)
        if isinstance(asked, dict):
            self._graph.outputs.append((asked["output"], outputs[0]))
        elif asked is not None and None in asked:
            op.pin = tuple(None if axes is None else tuple(axes) for axes in asked)
        elif asked is not None:
            spec = tuple(map(tuple, asked)) or replicated(len(shape))
            op.fixed = (self._graph.fit(self._mesh, shape, spec),) * 2
        return self._graph.add(op)

    def _control_flow(self, op: ir.Op, inputs: list[Value], runs: int) -> list[Value]:
        is_loop = op.type == "While"
        results: list[Value] = []
        for block in op.blocks[is_loop:]:
            self.values.update(zip(block.params, inputs[not is_loop :], strict=True))
            results = self.read(block, runs * trips_of(op) if is_loop else runs)
        pairs = zip(results, map(value_like, op.outputs), op.outputs, strict=True)
        return [
            result if result.shape == own.shape or output.info.dtype == ir.RESOURCE else own
            for result, own, output in pairs
        ]
