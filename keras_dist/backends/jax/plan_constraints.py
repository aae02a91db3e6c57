"""Making XLA follow a plan, by sharding constraints on single ops of the traced step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

from keras_dist.backends.jax import shardings
from keras_dist.backends.jax.graph_reader import outline
from keras_dist.core.graph import Constraints, Site
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec
from keras_dist.core.types import Function, Nested
from keras_dist.runtime.trace import tracing


def apply_plan(
    step: Function, mesh: Mesh, plan_for: Callable[[Any, Any], Mapping[Site, Constraints]]
) -> Function:
    def run(state: Nested, data: Nested) -> Nested:
        with tracing(marks_outputs=True):
            closed, shapes = jax.make_jaxpr(lambda *a: step(*a), return_shape=True)(state, data)
        constrained = _with_constraints(closed, mesh, plan_for(outline(closed.jaxpr), data))
        results = core.jaxpr_as_fun(constrained)(*jax.tree.leaves((state, data)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _with_constraints(
    closed: core.ClosedJaxpr, mesh: Mesh, constraints: Mapping[Site, Constraints]
) -> Any:
    inside = {site[:length] for site in constraints for length in range(0, len(site), 2)}

    def rewritten(program: Any, path: tuple[int, ...]) -> Any:
        jaxpr = getattr(program, "jaxpr", program)
        if path not in inside:
            return program
        equations = []
        for index, equation in enumerate(jaxpr.eqns):
            site = (*path, index)
            if site in constraints:
                equations += _constrained(equation, mesh, constraints[site])
            else:
                equations.append(_with_bodies(equation, site, rewritten))
        new = jaxpr.replace(eqns=equations)
        return new if jaxpr is program else program.replace(jaxpr=new)

    return rewritten(closed, ())


def _with_bodies(
    equation: core.JaxprEqn, site: tuple[int, ...], change: Callable[[Any, Any], Any]
) -> Any:
    count = 0

    def changed(value: Any) -> Any:
        nonlocal count
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            count += 1
            return change(value, (*site, count - 1))
        is_branches = type(value) is tuple and value and hasattr(value[0], "eqns")
        return tuple(map(changed, value)) if is_branches else value

    params = {name: changed(value) for name, value in equation.params.items()}
    return equation.replace(params=params) if count else equation


def _constrained(equation: core.JaxprEqn, mesh: Mesh, constraints: Constraints) -> list[Any]:
    inputs, outputs = list(equation.invars), list(equation.outvars)
    before, after = [], []
    for index, spec in constraints.inputs:
        source, inputs[index] = inputs[index], core.Var(inputs[index].aval)
        before.append(_constraint(mesh, spec).replace(invars=[source], outvars=[inputs[index]]))
    for index, spec in reversed(constraints.outputs):
        target, outputs[index] = outputs[index], core.Var(outputs[index].aval)
        after.append(_constraint(mesh, spec).replace(invars=[outputs[index]], outvars=[target]))
    return [*before, equation.replace(invars=inputs, outvars=outputs), *reversed(after)]


@functools.cache
def _constraint(mesh: Mesh, spec: Spec) -> Any:
    """Returns a sharding-constraint equation, reusable for any tensor of the spec's rank."""
    example = jax.ShapeDtypeStruct((len(mesh.devices),) * len(spec), "float32")
    sharding = shardings.sharding(mesh, spec)
    return jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, sharding))(example).eqns[0]
