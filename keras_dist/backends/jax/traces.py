"""One trace of a microbatch's step: calling parts of it, and following its differentiations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.extend import core
from jax.tree_util import PyTreeDef

from keras_dist.backends.jax.jaxprs import behind, only_results, simplified
from keras_dist.core.types import Function, Nested
from keras_dist.runtime.trace import current_trace, tracing


class Traced:
    def __init__(self, function: Function, arguments: Nested) -> None:
        self._closed, self._structure = simplified(function, arguments)
        self.like = jax.tree.unflatten(self._structure, self._closed.out_avals)
        self._places = jax.tree.unflatten(self._structure, range(self._structure.num_leaves))
        self._inputs = jax.tree.unflatten(jax.tree.structure(arguments), self._closed.jaxpr.invars)

    def __call__(self, *arguments: Nested) -> Nested:
        return _call(self._closed, self._structure, arguments)

    def only(self, pick: Function, keeps_writes: bool = False) -> Function:
        places, structure = jax.tree.flatten(pick(self._places))
        closed = only_results(self._closed, places)
        return lambda *arguments: _call(closed, structure, arguments)

    def reads(self, argument: int, pick: Function, with_effects: bool = False) -> bool:
        jaxpr = only_results(self._closed, jax.tree.leaves(pick(self._places))).jaxpr
        equations = jaxpr.eqns if with_effects else behind(jaxpr.eqns, jaxpr.outvars)
        used = {id(x) for own in (jaxpr.outvars, *(e.invars for e in equations)) for x in own}
        return any(id(x) in used for x in jax.tree.leaves(self._inputs[argument]))

    def written(self, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
        return []  # A step here returns its state.


def _call(closed: core.ClosedJaxpr, structure: PyTreeDef, arguments: Nested) -> Nested:
    results = core.jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))
    # A constant comes as a Python number.
    return jax.tree.unflatten(structure, map(jnp.asarray, results))


def vjp(original: Function, function: Function, /, *primals: Nested, **options: Any) -> Nested:
    """Intercepts `jax.vjp`, which `jax.grad` and its kin call."""
    derivatives, sources = current_trace().derivatives, jax.tree.leaves(primals)
    with tracing(derivatives=None):
        value, pullback, *aux = original(function, *primals, **options)

    def replacing(*cotangents: Nested) -> Nested:
        with tracing(derivatives=None):
            gradients, structure = jax.tree.flatten(pullback(*cotangents))
        is_followed = derivatives.follows(sources)  # A Jacobian maps this call.
        return structure.unflatten(
            derivatives.replace(sources, gradients) if is_followed else gradients
        )

    return value, replacing if derivatives.follows(sources) else pullback, *aux
