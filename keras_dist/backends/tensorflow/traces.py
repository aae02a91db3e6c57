"""One trace of a microbatch's step: calling parts of it, and following its differentiations."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

from keras_dist import compat
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import current_trace, tracing


class Traced:
    def __init__(self, function: Function, arguments: Nested) -> None:
        def run(*given: Nested) -> Nested:
            self._inputs = given
            return function(*given)

        self._concrete = tf.function(run, autograph=False).get_concrete_function(*arguments)
        self.like = self._concrete.structured_outputs

    def __call__(self, *arguments: Nested) -> Nested:
        return self._concrete(*arguments)

    def only(self, pick: Function, keeps_writes: bool = False) -> Function:
        concrete, wanted = self._concrete, pick(self.like)
        ops = self._behind((x.op for x in _tensors(wanted)), keeps_writes)

        def copy(*given: Nested) -> Nested:
            """Copies the ops that lead to those results into the current graph."""
            graph, actual = tf.compat.v1.get_default_graph(), _tensors(given)
            made = dict(
                zip(map(id, concrete.inputs), actual + concrete.captured_inputs, strict=True)
            )
            for function in concrete.graph._functions.values():  # Those of loops and branches.
                graph._add_function_recursive(function)
            for op in ops:
                if op.outputs and id(op.outputs[0]) in made:
                    continue
                inputs, dtypes = [made[id(x)] for x in op.inputs], [x.dtype for x in op.outputs]
                new = graph._create_op_internal(
                    op.type, inputs, dtypes, attrs=dict(op.node_def.attr)
                )
                for x, y in zip(op.outputs, new.outputs, strict=True):
                    y.set_shape(x.shape)
                    made[id(x)] = y
            return tf.nest.map_structure(lambda x: made.get(id(x)), wanted)

        return copy

    def reads(self, argument: int, pick: Function, with_effects: bool = False) -> bool:
        ends = [x.op for x in _tensors(pick(self.like))]
        ends += self._concrete.graph.control_outputs if with_effects else []
        needed = set(self._behind(ends, through_writes=True))
        return any(x.op in needed for x in _tensors(self._inputs[argument]))

    def written(self, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
        graph = self._concrete.graph
        writes = {id(x) for op in graph.get_operations() for x in _writes_of(op)}
        handles = {id(outside) for outside, inside in graph.captures if id(inside) in writes}
        outer = tf.compat.v1.get_default_graph().captures
        handles |= {id(outside) for outside, inside in outer if id(inside) in handles}
        return [v for v in variables if id(compat.stored_value(v).handle) in handles]

    def _behind(self, ends: Iterable[tf.Operation], through_writes: bool) -> list[tf.Operation]:
        """Returns, in order, the ops that lead to `ends`."""
        needed, found = set(ends), []
        for op in reversed(self._concrete.graph.get_operations()):
            if op in needed:
                found.append(op)
                needed.update(x.op for x in op.inputs)
                if through_writes and any(x.dtype == tf.resource for x in op.inputs):
                    needed.update(filter(_writes_of, op.control_inputs))
        return found[::-1]


def _tensors(nest: Nested) -> list[Tensor]:
    return list(filter(tf.is_tensor, tf.nest.flatten(nest)))


def _writes_of(op: tf.Operation) -> list[Tensor]:
    return list(get_read_write_resource_inputs(op)[1])


def gradient(
    original: Function, tape: object, /, target: Nested, sources: Nested, *args: Any, **options: Any
) -> Nested:
    """Intercepts `GradientTape.gradient`."""
    derivatives, listed = current_trace().derivatives, tf.nest.flatten(sources)
    with tracing(derivatives=None):
        gradients = original(tape, target, sources, *args, **options)
    own = tf.nest.flatten(gradients)
    # A tape that still records may differentiate these gradients, which a total cannot stand for.
    dense = [getattr(x, "values", x) for x in own if x is not None]
    if not derivatives.follows(listed) or record.should_record_backprop(dense):
        return gradients
    return tf.nest.pack_sequence_as(gradients, derivatives.replace(listed, own))
