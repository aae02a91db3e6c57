"""Reading a model's step as a program, without running it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
import keras
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from keras_dist import compat
from keras_dist.backends.jax import graph_reader, plan_constraints, shardings
from keras_dist.backends.jax.flops import model_flops
from keras_dist.backends.jax.graph_reader import LABEL, GraphReader, outline, value_like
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
    """Returns the step's jaxpr, whose inputs are the state's leaves and then the batch's."""
    variables = state_variables(model, kind)
    stored = (compat.stored_value(v) for group in variables for v in group)
    placement = next(filter(None, map(shardings.placement_of, stored)), None)
    # A tensor's type includes its mesh. Without one here, JAX would trace extra ops to add it.
    on_mesh = placement and shardings.sharding(placement.mesh, ())

    def abstract(x: Tensor) -> Tensor:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=on_mesh)

    state = tuple(list(map(abstract, group)) for group in variables)
    step = transform(getattr(model, f"{kind}_step"))
    # The lambda keeps JAX from reusing a cached trace of `step`.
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
    return checkpoint_name(x, graph_reader.OUTPUT_MARK + key)


apply_plan = plan_constraints.apply_plan


def simplify(step: Function, makes_loops: bool) -> Function:
    def run(*arguments: Nested) -> Nested:
        (closed, structure), leaves = simplified(step, arguments), jax.tree.leaves(arguments)
        if makes_loops or current_trace().offload_inputs:
            return jax.tree.unflatten(structure, evaluate_with_loops(closed, leaves, makes_loops))
        return jax.tree.unflatten(structure, core.jaxpr_as_fun(closed)(*leaves))

    return run


def runs_op_by_op(model: keras.Model) -> bool:
    return not model.jit_compile


def labelled(label: str) -> AbstractContextManager[object]:
    """Labels ops only for the graph reader: labels keep identical layers from sharing code."""
    return jax.named_scope(LABEL + label) if current_trace().labels_ops else nullcontext()
