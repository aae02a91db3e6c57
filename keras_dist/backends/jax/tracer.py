"""Reading a model's step as a program, without running it."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager

import jax
import keras
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from keras_dist import compat
from keras_dist.backends.jax import plan_constraints, shardings
from keras_dist.backends.jax.flops import model_flops
from keras_dist.backends.jax.graph_reader import (
    OUTPUT_MARK,
    GraphReader,
    label_scope,
    outline,
    value_like,
)
from keras_dist.backends.jax.jaxprs import simplified
from keras_dist.backends.jax.loops import evaluate_with_loops
from keras_dist.backends.jax.trainer_state import state_variables
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.graph import Graph, Variable, add_variables
from keras_dist.core.types import Function, Nested, StepKind, Tensor, Transform, unchanged
from keras_dist.runtime.trace import current_trace


def trace_step(
    model: keras.Model, kind: StepKind, batch: Nested, transform: Transform = unchanged
) -> core.ClosedJaxpr:
    """A closed jaxpr, whose inputs are the leaves of the state and then those of the batch."""

    variables = state_variables(model, kind)
    placements = (
        shardings.placement_of(compat.stored_value(v)) for group in variables for v in group
    )
    placement = next(filter(None, placements), None)
    # A tensor's type names its mesh, and JAX traces further ops where one with none meets it.
    on_mesh = placement and shardings.sharding(placement.mesh, ())

    def abstract(x: Tensor) -> Tensor:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=on_mesh)

    state = tuple(list(map(abstract, group)) for group in variables)
    step = transform(getattr(model, f"{kind}_step"))
    # A new function, because JAX would answer from an earlier trace of the same one.
    return jax.make_jaxpr(lambda *arguments: step(*arguments))(state, jax.tree.map(abstract, batch))


def train_flops(model: keras.Model, batch: Nested) -> float:
    return model_flops(trace_step(model, "train", batch).jaxpr)


def read_step(
    model: keras.Model,
    kind: StepKind,
    batch: Nested,
    variables: Sequence[Variable],
    roles: AxisRoles,
    transform: Transform,
) -> tuple[Graph, object]:
    jaxpr, graph = trace_step(model, kind, batch, transform).jaxpr, Graph()
    values = add_variables(graph, variables)
    by_id = {id(variable.source): values[variable.key] for variable in variables}
    state = [by_id[id(variable)] for group in state_variables(model, kind) for variable in group]
    inputs = map(value_like, jaxpr.invars[len(state) :])
    data = [graph.add_batch(value, roles.batch_placement(value.shape).spec) for value in inputs]
    results = GraphReader(graph, roles.mesh).read(jaxpr, state + data, (), 1)
    if kind != "predict":
        pairs = zip(results[len(results) - len(state) :], state, strict=True)
        graph.returns += [(new, old, 1) for new, old in pairs if new is not old]
    return graph, outline(jaxpr)


def mark_output(x: Tensor, key: str) -> Tensor:
    return checkpoint_name(x, OUTPUT_MARK + key)


apply_plan = plan_constraints.apply_plan


def simplify(step: Function, makes_loops: bool) -> Function:
    def run(*arguments: Nested) -> Nested:
        (closed, structure), leaves = simplified(step, arguments), jax.tree.leaves(arguments)
        results = (
            evaluate_with_loops(closed, leaves)
            if makes_loops
            else core.jaxpr_as_fun(closed)(*leaves)
        )
        return jax.tree.unflatten(structure, results)

    return run


def runs_op_by_op(model: keras.Model) -> bool:
    return not model.jit_compile


def labelled(label: str) -> AbstractContextManager[object]:
    """Only for the graph reader, since a label would keep like layers from sharing their code."""
    return (
        jax.named_scope(label_scope(label))
        if current_trace().labels_ops
        else contextlib.nullcontext()
    )
