"""What TensorFlow needs to sum gradients over microbatches in a loop."""

import json
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_dist import compat
from keras_dist.backends.tensorflow.spmd.ir import TERMS_ATTR
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec
from keras_dist.core.types import Function, Nested, Tensor


def trace_once(function: Function, arguments: Nested) -> tuple[Nested, Function, Function]:
    traced = tf.function(lambda *given: function(*given), autograph=False)
    concrete = traced.get_concrete_function(*arguments)
    like = concrete.structured_outputs

    def first(*given: Nested) -> Nested:
        """Copies the ops that lead to that result into the current graph."""
        graph, needed = tf.compat.v1.get_default_graph(), set(map(id, tf.nest.flatten(like[0])))
        actual = [*filter(tf.is_tensor, tf.nest.flatten(given)), *concrete.captured_inputs]
        made, ops = dict(zip(map(id, concrete.inputs), actual, strict=True)), []
        for op in reversed(concrete.graph.get_operations()):
            if any(id(x) in needed and id(x) not in made for x in op.outputs):
                needed.update(map(id, op.inputs))
                ops.append(op)
        for function in concrete.graph._functions.values():  # Those that loops and branches call.
            graph._add_function_recursive(function)
        for op in reversed(ops):
            inputs, dtypes = [made[id(x)] for x in op.inputs], [x.dtype for x in op.outputs]
            copy = graph._create_op_internal(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))
            made.update(zip(map(id, op.outputs), copy.outputs, strict=True))
        return tf.nest.map_structure(lambda x: made[id(x)], like[0])

    return like, concrete, first


def unreduced(
    step: Function, mesh: Mesh, axes: Axes, rows: int, specs: Callable[[], Sequence[Spec]]
) -> Function:
    def by_replica(gradient: Nested, spec: Spec) -> Nested:
        if not isinstance(gradient, tf.Tensor):
            return gradient
        if not axes:
            return gradient[None]
        widths = [(0, mesh.count(axes) - 1), *[(0, 0)] * gradient.shape.rank]
        parts = tf.pad(tf.expand_dims(gradient, 0), widths)
        if tf.is_symbolic_tensor(parts):  # Our partitioner then leaves each replica its own term.
            note = tf.compat.v1.AttrValue(s=json.dumps((axes, *spec)).encode())
            parts.op._set_attr(TERMS_ATTR, note)
        return parts

    def run(*arguments: Nested) -> Nested:
        results = step(*arguments)
        return results._replace(gradients=list(map(by_replica, results.gradients, specs())))

    return run


def parts_of(gradient: Tensor) -> Nested:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    if not gradient.values.shape.is_fully_defined():
        return tf.convert_to_tensor(gradient)
    return gradient.values, tf.reshape(gradient.indices, gradient.values.shape[:1])


def sparse_gradient(values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    return tf.IndexedSlices(values, rows, tf.constant(list(shape)))


def watch_variables() -> Callable[[Sequence[keras.Variable]], bool]:
    if tf.executing_eagerly():
        return lambda _: False
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())

    def were_used(variables: Sequence[keras.Variable]) -> bool:
        handles = {id(compat.stored_value(variable).handle) for variable in variables}
        inner = {id(inside) for outside, inside in graph.captures if id(outside) in handles}
        return any(id(x) in inner for op in graph.get_operations()[start:] for x in op.inputs)

    return were_used
