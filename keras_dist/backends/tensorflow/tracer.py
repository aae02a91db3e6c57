"""Tracing a model's step into the partitioner's IR or the planner's graph, without running it."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from keras_dist import compat
from keras_dist.backends.scopes import active_roles
from keras_dist.backends.tensorflow import arrays, execution, reports, tensors
from keras_dist.backends.tensorflow.flops import model_flops
from keras_dist.backends.tensorflow.graph_reader import GraphReader, value_like
from keras_dist.backends.tensorflow.spmd.ir import Block, Value
from keras_dist.backends.tensorflow.spmd.reader import Reader
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.graph import Graph, Variable, add_variables
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Function, Nested, StepKind, Tensor, Transform, unchanged


def concrete_step(
    model: keras.Model, kind: StepKind, batch: Nested, transform: Transform
) -> tuple[Any, list[Tensor]]:
    """Returns the traced step and its arguments: the batch's tensors, then the captured ones."""
    step = transform(getattr(model, f"{kind}_step"))
    leaves = keras.tree.flatten(batch)
    inputs = [tf.convert_to_tensor(x) for x in leaves if hasattr(x, "__array__")]

    def call(*traced: Any) -> Any:
        remaining = iter(traced)
        filled = [next(remaining) if hasattr(x, "__array__") else x for x in leaves]
        return step(keras.tree.pack_sequence_as(batch, filled))

    function = tf.function(call).get_concrete_function(*map(tf.TensorSpec.from_tensor, inputs))
    return function, [*inputs, *function.captured_inputs]


def trace_step(
    model: keras.Model, kind: StepKind, batch: Nested, transform: Transform = unchanged
) -> tuple[Block, dict[int, Value]]:
    """Returns the step's IR, and its parameters by their argument's id. The batch comes first."""
    function, arguments = concrete_step(model, kind, batch, transform)
    find = execution.sources_of(function._inference_function)
    source = find(tf.compat.as_str(function._inference_function.name))
    found = map(tensors.shards_of, arguments)
    infos = [
        shards.operand.info if shards else tensors.describe(argument)
        for argument, shards in zip(arguments, found, strict=True)
    ]
    block = Reader(find).read(source, infos)
    block.prune()
    return block, dict(zip(map(id, arguments), block.params, strict=True))


def train_flops(model: keras.Model, batch: Nested) -> float:
    roles = active_roles()
    return model_flops(trace_step(model, "train", batch)[0], roles.mesh if roles else None)


def read_step(
    model: keras.Model,
    kind: StepKind,
    batch: Nested,
    variables: Sequence[Variable],
    roles: AxisRoles,
    transform: Transform,
) -> tuple[Graph, object]:
    (block, params), graph = trace_step(model, kind, batch, transform), Graph()
    values, reader = add_variables(graph, variables), GraphReader(graph, roles.mesh)
    for variable in variables:
        if param := params.get(id(compat.stored_value(variable.source).handle)):
            reader.values[param] = values[variable.key]
    for param in block.params[: sum(hasattr(x, "__array__") for x in keras.tree.flatten(batch))]:
        spec = roles.batch_placement(param.dims).spec
        reader.values[param] = graph.add_batch(value_like(param), spec)
    reader.read(block, 1)
    return graph, None


def mark_output(x: tf.Tensor, key: str) -> Tensor:
    return arrays.annotated(x, {"output": key})


def apply_plan(step: Function, mesh: Mesh, plan_for: object) -> Function:
    """Returns `step`: the layouts of variables and layer outputs suffice to follow a plan."""
    return step


def simplify(step: Function, makes_loops: bool) -> Function:
    """Returns `step`, since the partitioner drops dead code by itself."""
    return step


def runs_op_by_op(model: keras.Model) -> bool:
    return False


def labelled(label: str) -> AbstractContextManager[object]:
    """Records the label for the current name scope, which Keras has just opened."""
    reports.label_ops(label)
    return contextlib.nullcontext()
