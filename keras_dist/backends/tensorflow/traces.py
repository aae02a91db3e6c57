"""One trace of a microbatch's step: calling parts of it, and following its differentiations."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

from keras_dist import compat
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import current_trace


class Traced:
    def __init__(self, function: Function, arguments: Nested) -> None:
        def run(*given: Nested) -> Nested:
            self._inputs = given
            return function(*given)

        self._concrete = tf.function(run, autograph=False).get_concrete_function(*arguments)
        self.like = self._concrete.structured_outputs

    def __call__(self, *arguments: Nested) -> Nested:
        return self._concrete(*arguments)

    def only(self, pick: Function, writes: Sequence[keras.Variable] | None = None) -> Function:
        concrete, wanted = self._concrete, pick(self.like)
        ends = [x.op for x in _tensors(wanted)]
        handles = set(self._handles(writes or ()))
        ops = self._behind(ends) if writes is None else self._with_writes(ends, handles)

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

    def dependents(self, argument: int, variables: Sequence[Any]) -> tuple[Nested, set[int]]:
        found = set(map(id, _tensors(self._inputs[argument])))
        for op in self._ops:
            if any(id(x) in found for x in op.inputs):
                found.update(map(id, op.outputs), _writes_of(op))
        results = tf.nest.map_structure(lambda x: id(x) in found, self.like)
        return results, self._places(variables, found)

    def written(self, variables: Sequence[Any]) -> set[int]:
        return self._places(variables, {x for op in self._ops for x in _writes_of(op)})

    def recipe(self, pick: Function) -> Hashable:
        ops = self._behind([x.op for x in _tensors(pick(self.like))])
        constants = (op.get_attr("value").SerializeToString() for op in ops if op.type == "Const")
        return *(op.type for op in ops), *constants

    @property
    def _ops(self) -> list[tf.Operation]:
        return self._concrete.graph.get_operations()

    def _handles(self, variables: Sequence[keras.Variable]) -> list[int | None]:
        """Returns the id of each variable's handle inside the trace, if it is used there."""
        inner = {id(outside): id(inside) for outside, inside in self._concrete.graph.captures}
        for outside, inside in tf.compat.v1.get_default_graph().captures:
            if id(inside) in inner:
                inner[id(outside)] = inner[id(inside)]
        return [inner.get(id(compat.stored_value(variable).handle)) for variable in variables]

    def _places(self, variables: Sequence[keras.Variable], handles: set[int]) -> set[int]:
        return {place for place, own in enumerate(self._handles(variables)) if own in handles}

    def _behind(self, ends: Iterable[tf.Operation]) -> list[tf.Operation]:
        """Returns, in order, the ops that lead to `ends`."""
        needed = set(ends)
        for op in reversed(self._ops):
            needed.update(x.op for x in op.inputs if op in needed)
        return [op for op in self._ops if op in needed]

    def _with_writes(
        self, ends: list[tf.Operation], handles: set[int | None]
    ) -> list[tf.Operation]:
        """A variable gets all of its writes or none, so one that is moved is also put back."""
        writers = [op for op in self._ops if handles & _writes_of(op)]
        ops = self._behind(ends + writers)
        needed, written, reread = set(ops), set[int](), set[int | None]()
        for op in self._ops:
            if op in needed:
                reread |= written & set(map(id, op.inputs))
            written |= _writes_of(op)
        return ops if reread <= handles else self._with_writes(ends, handles | reread)


def _tensors(nest: Nested) -> list[Tensor]:
    return list(filter(tf.is_tensor, tf.nest.flatten(nest)))


def _writes_of(op: tf.Operation) -> set[int]:
    """Returns the ids of the handles that an op writes to."""
    return set(map(id, get_read_write_resource_inputs(op)[1]))


def gradient(
    original: Function, tape: object, /, target: Nested, sources: Nested, *args: Any, **options: Any
) -> Nested:
    """Intercepts `GradientTape.gradient`."""
    derivatives, listed = current_trace().derivatives, tf.nest.flatten(sources)
    with derivatives.differentiating(listed):
        gradients = original(tape, target, sources, *args, **options)
    if not derivatives.follows(listed):
        return gradients
    own = tf.nest.flatten(gradients)
    dense = [getattr(x, "values", x) for x in own if x is not None]
    derivatives.are_recorded |= record.should_record_backprop(dense)
    return tf.nest.pack_sequence_as(gradients, derivatives.replace(listed, own))
