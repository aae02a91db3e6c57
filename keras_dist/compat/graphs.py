"""The graph of a Functional model. A node is one call of a layer or an op."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import keras

from keras_dist.compat.layers import Functional
from keras_dist.core.types import Function, Nested, Tensor

Node: TypeAlias = Any
"""A Keras node, which has an `operation`, and symbolic `input_tensors` and `outputs`."""


def graph_of(layer: keras.Layer) -> keras.Function | None:
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, Functional) else None


def nodes_of(graph: keras.Function) -> list[Node]:
    """Returns the graph's nodes, except inputs, in the order in which Keras runs them."""
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def run_nodes(nodes: Iterable[Node], tensors: dict[int, Tensor], operation_fn: Function) -> None:
    """Runs the nodes, and adds their results to `tensors` under the symbolic tensors' ids."""
    for node in nodes:
        args, kwargs = node.arguments.fill_in(tensors)
        results = keras.tree.flatten(operation_fn(node.operation)(*args, **kwargs))
        tensors.update(zip(map(id, node.outputs), results, strict=False))


def outputs_of(graph: keras.Function, tensors: dict[int, Tensor]) -> Nested:
    flat = [tensors[id(x)] for x in graph.outputs]
    return keras.tree.pack_sequence_as(graph._outputs_struct, flat)
