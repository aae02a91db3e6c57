"""Comparing, pruning and evaluating parts of jaxprs."""

import functools
import graphlib
import heapq
import itertools
import operator
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.tree_util import PyTreeDef

from keras_dist.backends.jax.flops import Equation, Jaxpr, inner_jaxprs
from keras_dist.core.types import Function, Nested, Tensor

BLOCK = "rematerialized_block"
"""The name of the jitted function that wraps a checkpointed block."""
SUPERSEDES = "superseding_value"
"""The name of the jitted function whose second argument may stand for its first."""
WAIT = "zeros_to_wait_for"
"""The name of zeros that are added to a tensor only to delay its use."""
WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
CALLS = ("jit", "remat2", "checkpoint", "closed_call")
_JAX_SOURCE = os.path.dirname(jax.__file__)


def without_dead_code(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(
        constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars], debug_info=_open(jaxpr)
    )
    pruned, _ = partial_eval.dce_jaxpr(opened, [True] * len(jaxpr.outvars), instantiate=True)
    return closed.replace(jaxpr=jaxpr.replace(eqns=pruned.eqns))


def only_results(closed: core.ClosedJaxpr, places: Iterable[int]) -> core.ClosedJaxpr:
    jaxpr = closed.jaxpr
    part = jaxpr.replace(outvars=[jaxpr.outvars[n] for n in places], debug_info=_open(jaxpr))
    return without_dead_code(closed.replace(jaxpr=part))


def one_result(closed: core.ClosedJaxpr, index: int) -> Tensor:
    """Retraces only the ops that compute one result of a jaxpr with no arguments."""
    return core.jaxpr_as_fun(only_results(closed, [index]))()[0]


def without_superseded(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Points each use of a superseded value to its successor, unless that one depends on it."""
    marks = [e for e in closed.jaxpr.eqns if e.params.get("name") == SUPERSEDES]
    newer = {id(mark.outvars[0]): mark.invars[1] for mark in marks}
    for mark in marks:
        newer[id(newer.get(id(mark.invars[0]), mark.invars[0]))] = mark.invars[1]

    def newest(atom: Any) -> Any:
        return newest(newer[id(atom)]) if id(atom) in newer else atom

    if not marks:
        return closed
    equations = [e.replace(invars=list(map(newest, e.invars))) for e in closed.jaxpr.eqns]
    makers = {var: n for n, e in enumerate(equations) for var in e.outvars}
    needs = {
        n: [makers[x] for x in variables_of(e.invars) if x in makers]
        for n, e in enumerate(equations)
    }
    effects = [n for n, e in enumerate(equations) if e.effects]
    for before, after in itertools.pairwise(effects):
        needs[after].append(before)
    order, ready, ordered = graphlib.TopologicalSorter(needs), list[int](), []
    try:
        order.prepare()
    except graphlib.CycleError:
        return closed
    while order.is_active():  # As written, where that is possible.
        for n in order.get_ready():
            heapq.heappush(ready, n)
        order.done(n := heapq.heappop(ready))
        ordered.append(equations[n])
    results = list(map(newest, closed.jaxpr.outvars))
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=ordered, outvars=results))


def without_repeats(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Merges duplicate scalar ops, which optimizers repeat per weight: half of their ops."""
    fingerprints, first = Fingerprints(), dict[Hashable, Equation]()
    same: dict[int, core.Var] = {}
    equations = []
    for equation in closed.jaxpr.eqns:
        if any(id(atom) in same for atom in equation.invars):
            equation = equation.replace(invars=[same.get(id(x), x) for x in equation.invars])
        earlier = equation
        shapes = (getattr(x.aval, "shape", None) for x in equation.outvars)
        if not equation.effects and all(shape == () for shape in shapes):
            earlier = first.setdefault(fingerprints.of_equation(equation), equation)
        if earlier is equation:
            equations.append(equation)
        else:
            same.update(zip(map(id, equation.outvars), earlier.outvars, strict=True))
    results = [same.get(id(atom), atom) for atom in closed.jaxpr.outvars]
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=equations, outvars=results))


def simplified(step: Function, arguments: Nested) -> tuple[core.ClosedJaxpr, PyTreeDef]:
    """Returns the step's jaxpr, without dead or duplicate ops, and its results' structure."""
    # The lambda keeps JAX from reusing a cached trace of `step`.
    closed, shapes = jax.make_jaxpr(lambda *given: step(*given), return_shape=True)(*arguments)
    return without_dead_code(without_repeats(without_superseded(closed))), jax.tree.structure(
        shapes
    )


def _open(jaxpr: Jaxpr) -> Any:
    """Returns debug info that stays valid if the jaxpr's arguments or results change."""
    return jaxpr.debug_info.with_unknown_names()


