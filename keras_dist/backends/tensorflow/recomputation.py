"""Activation checkpointing as a graph rewrite, so that a block's Python runs only once.

The block is traced and differentiated as usual. An op of the backward pass that would read one of
its inner tensors gets a copy instead, which is computed once the block's gradient has arrived.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util

from keras_dist.core.types import Function, Nested, Tensor

_NEVER_COPIED = ("Const", "Placeholder")


def checkpoint(
    function: Callable[..., list[Tensor]],
    tensors: Sequence[Tensor],
    refuse: Callable[[str], None] = lambda _: None,
) -> list[Tensor]:
    graph = tf.compat.v1.get_default_graph()
    start = graph.num_operations()
    results = function(*tensors)
    inside = graph.get_operations()[start:]

    @tf.custom_gradient
    def marked(*floats: Tensor) -> tuple[list[Tensor], Function]:
        def backward(*upstreams: Tensor) -> Nested:
            if tf.compat.v1.get_default_graph() is graph:
                arrived = tf.nest.flatten(upstreams, expand_composites=True)
                _Copies.of(graph).add(inside, results, [x.op for x in arrived if x is not None])
            else:
                refuse("it is called inside a loop, a branch or a tf.function")
            return upstreams

        return list(floats), backward

    floats = [x for x in results if x.dtype.is_floating]
    given = iter(marked(*floats) if floats else ())
    return [next(given) if x.dtype.is_floating else x for x in results]


class _Copies:
    """Replaces a graph's op constructor, so that new ops read recomputed copies of activations."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph, self._create = graph, graph._create_op_internal
        self._after: dict[tf.Operation, list[tf.Operation]] = {}
        """For each op to be recomputed, the ops that its copy must wait for."""
        self._made: dict[tf.Operation, tf.Operation] = {}
        self._kept: set[int] = set()

    @classmethod
    def of(cls, graph: tf.Graph) -> "_Copies":
        if not isinstance(graph._create_op_internal, cls):
            graph._create_op_internal = cls(graph)
        return graph._create_op_internal

    def add(
        self, ops: Sequence[tf.Operation], kept: Sequence[Tensor], after: list[tf.Operation]
    ) -> None:
        """Marks ops for recomputation, except stateful ones, which could give another result."""
        self._kept.update(map(id, kept))
        for op in ops:
            self._made.pop(op, None)
            if not op.op_def.is_stateful and op.type not in _NEVER_COPIED:
                self._after[op] = after

    def __call__(self, op_type: str, inputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        pending = list(filter(self._lacks_copy, inputs))
        while pending:
            if earlier := list(filter(self._lacks_copy, pending[-1].op.inputs)):
                pending += earlier
            elif self._lacks_copy(x := pending.pop()):
                self._made[x.op] = self._copy(x.op)
        return self._create(op_type, list(map(self._in_place_of, inputs)), *args, **kwargs)

    def _is_inner(self, x: Tensor) -> bool:
        return tf.is_symbolic_tensor(x) and x.op in self._after and id(x) not in self._kept

    def _lacks_copy(self, x: Tensor) -> bool:
        """Whether `x` has yet to be copied. An early copy of a loop lacks its gradient outputs."""
        made = self._made.get(x.op) if self._is_inner(x) else x
        return made is not x and (made is None or x.value_index >= len(made.outputs))

    def _in_place_of(self, x: Tensor) -> Tensor:
        return self._made[x.op].outputs[x.value_index] if self._is_inner(x) else x

    def _copy(self, op: tf.Operation) -> tf.Operation:
        graph, waits = self._graph, [*op.control_inputs, *self._after[op]]
        with graph.name_scope(None), graph.device(op.device), graph.control_dependencies(waits):
            copy = self._create(
                op.type,
                list(map(self._in_place_of, op.inputs)),
                [x.dtype for x in op.outputs],
                name=f"{op.name}_again",
                attrs=dict(op.node_def.attr),
                op_def=op.op_def,
            )
        for old, new in zip(op.outputs, copy.outputs, strict=True):
            new.set_shape(old.shape)
            handle_data_util.copy_handle_data(old, new)
        return copy
