"""Follows a batch's rows through a trace, to the sums over them and what is linear in those."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.extend import core

from keras_dist.backends.jax.flops import Equation, Jaxpr, inner_jaxprs
from keras_dist.backends.jax.jaxprs import CALLS, WAIT, WITH_RULES, scan_counts, variables_of
from keras_dist.backends.jax.op_rules import rule_of
from keras_dist.core.spec import Axes, parse_axes

SUM = -1
Role: TypeAlias = int | None
"""A tensor's dimension of rows, or `SUM` if it is linear in sums over the rows, or else None."""

_SUMMING = "dot_general reduce_sum scatter-add conv_general_dilated".split()
_LINEAR_IN_ALL = """
    add add_any sub neg broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice name pad reduce_sum reshape rev scatter-add select_n sharding_constraint
    slice split squeeze stack tile transpose unstack
""".split()
_LINEAR_IN_ONE = {"mul": 2, "dot_general": 2, "div": 1}
"""How many of the first operands may be that one."""
_PSUMS = "psum", "psum_invariant"


class RowSums:
    def __init__(self, axes: Axes, rows: int) -> None:
        """`axes` are those of the replicas."""
        self.axes, self.rows = axes, rows
        self.of = functools.cache(functools.partial(Flow, self))


class Flow:
    """The roles of one jaxpr's variables, given those of its arguments."""

    def __init__(self, sums: RowSums, jaxpr: Jaxpr, given: tuple[Role, ...]) -> None:
        self.jaxpr, self._sums = jaxpr, sums
        self._roles = dict(zip(jaxpr.invars, given, strict=True))
        self.bodies: dict[int, list[Flow]] = {}
        self.cuts: dict[int, dict[int, int]] = {}
        """For each sum over the rows, by its equation's place: each operand's dimension of rows."""
        self.psums: dict[int, dict[int, Equation]] = {}
        """For each region, by its place: the `psum` over the replicas behind each such result."""
        self._terms: dict[int, list[int]] = {}
        for place, equation in enumerate(jaxpr.eqns):
            roles = list(map(self.role_of, equation.invars))
            if roles.count(None) < len(roles):
                found = self._results(place, equation, roles)
                self._roles.update(zip(equation.outvars, found, strict=True))
        self.results = list(map(self.role_of, jaxpr.outvars))
        self.marked = functools.cache(self._marked)

    def role_of(self, atom: Any) -> Role:
        return None if isinstance(atom, core.Literal) else self._roles.get(atom)

    def terms(self, place: int, outputs: tuple[int, ...]) -> Sequence[int]:
        """Returns the places of an equation's operands in which these results are linear."""
        equation = self.jaxpr.eqns[place]
        if equation.primitive.name == "optimization_barrier":
            return outputs
        if equation.primitive.name == "scan":
            fixed, carried = scan_counts(equation)
            return [fixed + n for n in outputs if n < carried]
        if place not in self.bodies:
            return self._terms.get(place, ())
        found = {
            n
            for body in self.bodies[place]
            for n, x in enumerate(body.jaxpr.invars, equation.primitive.name == "cond")
            if x in body.marked(outputs)
        }
        return sorted(found)

    def _marked(self, wanted: tuple[int, ...]) -> set[core.Var]:
        """Returns the sums that those results are linear in."""

        def sums(atoms: list[Any]) -> list[core.Var]:
            return [x for x in variables_of(atoms) if self.role_of(x) == SUM]

        marked = set(sums([self.jaxpr.outvars[n] for n in wanted]))
        for place, equation in reversed(list(enumerate(self.jaxpr.eqns))):
            if outputs := tuple(n for n, x in enumerate(equation.outvars) if x in marked):
                marked.update(sums([equation.invars[n] for n in self.terms(place, outputs)]))
        return marked

    def _results(self, place: int, equation: Equation, roles: list[Role]) -> Sequence[Role]:
        name, inner = equation.primitive.name, list(inner_jaxprs(equation))
        is_call = name in CALLS + WITH_RULES or name == "cond"
        is_closed = not any(x.constvars for x in inner)
        if name == "optimization_barrier":
            return roles
        if name == "name" and equation.params["name"] == WAIT:
            return [None]
        if name == "shard_map":
            return self._region(place, equation)
        if name == "scan" and is_closed:
            return self._scan(place, equation, inner[0], roles)
        if is_call and is_closed and not equation.params.get("branches_platforms"):
            given = tuple(roles[name == "cond" :])
            self.bodies[place] = bodies = [self._sums.of(x, given) for x in inner]
            return list(map(_first_known, *(body.results for body in bodies)))
        if with_rows := {n: dim for n, dim in enumerate(roles) if dim not in (None, SUM)}:
            return self._op_on_rows(place, equation, with_rows)
        self._terms[place] = self._linear_operands(equation, roles)
        is_sum = any(roles[n] == SUM for n in self._terms[place])
        return [SUM if is_sum else None] * len(equation.outvars)

    def _op_on_rows(self, place: int, equation: Equation, dims: dict[int, int]) -> Sequence[Role]:
        name, sides = equation.primitive.name, (equation.invars, equation.outvars)
        taken, made = ([getattr(x.aval, "shape", ()) for x in side] for side in sides)
        rule = rule_of(name, equation.params, taken, made)[1]
        largest = max(dims, key=lambda n: equation.invars[n].aval.size)
        dim, rank = dims[largest], len(taken[largest])

        def guess(shape: Sequence[int]) -> Role:
            fitting = (n for n, size in enumerate(shape) if size % self._sums.rows == 0)
            return dim if len(shape) == rank else next(fitting, None)

        if not rule or largest >= len(rule.inputs) or (factor := rule.inputs[largest][dim]) is None:
            return list(map(guess, made))
        if name in _SUMMING and factor not in rule.outputs[0] and _is_float(equation.outvars[0]):
            operands = enumerate(rule.inputs)
            self.cuts[place] = {n: own.index(factor) for n, own in operands if factor in own}
            self._terms[place] = [0] * (name == "scatter-add")
            return [SUM]
        pairs = zip(rule.outputs, made, strict=True)
        return [own.index(factor) if factor in own else guess(shape) for own, shape in pairs]

    def _linear_operands(self, equation: Equation, roles: list[Role]) -> list[int]:
        name, operands = equation.primitive.name, equation.invars
        if not all(map(_is_float, equation.outvars)):
            return []
        if name == "sharding_constraint":
            spec = getattr(equation.params["sharding"], "spec", self._sums.axes)
            return [0] * (self._dim_of_replicas(spec) is None)
        if name in _LINEAR_IN_ALL:
            return [n for n, x in enumerate(operands) if _is_float(x)]
        options = [n for n in range(_LINEAR_IN_ONE.get(name, 0)) if roles[n] == SUM]
        return sorted(options, key=lambda n: operands[n].aval.size)[-1:]

    def _dim_of_replicas(self, spec: Any) -> Role:
        named = (parse_axes(x) if isinstance(x, str | tuple) else () for x in spec)
        return next((n for n, axes in enumerate(named) if set(axes) & set(self._sums.axes)), None)

    def _region(self, place: int, equation: Equation) -> Sequence[Role]:
        inner, axes = equation.params["jaxpr"], set(self._sums.axes)
        sums = (x for x in inner.eqns if x.primitive.name in _PSUMS and len(x.outvars) == 1)
        makers = {id(x.outvars[0]): x for x in sums if axes <= set(x.params["axes"])}
        results = enumerate(inner.outvars)
        self.psums[place] = own = {n: makers[id(x)] for n, x in results if id(x) in makers}
        specs = enumerate(equation.params["out_specs"])
        return [SUM if n in own else self._dim_of_replicas(spec) for n, spec in specs]

    def _scan(self, place: int, equation: Equation, body: Jaxpr, roles: list[Role]) -> list[Role]:
        """Of the sums that enter a loop, only those that it carries stay sums."""
        fixed, carried = scan_counts(equation)
        constants = [None if dim == SUM else dim for dim in roles[:fixed]]
        slices = [dim - 1 if dim and dim != SUM else None for dim in roles[fixed + carried :]]
        state, earlier = roles[fixed : fixed + carried], None
        while state != earlier:
            flow = self._sums.of(body, (*constants, *state, *slices))
            state, earlier = list(map(_first_known, state, flow.results)), state
        self.bodies[place] = [flow]
        return state + [dim if dim in (None, SUM) else dim + 1 for dim in flow.results[carried:]]


def _first_known(*roles: Role) -> Role:
    return next((role for role in roles if role is not None), None)


def _is_float(atom: Any) -> bool:
    """Rounding to eight bits is too coarse to count as linear."""
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
