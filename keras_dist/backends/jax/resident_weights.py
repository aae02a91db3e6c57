"""Rewrites a traced `generate` so that its weights stay sharded.

XLA would all-gather each weight for its matmul, and hoist those all-gathers out of the decoding
loop, so that every device held the whole model. Here each weight's layout is followed through its
casts, transposes and dequantization, and each product with it is told which side moves.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from keras_dist.backends.jax import arrays, cpu_schedule
from keras_dist.backends.jax.flops import DECODING, Equation, Jaxpr, inner_jaxprs
from keras_dist.backends.jax.jaxprs import evaluate, value_of
from keras_dist.backends.jax.op_rules import rule_of
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.generation import product_split, split_like
from keras_dist.core.op_rules import Rule, spec_under
from keras_dist.core.spec import Spec, replicated
from keras_dist.core.types import Device, Nested, Tensor

_CALLS = "jit closed_call core_call remat2 checkpoint custom_jvp_call custom_vjp_call".split()
Specs = Sequence[Spec | None]
"""For each tensor, its layout if it is made from weights and constants alone."""


class ResidentWeights:
    def __init__(self, roles: AxisRoles) -> None:
        self._roles, self._mesh = roles, roles.mesh

    def run(self, closed: Any, given: Sequence[Tensor], specs: Specs) -> tuple[list[Tensor], Specs]:
        jaxpr: Jaxpr = getattr(closed, "jaxpr", closed)
        constants = list(getattr(closed, "consts", ()))
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(inputs, [*constants, *given], strict=True))
        known = dict(zip(inputs, [*map(self._spec_of, constants), *specs], strict=True))
        pending: list[Equation] = []

        def spec_of(atom: Any) -> Spec | None:
            return (
                replicated(jax.numpy.ndim(atom.val))
                if isinstance(atom, core.Literal)
                else known.get(atom)
            )

        for equation in jaxpr.eqns:
            own, rule = list(map(spec_of, equation.invars)), _rule(equation)
            if rewrite := self._rewrite_for(equation, rule, own):
                evaluate(jaxpr, pending, values)
                pending, operands = [], [value_of(x, values) for x in equation.invars]
                results, found = rewrite(equation, operands, own)
                values.update(zip(equation.outvars, results, strict=True))
            else:
                pending.append(equation)
                found = _followed(equation, rule, own)
            known.update(zip(equation.outvars, found, strict=False))
        evaluate(jaxpr, pending, values)
        return [value_of(x, values) for x in jaxpr.outvars], list(map(spec_of, jaxpr.outvars))

    def _spec_of(self, constant: Tensor) -> Spec | None:
        if arrays.is_traced(constant):
            return None
        placement = arrays.placement_of(constant)
        is_ours = placement and placement.mesh == self._mesh
        return placement.spec if placement and is_ours else replicated(jax.numpy.ndim(constant))

    def _rewrite_for(self, equation: Equation, rule: Rule | None, specs: Specs) -> Any:
        name = equation.primitive.name
        if name == "while":
            return self._loop
        if not any(any(spec or ()) for spec in specs):
            return None
        if name in _CALLS:
            return self._call
        if name in ("dot_general", "gather", "conv_general_dilated") and None in specs:
            return self._product if name != "gather" or specs[0] else None
        return self._branches if name == "cond" else None

    def _call(self, equation: Equation, operands: list[Tensor], specs: Specs) -> Nested:
        closed = (x for x in equation.params.values() if isinstance(x, core.ClosedJaxpr))
        return self.run(next(closed, None) or next(inner_jaxprs(equation)), operands, specs)

    def _branches(self, equation: Equation, operands: list[Tensor], specs: Specs) -> Nested:
        def branch(closed: Any) -> Any:
            return lambda *given: self.run(closed, given, specs[1:])[0]

        branches = list(map(branch, equation.params["branches"]))
        return jax.lax.switch(operands[0], branches, *operands[1:]), ()

    def _loop(self, equation: Equation, operands: list[Tensor], specs: Specs) -> Nested:
        params = equation.params
        body, first = params["body_jaxpr"], params["cond_nconsts"]
        count, given = params["body_nconsts"], operands[first:]
        states = zip(body.jaxpr.invars[count:], body.jaxpr.outvars, strict=True)
        is_fixed = [True] * count + [before is after for before, after in states]
        own = [spec if fixed else None for spec, fixed in zip(specs[first:], is_fixed, strict=True)]
        sharded = [n for n, spec in enumerate(own) if any(spec or ())]

        def step(state: list[Tensor]) -> list[Tensor]:
            values = [*given[:count], *state]
            # The barrier ties the weights to the loop's state, so nothing made of them is hoisted.
            tied = [n for n, x in enumerate(values) if not is_fixed[n] and not x.ndim] + sharded
            held = jax.lax.optimization_barrier([values[n] for n in tied]) if sharded else []
            values = list((dict(enumerate(values)) | dict(zip(tied, held, strict=False))).values())
            results = self.run(body, values, own)[0]
            return [a if fixed else b for a, b, fixed in zip(state, results, is_fixed[count:])]  # noqa: B905

        def goes_on(state: list[Tensor]) -> Tensor:
            return core.jaxpr_as_fun(params["cond_jaxpr"])(*operands[:first], *state)[0]

        with jax.named_scope(DECODING):
            return jax.lax.while_loop(goes_on, step, given[count:]), own[count:]

    def _product(self, equation: Equation, operands: list[Tensor], specs: Specs) -> Nested:
        rule: Any = _rule(equation)
        side, shapes = int(specs[0] is None), [x.aval.shape for x in _atoms(equation)]
        stored, weight = specs[side] or (), operands[side]
        split = product_split(self._roles, rule, side, stored, shapes, weight.dtype.itemsize)
        wanted = [spec_under(split, dims) for dims in (*rule.inputs, *rule.outputs)]
        operands = list(operands)
        operands[side] = self._constrain(weight, stored)
        if wanted[side] != stored:
            operands[side], operands[1 - side] = self._in_time(
                operands[side], stored, operands[1 - side]
            )
        operands = list(map(self._constrain, operands, wanted))
        result = self._constrain(_bound(equation, *operands), wanted[2])
        # The chosen experts' weights are weights too, unlike the rows of a table.
        is_weight = equation.primitive.name == "gather" and weight.ndim > 2
        return [result], [wanted[2]] * is_weight

    def _in_time(self, weight: Tensor, stored: Spec, x: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps a weight's all-gather from starting before the activation that it meets exists."""
        device: Device = self._mesh.devices[0]
        if device.platform != "cpu":
            return jax.lax.optimization_barrier((weight, x))
        dim = next(n for n, axes in enumerate(stored) if axes)
        split = cpu_schedule.BatchSplit(dim, self._mesh.count(stored[dim]))
        return self._constrain(cpu_schedule.after(x, has_rules=True)(weight, split), stored), x

    def _constrain(self, x: Tensor, spec: Spec) -> Tensor:
        return arrays.constrain(x, self._mesh, spec) if arrays.is_traced(x) else x


