"""Keeping XLA's CPU compiler from computing a matmul's operands long before they are used.

The TPU and GPU compilers schedule within the device's memory. The CPU compiler runs everything as
early as it can: it all-gathers every weight at the start of a step, and for an unevenly sharded
batch it makes a masked copy of every activation. It drops optimization barriers too, so here such
an operand is made to depend on the other one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from keras_dist.backends.jax.flops import Equation
from keras_dist.backends.jax.jaxprs import WAIT, evaluate, simplified, value_of, variables_of
from keras_dist.core.types import Function, Nested, Tensor

_PRODUCTS = ("dot_general", "conv_general_dilated")
# This pass merges all gradients into one all-reduce, which keeps them all unsharded at once.
CPU_OPTIONS = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}
SMALL_WEIGHT = 128 * 128
"""Weights up to this size are not delayed: it would save little and slow compilation."""


class BatchSplit(NamedTuple):
    """The dimension of a tensor that the batch axes shard, and into how many shards."""

    dim: int
    shards: int


Delay = Callable[[Any, BatchSplit], Any]
_Recipe = Callable[[Delay], Any]
"""Recomputes a value from weights, passing each through the given `Delay` first."""


def just_in_time(
    step: Function, splits: Sequence[BatchSplit | None], batch_shards: int, has_rules: bool
) -> Function:
    """Delays each weight's all-gather until its use. `splits` describes the state's weights."""

    def run(state: Nested, data: Nested) -> Tensor:
        rows = [x.shape[0] for x in jax.tree.leaves(data) if jnp.ndim(x)]
        uneven = {count for count in rows if count % batch_shards}
        closed, structure = simplified(step, (state, data))
        results = _evaluate(closed, jax.tree.leaves((state, data)), splits, uneven, has_rules)
        return jax.tree.unflatten(structure, results)

    return run


def _evaluate(
    closed: core.ClosedJaxpr,
    leaves: list[Tensor],
    splits: Sequence[BatchSplit | None],
    uneven: set[int],
    has_rules: bool,
) -> list[Tensor]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *leaves], strict=True))
    recipes = {
        var: _weight(values[var], split) for var, split in zip(jaxpr.invars, splits, strict=False)
    }
    made_at = {var: index for index, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
    pending: list[Equation] = []
    for equation in jaxpr.eqns:
        operands = list(dict.fromkeys(variables_of(equation.invars)))
        others = [var for var in operands if var not in recipes]
        meets_weight = equation.primitive.name in _PRODUCTS and 0 < len(others) < len(operands)
        if not meets_weight and not (len(others) == 2 and _sums_over_rows(equation, uneven)):
            pending.append(equation)
            if operands and not others and not equation.effects and len(equation.outvars) == 1:
                sources = [recipes[var] for var in operands]
                recipes[equation.outvars[0]] = _derived(jaxpr, equation, sources)
            continue
        evaluate(jaxpr, pending, values)
        pending, own = [], {var: values[var] for var in operands}
        if meets_weight:
            delay = after(values[others[0]], has_rules)
            own |= {var: recipes[var](delay) for var in operands if var in recipes}
        else:
            early, late = sorted(operands, key=lambda var: made_at.get(var, -1))
            own[early] = after(own[late], has_rules)(own[early], BatchSplit(0, len(own[early])))
        evaluate(jaxpr, [equation], own)
        values[equation.outvars[0]] = own[equation.outvars[0]]
    evaluate(jaxpr, pending, values)
    return [value_of(var, values) for var in jaxpr.outvars]


def _sums_over_rows(equation: Equation, rows: set[int]) -> bool:
    if equation.primitive.name not in _PRODUCTS:
        return False
    numbers = equation.params["dimension_numbers"]
    is_dot = equation.primitive.name == "dot_general"
    summed = numbers[0] if is_dot else (numbers.lhs_spec[1:2], numbers.rhs_spec[1:2])
    return all(0 in dims for dims in summed) and equation.invars[0].aval.shape[0] in rows


def _weight(value: Tensor, split: BatchSplit | None) -> _Recipe:
    return lambda delay: value if split is None else delay(value, split)


def _derived(jaxpr: core.Jaxpr, equation: Equation, sources: list[_Recipe]) -> _Recipe:
    def recipe(delay: Delay) -> Tensor:
        operands = dict.fromkeys(variables_of(equation.invars))
        values = {var: source(delay) for var, source in zip(operands, sources, strict=True)}
        evaluate(jaxpr, [equation], values)
        return values[equation.outvars[0]]

    return recipe


def after(activation: Tensor, has_rules: bool) -> Delay:
    def delay(weight: Tensor, split: BatchSplit) -> Tensor:
        if not activation.ndim or not activation.size:
            return weight
        # One number from each device's own rows, so that waiting for it moves little data.
        probes = activation[(slice(None), *[0] * (activation.ndim - 1))]
        if has_rules:
            # Rules may shard a matmul's features over the batch axes. XLA fails to slice that.
            probes = activation.sum(tuple(range(1, activation.ndim)))
        probes = jnp.pad(probes, (0, -len(probes) % split.shards))
        probes = probes.reshape(split.shards, -1)[:, 0].real.astype(jnp.float32)
        zeros = jnp.where(jnp.isfinite(probes), probes * 0, 0).astype(weight.dtype)
        size = weight.shape[split.dim]
        zeros = checkpoint_name(jnp.repeat(zeros, -(-size // split.shards))[:size], WAIT)
        return weight + jax.lax.broadcast_in_dim(zeros, weight.shape, (split.dim,))

    return delay
