"""Gradients, loops and activation checkpointing on TensorFlow."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import gradients_util

from keras_dist.backends.step_protocol import Keep, Rematerializer
from keras_dist.backends.tensorflow import recomputation
from keras_dist.backends.tensorflow.accumulation import by_replica as by_replica
from keras_dist.backends.tensorflow.accumulation import parts_of as parts_of
from keras_dist.backends.tensorflow.accumulation import sparse_gradient as sparse_gradient
from keras_dist.backends.tensorflow.accumulation import unreduced as unreduced
from keras_dist.backends.tensorflow.draws import from_row as from_row
from keras_dist.backends.tensorflow.flops import REPEATED
from keras_dist.backends.tensorflow.spmd.rules.elementwise import BINARY, UNARY
from keras_dist.backends.tensorflow.traces import Traced
from keras_dist.core.flop_shares import scope_for
from keras_dist.core.types import Function, Nested, Tensor

KEEPS: tuple[Keep, ...] = ("inputs",)
CAN_VECTORIZE = PRUNES_LOOPS = False
_ELEMENTWISE = {*UNARY, *BINARY, "SelectV2", "ClipByValue", "Identity", "StopGradient"}
trace_once = Traced


def gradient(
    function: Callable[..., tuple[Tensor, Nested]], tensors: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Nested]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(tensors)
        value, extra = function(*tensors)
    return tape.gradient(value, list(tensors), unconnected_gradients="zero"), extra


def scan(body: Function, carry: Nested, stacks: Nested) -> tuple[Nested, Nested]:
    count = tf.nest.flatten(stacks)[0].shape[0]

    def rows_at(index: Tensor) -> Nested:
        return tf.nest.map_structure(lambda stack: tf.gather(stack, index), stacks)

    def iterate(index: Tensor, carry: Nested, arrays: Nested) -> Nested:
        carry, rows = body(carry, rows_at(index))
        return index + 1, carry, tf.nest.map_structure(lambda a, x: a.write(index, x), arrays, rows)

    _, like = body(carry, rows_at(0))  # For its shapes only: the partitioner drops these ops.
    arrays = tf.nest.map_structure(
        lambda x: tf.TensorArray(x.dtype, count, element_shape=x.shape), like
    )
    _, carry, arrays = tf.while_loop(
        lambda index, *_: index < count, iterate, (0, carry, arrays), parallel_iterations=1
    )
    return carry, tf.nest.map_structure(lambda array: array.stack(), arrays)


def repeat(count: int, body: Callable[[Tensor, Nested], Nested], carry: Nested) -> Nested:
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, carry: (index + 1, body(index, carry)),
        (0, carry),
        parallel_iterations=1,
        maximum_iterations=count,
    )[1]


def add_at(stack: Tensor, place: Sequence[Tensor], x: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_add(stack, tf.stack(place)[None], x[None])


def wide_matmul(left: Tensor, right: Tensor, is_repeated: bool) -> Tensor:
    product = tf.matmul(left, right, name=REPEATED if is_repeated else None)
    return product if product.dtype == tf.float64 else tf.cast(product, tf.float32)


def counted(share: float) -> AbstractContextManager[object]:
    return tf.name_scope(scope_for(share))


def together(tensors: list[Tensor]) -> list[Tensor]:
    return tensors


def keep(x: Tensor) -> Tensor:
    return x


def vmap(function: Function) -> Function:
    def on_one(*stacks: Nested) -> Nested:
        results = function(*tf.nest.map_structure(lambda x: tf.squeeze(x, 0), stacks))
        return tf.nest.map_structure(lambda x: tf.expand_dims(x, 0), results)

    return on_one


def is_elementwise(function: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    traced = tf.function(lambda x: function(x), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec(like.shape, like.dtype)).graph
    return not graph.external_captures and all(
        op.type in _ELEMENTWISE | {"Placeholder", "NoOp"}
        or (op.type == "Const" and op.outputs[0].shape.rank == 0)
        for op in graph.get_operations()
    )


def checkpoint(function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Calls `function`, and recomputes its activations in the backward pass."""
    if shares_one_graph():
        return recomputation.checkpoint(function, tensors)
    first: list[Tensor] = []  # `tf.recompute_grad` handles only floats, so the rest bypasses it.

    def on_floats(*floats: Tensor) -> list[Tensor]:
        results = function(*_with_floats(tensors, floats))
        first.extend(() if first else results)
        return [x for x in results if x.dtype.is_floating]

    floats = tf.recompute_grad(on_floats)(*(x for x in tensors if x.dtype.is_floating))
    return _with_floats(first, floats)


def _with_floats(tensors: Sequence[Tensor], floats: Sequence[Tensor]) -> list[Tensor]:
    given = iter(floats)
    return [next(given) if x.dtype.is_floating else x for x in tensors]


def evaluate(function: Callable[[], Nested]) -> Nested:
    with tf.device("CPU"):
        return function()


def scope() -> object:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def primal_of(x: Tensor) -> Tensor:
    return x


def order_of(x: Tensor) -> int:
    return gradients_util.PossibleTapeGradientTypes([x])


def may_differentiate(leaves: Sequence[object]) -> bool:
    return record.could_possibly_record()


def with_gradient(
    result: Tensor, operands: Sequence[Tensor], backward: Function, saved: Nested
) -> Tensor:
    @tf.custom_gradient
    def attach(result: Tensor, *_: Tensor) -> tuple[Tensor, Function]:
        return tf.identity(result), lambda x: (None, *backward(tf.convert_to_tensor(x), saved))

    return attach(result, *operands)


def superseding(earlier: Sequence[Tensor], x: Tensor) -> Tensor:
    """Rewires the earlier results, unless `x` depends on one, perhaps by way of a variable."""
    for old in earlier:
        later = x.graph.get_operations()[x.graph.get_operations().index(old.op) :]
        tainted = {id(old)}
        for op in later:
            if any(id(y) in tainted for y in op.inputs):
                handles = [y for y in op.inputs if y.dtype == tf.resource]
                tainted.update(map(id, (*op.outputs, *handles)))
        if id(x) not in tainted:
            old.op._update_input(0, x)
    return tf.raw_ops.Identity(input=x)


def shares_one_graph() -> bool:
    return not tf.executing_eagerly()


def escaped_from(error: Exception) -> None:
    """Returns None: blocks are traced in the step's own graph, so no tensor can escape."""


def rematerializer() -> Rematerializer:
    def run(function: Function, tensors: Sequence[Tensor], keep: Keep, refuse: Function) -> Nested:
        if tf.executing_eagerly():
            return checkpoint(function, tensors)
        return recomputation.checkpoint(function, tensors, refuse)

    return run