def _bound(equation: Equation, first: Tensor, second: Tensor) -> Tensor:
    bind = functools.partial(equation.primitive.bind, first, **equation.params)
    if equation.primitive.name != "gather" or math.prod(second.shape[:-1]) > 1:
        return bind(second)
    # For GPUs, XLA turns a lookup of one row into a slice, and all-gathers the table for that.
    return jax.vmap(bind)(jax.numpy.stack([second, second]))[0]


def _atoms(equation: Equation) -> list[Any]:
    return [*equation.invars, *equation.outvars]


def _rule(equation: Equation) -> Rule | None:
    sides = equation.invars, equation.outvars
    shapes = ([getattr(x.aval, "shape", ()) for x in side] for side in sides)
    return rule_of(equation.primitive.name, equation.params, *shapes)[1]


def _followed(equation: Equation, rule: Rule | None, specs: Specs) -> Specs:
    """Returns the layouts of an op's results, if it works on weights and constants alone."""
    if None in specs:
        # A weight that is scaled or masked by a number of the step's is still that weight.
        scalars = all(x.aval.shape == () for x, s in zip(equation.invars, specs) if s is None)  # noqa: B905
        if not scalars or not any(any(spec or ()) for spec in specs):
            return ()
    if rule is None:
        return [replicated(getattr(x.aval, "ndim", 0)) for x in equation.outvars]
    split = split_like(rule, specs)
    return [spec_under(split, dims) for dims in rule.outputs]
