"""Reading a model's step as a program, without running it."""

import contextlib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from keras_dist import compat
from keras_dist.backends.scopes import active_roles
from keras_dist.backends.tensorflow import execution, reports, tensors
from keras_dist.backends.tensorflow.flops import model_flops
from keras_dist.backends.tensorflow.graph_reader import GraphReader, value_like
from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT_ATTR, Block, Value
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.graph import Graph, Variable, add_variables
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Function, Nested, StepKind, Tensor, Transform, unchanged


def concrete_step(
    model: keras.Model, kind: StepKind, batch: Nested, transform: Transform
) -> tuple[Any, list[Tensor]]:
    """The traced function and its arguments, of which the batch's tensors are the first."""
    step = transform(getattr(model, f"{kind}_step"))
    leaves = keras.tree.flatten(batch)
    arrays = [tf.convert_to_tensor(x) for x in leaves if hasattr(x, "__array__")]

    def call(*traced: Any) -> Any:
        remaining = iter(traced)
        filled = [next(remaining) if hasattr(x, "__array__") else x for x in leaves]
        return step(keras.tree.pack_sequence_as(batch, filled))

    function = tf.function(call).get_concrete_function(*map(tf.TensorSpec.from_tensor, arrays))
    return function, [*arrays, *function.captured_inputs]


def trace_step(
    model: keras.Model, kind: StepKind, batch: Nested, transform: Transform = unchanged
) -> tuple[Block, dict[int, Value]]:
    """The batch's tensors are the first parameters. The map gives others by their handle's id."""
    function, arguments = concrete_step(model, kind, batch, transform)
    find = execution.sources_of(function._inference_function)
    source = find(tf.compat.as_str(function._inference_function.name))
    found = map(tensors.shards_of, arguments)
    infos = [
        shards.operand.info if shards else tensors.describe(argument)
        for argument, shards in zip(arguments, found, strict=True)
    ]
    block = execution.reader(find).read(source, infos)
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
    marked = tf.raw_ops.Identity(input=x)
    note = json.dumps({"output": key}).encode()
    marked.op._set_attr(CONSTRAINT_ATTR, tf.compat.v1.AttrValue(s=note))
    return marked


def apply_plan(step: Function, mesh: Mesh, plan_for: object) -> Function:
    """The partitioner follows a plan from the layouts of variables and layers' outputs alone."""
    return step


def simplify(step: Function, makes_loops: bool) -> Function:
    """The partitioner drops dead code by itself."""
    return step


def runs_op_by_op(model: keras.Model) -> bool:
    return False


def labelled(label: str) -> AbstractContextManager[object]:
    """Keras has opened a name scope for it."""
    reports.label_ops(label)
    return contextlib.nullcontext()
