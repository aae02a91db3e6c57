"""Rolling runs of identical blocks into loops, so that XLA compiles one block per run.

This is done after differentiation, where the forward and the backward pass are one run each. No
gradient goes through these loops, so an iteration can pick its weights without stacking them.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from keras_dist.backends.jax import offload
from keras_dist.backends.jax.flops import Equation, Jaxpr
from keras_dist.backends.jax.jaxprs import BLOCK, Fingerprints, evaluate, value_of, variables_of
from keras_dist.core.types import Tensor
from keras_dist.runtime.trace import current_trace

_FEWEST_ITERATIONS = 2
LONGEST_PERIOD = 8
"""The most blocks per iteration. A model may repeat five local attentions and one global."""

Iteration: TypeAlias = Sequence[Equation]


class _Row(NamedTuple):
    """A value that is one row of a loop's stacked results."""

    stack: Tensor
    position: int


def evaluate_with_loops(
    closed: core.ClosedJaxpr, arguments: Sequence[Tensor], rolls: bool
) -> list[Tensor]:
    jaxpr = closed.jaxpr
    unrolled = offload.Parking(jaxpr) if current_trace().offload_inputs else evaluate
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
    values, rows, pending = dict(given), dict[core.Var, _Row](), list(jaxpr.eqns)
    for calls in _runs(jaxpr) if rolls else ():
        if len(run := _with_ops_between(pending, calls)) < _FEWEST_ITERATIONS:
            continue
        parts = _around(pending, run)
        loop = _Loop(jaxpr, run)
        if parts and loop.is_regular:
            before, pending = parts
            unrolled(jaxpr, before, values)
            later = [*jaxpr.outvars, *(var for equation in pending for var in equation.invars)]
            loop.trace(values, rows, set(variables_of(later)))
    unrolled(jaxpr, pending, values)
    return [value_of(atom, values) for atom in jaxpr.outvars]


def _is_block(equation: Equation) -> bool:
    return bool(equation.params.get("name") == BLOCK)


def _runs(jaxpr: Jaxpr) -> Iterator[list[Iteration]]:
    calls = [e for e in jaxpr.eqns if _is_block(e) and not e.effects]
    fingerprints = Fingerprints()
    kinds = [fingerprints.of(call.params["jaxpr"].jaxpr) for call in calls]
    start = 0

    def covered(period: int) -> int:
        end = start + period
        while kinds[end : end + period] == kinds[start : start + period] and end < len(kinds):
            end += period
        return end - start if end - start >= _FEWEST_ITERATIONS * period else 0

    while start < len(calls):
        period = max(range(1, LONGEST_PERIOD + 1), key=covered)
        if length := covered(period):
            yield [calls[first : first + period] for first in range(start, start + length, period)]
        start += length or 1


def _downstream(equations: list[Equation], sources: set[int]) -> list[Equation]:
    """Returns the equations whose ids are in `sources`, and all that depend on them."""
    found, made = [], set[core.Var]()
    for equation in equations:
        if id(equation) in sources or not made.isdisjoint(variables_of(equation.invars)):
            found.append(equation)
            made.update(equation.outvars)
    return found


def _with_ops_between(equations: list[Equation], run: list[Iteration]) -> list[Iteration]:
    """Adds the ops between blocks, such as residual sums, and keeps the longest uniform run."""
    calls = {id(call) for iteration in run for call in iteration}
    path, needed = [], set[core.Var]()
    for equation in reversed(_downstream(equations, calls)):
        if id(equation) in calls or not needed.isdisjoint(equation.outvars):
            path.append(equation)
            needed.update(variables_of(equation.invars))
    firsts, iterations = {id(iteration[0]) for iteration in run}, list[list[Equation]]()
    for equation in reversed(path):
        if id(equation) in firsts:
            iterations.append([])
        iterations[-1].append(equation)
    if len(iterations) < len(run) or any(equation.effects for equation in path):
        return []
    fingerprints = Fingerprints()

    def kind(iteration: Iteration) -> Hashable:
        return tuple(None if id(e) in calls else fingerprints.of_op(e) for e in iteration)

    return max((list(like) for _, like in itertools.groupby(iterations, kind)), key=len)


def _around(
    equations: list[Equation], run: list[Iteration]
) -> tuple[list[Equation], list[Equation]] | None:
    """Returns the equations before and after the loop, or None if one must run in between."""
    inside = {id(equation): equation for iteration in run for equation in iteration}
    end = 1 + next(index for index, equation in enumerate(equations) if equation is run[-1][-1])
    dependent = {id(equation): equation for equation in _downstream(equations[:end], set(inside))}
    before = [equation for equation in equations[:end] if id(equation) not in dependent]
    after = [equation for key, equation in dependent.items() if key not in inside]
    read = {var for equation in inside.values() for var in variables_of(equation.invars)}
    if any(equation.effects or not read.isdisjoint(equation.outvars) for equation in after):
        return None
    return before, after + equations[end:]


