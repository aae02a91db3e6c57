"""Finds the ops of a trace whose result for one row depends on other rows."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from keras_dist.backends.jax.flops import Equation, Jaxpr
from keras_dist.backends.jax.op_rules import rule_of

_UNCLEAR = ("pad", "reshape", "gather")
"""Ops that may lose track of the rows without mixing them, as padding for even shards does."""


def mixing_ops(jaxpr: Jaxpr, dims: Sequence[int | None]) -> tuple[set[Any], set[Any]]:
    """Returns the results of the ops that surely mix rows, and of those that may.

    `dims` has each input's dimension of rows.
    """
    rows = {x: dim for x, dim in zip(jaxpr.invars, dims, strict=True) if dim is not None}
    surely, maybe = set[Any](), set[Any]()
    for equation in jaxpr.eqns:
        operands = enumerate(equation.invars)
        given = {n: rows[x] for n, x in operands if not isinstance(x, core.Literal) and x in rows}
        if not given:
            continue
        name, sides = equation.primitive.name, (equation.invars, equation.outvars)
        taken, made = ([x.aval.shape for x in side] for side in sides)
        if (rule := rule_of(name, equation.params, taken, made)[1]) is None:
            sizes = [taken[n][:1] for n, dim in given.items() if dim == 0]
            rows |= {x: 0 for x in equation.outvars if x.aval.shape[:1] in sizes}
            continue
        factors = {rule.inputs[n][dim] for n, dim in given.items() if n < len(rule.inputs)}
        for x, own in zip(equation.outvars, rule.outputs, strict=False):
            if len(factors) == 1 and None not in factors and factors <= set(own):
                rows[x] = own.index(factors.copy().pop())
            else:
                (maybe if name in _UNCLEAR else surely).add(x)
    return surely, maybe


def differ_in_numbers(first: Sequence[Equation], second: Sequence[Equation]) -> bool:
    """Whether each of two traces has a number that the other lacks, such as the batch's size."""

    def numbers(equations: Sequence[Equation]) -> set[str]:
        atoms: Any = (x for e in equations for x in e.invars if isinstance(x, core.Literal))
        return {str(x.val) for x in atoms if jnp.issubdtype(x.aval.dtype, jnp.floating)}

    own, others = numbers(first), numbers(second)
    return bool(own - others and others - own)
