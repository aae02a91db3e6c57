"""Reading a `FunctionDef`, for given arguments, into a program with known shapes.

Calls are inlined, shape arithmetic is folded, and branches that cannot be taken are dropped.
"""

import graphlib
import heapq
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.experimental import dtensor

from keras_dist.backends.tensorflow import meshes
from keras_dist.backends.tensorflow.spmd import containers, ir, manual_ops, opdefs
from keras_dist.backends.tensorflow.spmd.inference import Inference, constant, is_foldable
from keras_dist.backends.tensorflow.spmd.ir import Attrs, Block, Info, Op, Value
from keras_dist.backends.tensorflow.spmd.variable_ops import rewrite_variable_op
from keras_dist.core.types import Nested

_PASS_THROUGH = {"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "NoOp"}


class Source(NamedTuple):
    definition: Any
    graph: tf.Graph | None
    """The traced graph, if there is one. Only it has the shapes that `set_shape` gave."""


class Read(NamedTuple):
    """The result of reading one node or inlining one function."""

    values: list[Value]
    done: list[Op]
    """The ops that a control dependency on the node waits for."""


@dataclass(frozen=True)
class _Frame:
    block: Block
    prefix: str
    xla: bool


class Reader:
    def __init__(self, find: Callable[[str], Source]) -> None:
        self._find = find
        self._inference = Inference()
        self._shared: dict[Hashable, Read] = {}

    def read(
        self, source: Source, params: Sequence[Info], prefix: str = "", *, xla: bool = False
    ) -> Block:
        block = Block([Value(info) for info in params])
        block.results = self._inline(source, block.params, [], _Frame(block, prefix, xla)).values
        return block

    def _inline(self, source: Source, args: list[Value], after: list[Op], frame: _Frame) -> Read:
        function = source.definition
        if "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b:
            frame = replace(frame, xla=True)
        names = (arg.name for arg in function.signature.input_arg)
        values = dict(zip(names, args, strict=True))
        done: dict[str, list[Op]] = {}
        for node in _in_order(function.node_def):
            inputs = [values[name] for name in node.input if name[0] != "^"]
            waits = [op for name in node.input if name[0] == "^" for op in done.get(name[1:], ())]
            definition = opdefs.op_def(node.op)
            if definition is None or definition.is_stateful or opdefs.takes_functions(node.op):
                waits += after
            read = self._node(node, inputs, list(dict.fromkeys(waits)), frame)
            done[node.name] = read.done
            for (arg, index), value in zip(self._output_names(node), read.values, strict=True):
                values[f"{node.name}:{arg}:{index}"] = value
            if source.graph is not None:
                _add_traced_shapes(source.graph, node.name, read.values)
        # A variable read that is shared with an earlier one counts as this function's effect too.
        effects = list(dict.fromkeys(op for ops in done.values() for op in ops if op.stateful))
        results = [values[function.ret[arg.name]] for arg in function.signature.output_arg]
        return Read(results, effects or after)

    def _output_names(self, node: Nested) -> list[tuple[str, int]]:
        definition = opdefs.op_def(node.op)
        if definition is None:
            return [(arg.name, 0) for arg in self._find(node.op).definition.signature.output_arg]
        attrs = opdefs.complete_attrs(node.op, node.attr)
        return [(name, index) for name, index, _ in opdefs.flat_args(definition.output_arg, attrs)]

    def _node(self, node: Nested, inputs: list[Value], after: list[Op], frame: _Frame) -> Read:
        name = frame.prefix + node.name
        inner = replace(frame, prefix=f"{name}/")
        if opdefs.op_def(node.op) is None:
            return self._inline(self._find(node.op), inputs, after, inner)
        attrs = opdefs.complete_attrs(node.op, node.attr)
        kind = node.op.removeprefix("Stateless")
        if node.op in ("PartitionedCall", "StatefulPartitionedCall"):
            return self._inline(self._find(attrs["f"].func.name), inputs, after, inner)
        op = Op(node.op, name, attrs, inputs, after=after, xla=frame.xla)
        if kind == "While":
            return self._loop(op, inner)
        if kind in ("If", "Case"):
            return self._conditional(op, kind, inner)
        token = attrs["token"].s.decode() if node.op == manual_ops.CARRIER else ""
        if token.startswith(manual_ops.PREFIX):
            op.type, op.attrs, op.inputs = manual_ops.MANUAL, {"token": token}, inputs[:1]
            return _append(op, [manual_ops.result_info(token, inputs[0].info)], frame.block)
        if ir.TERMS_ATTR in node.attr and inputs[0].producer:  # A constant has no terms.
            padded, whole = self._plain(op, frame.block).values[0], inputs[0].producer.inputs[:1]
            stacked = Op(ir.TERMS, op.name, {"spec": node.attr[ir.TERMS_ATTR].s}, whole)
            return _append(stacked, [padded.info.without_const()], frame.block)
        if (spec := self._constraint_of(node)) is not None:
            op.type, op.attrs, op.inputs = ir.CONSTRAINT, {"spec": spec}, inputs[:1]
            return _append(op, [inputs[0].info.without_const()], frame.block)
        if node.op in _PASS_THROUGH or _is_proven_check(op):
            producers = [value.producer for value in inputs if value.producer]
            return Read(inputs, after + producers)
        return self._plain(op, frame.block)

    def _constraint_of(self, node: Nested) -> bytes | None:
        if ir.CONSTRAINT_ATTR in node.attr:
            return node.attr[ir.CONSTRAINT_ATTR].s
        if node.op in ("Relayout", "CopyToMesh") and "layout" in node.attr:
            layout = dtensor.Layout.from_string(node.attr["layout"].s.decode())
            found = meshes.placement_of_layout(layout)
            return found and json.dumps(found[0].spec).encode()
        return b"null" if node.op == "RelayoutLike" else None

    def _plain(self, op: Op, block: Block) -> Read:
        def add(op_type: str, inputs: list[Value], attrs: Attrs) -> list[Value]:
            attrs = opdefs.complete_attrs(op_type, attrs)
            step = Op(op_type, op.name, attrs, inputs, after=list(waits), xla=op.xla)
            read = self._primitive(step, block)
            waits[:] = read.done if step.stateful else waits
            return read.values

        waits = list(op.after)
        rewritten = rewrite_variable_op(op, add)
        return self._primitive(op, block) if rewritten is None else Read(rewritten, waits)

    def _primitive(self, op: Op, block: Block) -> Read:
        infos = [value.info for value in op.inputs]
        if op.type == "Const":
            results = [_literal(op.attrs["value"].tensor)]
        elif op.type == "FakeParam":
            results = [Info(op.attrs["dtype"].type, None, absent=True)]
        elif op.type == "VarHandleOp":
            content = Info(op.attrs["dtype"].type, ir.shape_tuple(op.attrs["shape"].shape))
            results = [Info(ir.RESOURCE, (), content=content)]
        else:
            results = self._inference.results(op.type, op.attrs, infos, xla=op.xla)
            results = containers.refine(op.type, op.attrs, infos, results)
        if results and all(info.const is not None for info in results):
            return Read([Value(info) for info in results], op.after)
        if op.is_local:
            varying = frozenset().union(*(info.varying for info in infos))
            results = [replace(info, varying=varying) for info in results]
        op.stateful = opdefs.op_def(op.type).is_stateful
        is_read = op.type == "ReadVariableOp"
        if not is_read and (op.stateful or not results or not all(map(is_foldable, results))):
            return _append(op, results, block)
        # Optimizers repeat their scalar arithmetic for every weight. Large results are not
        # shared, because recomputing one may be how the model saves memory.
        inputs = tuple(value if value.info.const is None else value.info.key for value in op.inputs)
        key = (block, op.type, opdefs.frozen(op.attrs), inputs, tuple(op.after), op.xla)
        if key not in self._shared:
            self._shared[key] = _append(op, results, block)
        return self._shared[key]

    def _conditional(self, op: Op, kind: str, frame: _Frame) -> Read:
        if kind == "If":
            names = [op.attrs["then_branch"].func.name, op.attrs["else_branch"].func.name]
        else:
            names = [function.name for function in op.attrs["branches"].list.func]
        choice = op.const(0)
        if choice is not None and choice.ndim == 0:
            index = int(not choice) if kind == "If" else int(choice)
            taken = names[index if 0 <= index < len(names) else -1]
            return self._inline(self._find(taken), op.inputs[1:], op.after, frame)
        params = [value.info for value in op.inputs[1:]]
        op.type = kind
        op.blocks = [self.read(self._find(n), params, frame.prefix, xla=frame.xla) for n in names]
        results = [value.info for value in op.blocks[0].results]
        for branch in op.blocks[1:]:
            results = [a.join(b.info) for a, b in zip(results, branch.results, strict=True)]
        return _append(op, results, frame.block)

    def _loop(self, op: Op, frame: _Frame) -> Read:
        def read(attr: str, params: list[Info]) -> Block:
            source = self._find(op.attrs[attr].func.name)
            return self.read(source, params, frame.prefix, xla=frame.xla)

        # Start from what holds on entry, and weaken it until the body preserves it.
        carried = [value.info for value in op.inputs]
        while True:
            body = read("body", carried)
            joined = [a.join(b.info) for a, b in zip(carried, body.results, strict=True)]
            if all(a.key == b.key for a, b in zip(carried, joined, strict=True)):
                break
            carried = joined
        op.type, op.blocks = "While", [read("cond", carried), body]
        return _append(op, carried, frame.block)


def _append(op: Op, results: Sequence[Info], block: Block) -> Read:
    op.outputs = [Value(info, op) for info in results]
    op.stateful |= any(inner.stateful for nested in op.blocks for inner in nested.ops)
    block.ops.append(op)
    return Read(op.outputs, [op])


def _literal(tensor: tf.Tensor) -> Info:
    info = Info(tensor.dtype, ir.shape_tuple(tensor.tensor_shape))
    return constant(tf.make_ndarray(tensor), info.dtype) if is_foldable(info) else info


def _is_proven_check(op: Op) -> bool:
    if op.type == "EnsureShape" and op.inputs[0].info.is_static:
        return tf.TensorShape(op.attrs["shape"].shape).is_compatible_with(op.inputs[0].dims)
    return False


def _add_traced_shapes(graph: tf.Graph, name: str, values: list[Value]) -> None:
    for index, value in enumerate(values):
        if value.info.is_static or value.info.absent or value.info.dtype in ir.OPAQUE:
            continue
        try:
            traced = graph.get_operation_by_name(name).outputs[index].shape
            merged = ir.shape_tuple(traced.merge_with(value.info.shape))
        except (KeyError, IndexError, ValueError):
            continue
        if value.producer and not value.producer.blocks:
            value.info = replace(value.info, shape=merged)


def _in_order(nodes: Sequence[tf.compat.v1.NodeDef]) -> Iterator[tf.compat.v1.NodeDef]:
    """Yields nodes in a stable topological order, which building gradients does not leave."""
    index = {node.name: position for position, node in enumerate(nodes)}
    order, ready = graphlib.TopologicalSorter[int](), list[int]()
    for position, node in enumerate(nodes):
        sources = (name.lstrip("^").partition(":")[0] for name in node.input)
        order.add(position, *(index[name] for name in sources if name in index))
    order.prepare()
    while order.is_active():
        for position in order.get_ready():
            heapq.heappush(ready, position)
        order.done(position := heapq.heappop(ready))
        yield nodes[position]