def variables_of(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def value_of(atom: Any, values: dict[core.Var, Tensor]) -> Tensor:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def scan_counts(equation: Equation) -> tuple[int, int]:
    """Returns how many operands of a scan are constant, and how many after those are carried."""

    def unsliced(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        ranks = ([len(getattr(x.aval, "shape", ())) for x in side] for side in (outside, inside))
        return sum(map(operator.eq, *ranks))

    body = next(inner_jaxprs(equation))
    carried = unsliced(equation.outvars, body.outvars)
    return unsliced(equation.invars, body.invars) - carried, carried


def part_of(parent: Jaxpr, equations: Sequence[Equation]) -> Jaxpr:
    """Returns some of a jaxpr's equations as a jaxpr, from all they read to all they make."""
    made = [var for equation in equations for var in equation.outvars]
    used = dict.fromkeys(var for equation in equations for var in variables_of(equation.invars))
    own = set(made)
    needed = [var for var in used if var not in own]
    return parent.replace(
        constvars=[], invars=needed, outvars=made, eqns=list(equations), debug_info=_open(parent)
    )


def evaluate(parent: Jaxpr, equations: Sequence[Equation], values: dict[core.Var, Tensor]) -> None:
    """Traces some of a jaxpr's equations again, and adds their results to `values`."""
    part = part_of(parent, equations)
    results = jax.core.eval_jaxpr(part, [], *map(values.__getitem__, part.invars))
    values.update(zip(part.outvars, results, strict=True))


def behind(
    equations: Sequence[Equation], wanted: Iterable[Any], known: Collection[Any] = ()
) -> list[Equation]:
    """Returns, in order, the equations that compute `wanted` from the `known` variables."""
    needed, found = set(variables_of(list(wanted))), []
    for equation in reversed(equations):
        if any(x in needed and x not in known for x in equation.outvars):
            found.append(equation)
            needed.update(variables_of(equation.invars))
    return found[::-1]


def interpret(
    jaxpr: Jaxpr,
    given: Sequence[Tensor],
    inlined: Collection[str],
    stand_in: Callable[[Equation], Function | None],
) -> list[Tensor]:
    """Evaluates a jaxpr, with the `inlined` kinds of calls opened and some equations replaced."""
    values, pending = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True)), []
    for equation in jaxpr.eqns:
        if (function := stand_in(equation)) is None and equation.primitive.name not in inlined:
            pending.append(equation)
            continue
        if pending:
            evaluate(jaxpr, pending, values)
        pending, operands = [], [value_of(x, values) for x in equation.invars]
        if function is None:
            body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            operands[:0] = getattr(body, "consts", ())
            results = interpret(getattr(body, "jaxpr", body), operands, inlined, stand_in)
        else:
            results = function(*operands)
        values.update(zip(equation.outvars, results, strict=True))
    evaluate(jaxpr, pending, values)
    return [value_of(x, values) for x in jaxpr.outvars]


class Fingerprints:
    """Gives two jaxprs the same number only if they compute the same, gradients included.

    With `ignores_rules`, a function with its own rule for gradients counts by its values alone.
    """

    def __init__(self, ignores_rules: bool = False) -> None:
        self._ignores_rules = ignores_rules
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[int, tuple[Jaxpr, int]] = {}

    def of(self, jaxpr: Jaxpr) -> int:
        if id(jaxpr) not in self._known:
            number = self._numbers.setdefault(self._structure(jaxpr), len(self._numbers))
            self._known[id(jaxpr)] = jaxpr, number  # Holding it keeps its id in use.
        return self._known[id(jaxpr)][1]

    def of_equation(self, equation: Equation) -> Hashable:
        """Returns a key shared by equal ops on the same operands, within one jaxpr."""
        operands = tuple(
            (self._value(x.val), x.aval) if isinstance(x, core.Literal) else x
            for x in equation.invars
        )
        return equation.primitive, operands, self._params(equation)

    def of_op(self, equation: Equation) -> Hashable:
        """Returns a key shared by equal ops, whichever variables they are applied to."""
        return equation.primitive, self._names({}, equation.invars), self._params(equation)

    def _names(self, places: dict[core.Var, int], atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (self._value(x.val) if isinstance(x, core.Literal) else _place(places, x), x.aval)
            for x in atoms
        )

    def _structure(self, jaxpr: Jaxpr) -> Hashable:
        names = functools.partial(self._names, {})
        inputs = names([*jaxpr.constvars, *jaxpr.invars])
        equations = tuple(
            (e.primitive, names(e.invars), names(e.outvars), self._params(e)) for e in jaxpr.eqns
        )
        return inputs, equations, names(jaxpr.outvars)

    def _params(self, equation: Equation) -> Hashable:
        params = equation.params
        if self._ignores_rules and equation.primitive.name in WITH_RULES:
            params = {"call": params["call_jaxpr"]}
        elif equation.primitive.name == "reduce":  # Its jaxpr says all that its closure does.
            params = {**params, "computation": None}
        elif equation.primitive.name == "custom_jvp_call":
            # The JVP rule is a new object in every trace. Only JAX's own are surely stateless.
            source = params["call_jaxpr"].jaxpr.debug_info.func_src_info
            if _JAX_SOURCE in source:
                params = {"source": source, "call": params["call_jaxpr"]}
        return tuple((name, self._value(value)) for name, value in params.items())

    def _value(self, value: Any) -> Hashable:
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            constants = tuple(map(id, getattr(value, "consts", ())))
            return self.of(getattr(value, "jaxpr", value)), constants
        if isinstance(value, tuple | list):
            return tuple(map(self._value, value))
        if isinstance(value, float | np.generic) or getattr(value, "shape", None) == ():
            return np.asarray(value).tobytes()
        try:
            hash(value)
        except TypeError:
            return id(value)
        return value


def _place(places: dict[core.Var, int], var: core.Var) -> int:
    return places.setdefault(var, len(places))


def with_arguments(function: Function, tensors: Sequence[Tensor]) -> Function:
    """Binds `tensors` and keeps the name, so that a trace takes all inputs as constants."""

    def run() -> Nested:
        return function(*tensors)

    run.__name__ = run.__qualname__ = function.__name__
    return run