class _Loop:
    """A run as one `scan`. A column lists one operand or result across all iterations."""

    def __init__(self, parent: Jaxpr, run: list[Iteration]) -> None:
        self._parent, self._count = parent, len(run)
        self._operands, self._results = (
            list(zip(*([x for e in calls for x in getattr(e, side)] for calls in run), strict=True))
            for side in ("invars", "outvars")
        )
        self._first = run[0]
        made = {
            var: (place, i)
            for place, column in enumerate(self._results)
            for i, var in enumerate(column)
        }
        self._inner: dict[int, int] = {}
        self._carried: dict[int, int] = {}
        """Maps an operand to its source in the previous iteration (`_inner`: in the same one)."""
        self.is_regular = True
        for place, column in enumerate(self._operands):
            sources = [None if isinstance(x, core.Literal) else made.get(x) for x in column]
            if (latest := sources[-1]) is None:
                self.is_regular &= not any(sources)
            elif sources == [(latest[0], i) for i in range(len(run))]:
                self._inner[place] = latest[0]
            else:
                self.is_regular &= sources == [None, *((latest[0], i) for i in range(len(run) - 1))]
                self._carried[place] = latest[0]

    def trace(
        self, values: dict[core.Var, Tensor], rows: dict[core.Var, _Row], used: set[core.Var]
    ) -> None:
        """Adds the results that are `used` later to `values`, and the stacked ones to `rows`."""
        sources = values | rows
        given = {
            place: [value_of(atom, sources) for atom in column]
            for place, column in enumerate(self._operands)
            if place not in self._inner and place not in self._carried
        }
        # A carry is stacked as it enters an iteration, which is how the backward pass reads it.
        kept = [place for place in self._carried if used.intersection(self._operands[place][1:])]
        stacked = [
            place
            for place, column in enumerate(self._results)
            if place not in self._carried.values() and used.intersection(column)
        ]

        offloads = current_trace().offload_inputs
        parked = [p for p in kept if offloads and offload.is_activation(self._operands[p][0])]

        def body(state: tuple[dict[int, Tensor], list[Tensor]], index: Tensor) -> tuple[Any, Any]:
            carry, positions = state
            results = self._iteration({**_pick(given, index), **carry})
            new = {place: results[result] for place, result in self._carried.items()}
            # A no-op that hides the positions from the CPU compiler, which drops barriers.
            positions = jax.lax.platform_dependent(
                positions, cpu=lambda own: [jnp.maximum(x, -index) for x in own], default=list
            )
            inputs = [offload.to_host(carry[p]) if p in parked else carry[p] for p in kept]
            own = inputs, [results[place] for place in stacked]
            return (new, positions), own

        start = {place: value_of(self._operands[place][0], values) for place in self._carried}
        indices = np.arange(self._count, dtype=np.int32)
        (last, positions), stacks = jax.lax.scan(body, (start, list(indices)), indices)
        columns = [self._operands[p] for p in kept] + [self._results[p] for p in stacked]
        for column, stack in zip(columns, [*stacks[0], *stacks[1]], strict=True):
            for position, var in enumerate(column):
                if not isinstance(var, core.Literal):
                    rows[var] = _Row(stack, position)
                    if var not in values:
                        values[var] = _row_of(stack, positions[position])
        for place, result in self._carried.items():
            values[self._results[result][-1]] = last[place]

    def _iteration(self, operands: dict[int, Tensor]) -> list[Tensor]:
        results: list[Tensor] = []
        place = 0
        for equation in self._first:
            own = range(place, place := place + len(equation.invars))
            given = [results[self._inner[p]] if p in self._inner else operands[p] for p in own]
            if _is_block(equation):
                results += core.jaxpr_as_fun(equation.params["jaxpr"])(*given)
            else:
                pairs = zip(equation.invars, given, strict=True)
                values = {atom: x for atom, x in pairs if not isinstance(atom, core.Literal)}
                evaluate(self._parent, [equation], values)
                results += [values[var] for var in equation.outvars]
        return results


def _row_of(stack: Tensor, position: Tensor) -> Tensor:
    """Reads a row at a position hidden from XLA, so that all readers compile to one kernel.

    The barrier keeps XLA from fusing a stack's readers into large kernels that differ.
    """
    stack, index = jax.lax.optimization_barrier((stack, position))
    return _read(stack, index)


def _read(stack: Tensor, index: Tensor) -> Tensor:
    row = jax.lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
    return (
        offload.to_device(row) if jax.typeof(stack).memory_space == jax.memory.Space.Host else row
    )


def _pick(columns: dict[int, list[Tensor | _Row]], index: Tensor) -> dict[int, Tensor]:
    """Returns each column's entry for one iteration. Columns that change alike share a switch."""
    groups = defaultdict(list)
    for place, column in columns.items():
        numbers: dict[int, int] = {}
        sources = (id(x.stack if isinstance(x, _Row) else x) for x in column)
        groups[tuple(numbers.setdefault(x, len(numbers)) for x in sources)].append(place)

    def branch(places: list[int], first: int) -> list[Tensor]:
        return [_entry(columns[place], first, index) for place in places]

    picked: dict[int, Tensor] = {}
    for choices, places in groups.items():
        firsts = map(choices.index, range(max(choices) + 1))
        branches = [functools.partial(branch, places, first) for first in firsts]
        chosen = jax.lax.switch(jnp.array(choices)[index], branches)
        picked |= dict(zip(places, chosen, strict=True))
    return picked


def _entry(column: list[Tensor | _Row], first: int, index: Tensor) -> Tensor:
    if not isinstance(source := column[first], _Row):
        return source
    positions = np.array([x.position if isinstance(x, _Row) else 0 for x in column])
    return _read(source.stack, jnp.asarray(positions)[index])
