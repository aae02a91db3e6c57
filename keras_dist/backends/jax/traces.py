"""One trace of a microbatch's step: calling parts of it, and following its differentiations."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.tree_util import Partial, PyTreeDef

from keras_dist.backends.jax.jaxprs import behind, only_results, part_of, simplified
from keras_dist.core.types import Function, Nested
from keras_dist.runtime.trace import current_trace


class Traced:
    def __init__(self, function: Function, arguments: Nested) -> None:
        self._closed, self._structure = simplified(function, arguments)
        self.like = jax.tree.unflatten(self._structure, self._closed.out_avals)
        self._places = jax.tree.unflatten(self._structure, range(self._structure.num_leaves))
        self._inputs = jax.tree.unflatten(jax.tree.structure(arguments), self._closed.jaxpr.invars)

    def __call__(self, *arguments: Nested) -> Nested:
        return _call(self._closed, self._structure, arguments)

    def only(self, pick: Function, writes: object = None) -> Function:
        places, structure = jax.tree.flatten(pick(self._places))
        closed = only_results(self._closed, places)
        return lambda *arguments: _call(closed, structure, arguments)

    def dependents(self, argument: int, variables: Sequence[Any]) -> tuple[Nested, set[int]]:
        jaxpr, found = self._closed.jaxpr, set(map(id, jax.tree.leaves(self._inputs[argument])))
        for equation in jaxpr.eqns:
            if any(id(x) in found for x in equation.invars):
                found.update(map(id, equation.outvars))
        return jax.tree.unflatten(self._structure, [id(x) in found for x in jaxpr.outvars]), set()

    def written(self, variables: Sequence[Any]) -> set[int]:
        return set()  # A step here returns its state.

    def recipe(self, pick: Function) -> Hashable:
        jaxpr = only_results(self._closed, jax.tree.leaves(pick(self._places))).jaxpr
        return str(part_of(jaxpr, behind(jaxpr.eqns, jaxpr.outvars)))


def _call(closed: core.ClosedJaxpr, structure: PyTreeDef, arguments: Nested) -> Nested:
    results = core.jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))
    # A constant comes as a Python number.
    return jax.tree.unflatten(structure, map(jnp.asarray, results))


def vjp(original: Function, function: Function, /, *primals: Nested, **options: Any) -> Nested:
    """Intercepts `jax.vjp`, which `jax.grad` and its kin call."""
    derivatives, sources = current_trace().derivatives, jax.tree.leaves(primals)
    with derivatives.differentiating(sources):
        value, pullback, *aux = original(function, *primals, **options)

    def replacing(pullback: Function, *cotangents: Nested) -> Nested:
        with derivatives.differentiating(()):
            gradients, structure = jax.tree.flatten(pullback(*cotangents))
        if derivatives.follows(sources):  # This call may be mapped or compiled by itself.
            gradients = derivatives.replace(sources, gradients)
        return jax.tree.unflatten(structure, gradients)

    return value, Partial(replacing, pullback) if derivatives.follows(sources) else pullback, *aux
