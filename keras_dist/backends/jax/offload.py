"""Keeps optimizer slots and blocks' inputs in the host's pinned memory while a step runs."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from keras_dist.backends.jax.flops import Equation, Jaxpr
from keras_dist.backends.jax.jaxprs import BLOCK, evaluate, simplified, value_of, variables_of
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import current_trace

_HOST = "pinned_host"


class _OnHost(jax.sharding.NamedSharding):
    """Devices that only compile list no kinds of memory, so JAX would drop a sharding's."""

    @property
    def memory_kind(self) -> str:
        return _HOST

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OnHost) and (self.mesh, self.spec) == (other.mesh, other.spec)

    def __hash__(self) -> int:
        return hash((self.mesh, self.spec, _HOST))


def is_on_host(x: Tensor) -> bool:
    is_stored = hasattr(x, "shape") and not isinstance(x, jax.core.Tracer)
    return is_stored and getattr(getattr(x, "sharding", None), "memory_kind", None) == _HOST


def result_layout(stored: Tensor) -> Any:
    """JAX cannot confirm a result's kind of memory on such devices, so there it is left open."""
    return None if isinstance(stored.sharding, _OnHost) else stored.sharding


def to_host(x: Tensor) -> Tensor:
    if isinstance(x, jax.core.Tracer):
        return jax.device_put(x, jax.memory.Space.Host)
    layout = x.sharding.with_memory_kind(_HOST)
    if isinstance(x, jax.ShapeDtypeStruct):
        layout = layout if layout.memory_kind else _OnHost(layout.mesh, layout.spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout)
    with jax.core.eval_context():  # It waits, or else many slots could be on a device together.
        return jax.block_until_ready(jax.device_put(x, layout))


def to_device(x: Tensor) -> Tensor:
    if isinstance(x, jax.core.Tracer):
        return jax.device_put(x, jax.memory.Space.Device)
    return _fetcher(x.sharding.with_memory_kind("device"))(x) if is_on_host(x) else x


@functools.cache
def _fetcher(layout: jax.sharding.Sharding) -> Function:
    """On a CPU, JAX 0.12's `device_put` refuses an array that a step has left on the host."""
    return jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device), out_shardings=layout)


def streaming(step: Function, on_host: Sequence[int], is_compiled: bool) -> Function:
    """Wraps a step so that these leaves of its state come from the host, and go back there."""

    def moved(state: Nested, move: Function) -> Nested:
        leaves, structure = jax.tree.flatten(state)
        own = [move(x) if n in places else x for n, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, own)

    def run(state: Nested, data: Nested) -> Nested:
        given = moved(state, to_device), data
        if not is_compiled:
            logs, state = step(*given)
            return logs, moved(state, to_host)
        closed, structure = simplified(step, given)
        flat, _ = simplified(lambda *own: _without_branches(closed, own, places), given)
        first = structure.num_leaves - len(jax.tree.leaves(state))
        stream = _Stream(flat, jax.tree.leaves((state, data)), places)
        return jax.tree.unflatten(structure, stream.results({first + place for place in places}))

    places = set(on_host)
    return run if places else step


def _without_branches(closed: core.ClosedJaxpr, given: Nested, slots: set[int]) -> list[Tensor]:
    """Turns each `cond` on slots into selects, since a branch needs all its operands at once.

    Loss scaling and Keras's accumulation of gradients put the whole update in one.
    """
    jaxpr, pending = closed.jaxpr, list[Equation]()
    inputs = [*closed.consts, *jax.tree.leaves(given)]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    reached = {jaxpr.invars[place] for place in slots}
    for equation in jaxpr.eqns:
        reads_slots = not reached.isdisjoint(variables_of(equation.invars))
        reached.update(equation.outvars if reads_slots else ())
        if not reads_slots or equation.primitive.name != "cond" or equation.effects:
            pending.append(equation)
            continue
        evaluate(jaxpr, pending, values)
        pending, (index, *operands) = [], [value_of(x, values) for x in equation.invars]
        own = {
            n for n, x in enumerate(equation.invars[1:]) if isinstance(x, core.Var) and x in reached
        }
        options = [_without_branches(x, operands, own) for x in equation.params["branches"]]
        for var, *choices in zip(equation.outvars, *options, strict=True):
            values[var] = jax.lax.select_n(
                index, *(jnp.asarray(x, var.aval.dtype) for x in choices)
            )
    evaluate(jaxpr, pending, values)
    return [value_of(x, values) for x in jaxpr.outvars]


class _Stream:
    """Evaluates an update weight by weight, with the slots of two at most on the device.

    Left alone, XLA's scheduler would fetch all slots early, whenever the device has room for them.
    """

    def __init__(self, closed: core.ClosedJaxpr, given: list[Tensor], slots: set[int]) -> None:
        self._jaxpr = jaxpr = closed.jaxpr
        self._values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *given], strict=True)
        )
        self._on_host = {jaxpr.invars[n]: self._values.pop(jaxpr.invars[n]) for n in sorted(slots)}
        self._needs = {x: frozenset([x]) for x in self._on_host}
        """The slots that each variable is computed from."""
        self._makers: dict[core.Var, tuple[int, Equation]] = {}
        free, self._late = [], _from_stacks(jaxpr, set(self._on_host))
        for number, equation in enumerate(jaxpr.eqns):
            own = (self._needs.get(x, ()) for x in variables_of(equation.invars))
            if needs := frozenset[core.Var]().union(*own):
                self._needs.update(dict.fromkeys(equation.outvars, needs))
            if needs or not self._late.isdisjoint(equation.outvars):
                self._makers.update(dict.fromkeys(equation.outvars, (number, equation)))
            else:
                free.append(equation)
        evaluate(jaxpr, free, self._values)

    def results(self, slots: set[int]) -> list[Tensor]:
        """`slots` are the places of the results that go to the host."""
        atoms, turns, groups = self._jaxpr.outvars, dict[core.Var, int](), defaultdict(list)
        for place, atom in enumerate(atoms):  # The weights come first.
            needs = self._needs.get(atom, ()) if isinstance(atom, core.Var) else ()
            groups[max((turns.setdefault(x, place) for x in needs), default=-1)].append(place)
        found, finished = dict[int, Tensor](), list[list[Tensor]]([[], []])
        for turn, places in sorted(groups.items()):
            self._compute(variables_of([atoms[place] for place in places]), after=finished[-2])
            own = {place: value_of(atoms[place], self._values) for place in places}
            found |= {place: to_host(x) if place in slots else x for place, x in own.items()}
            finished.append([found[place] for place in places] if turn >= 0 else [])
            for var in [x for x in self._fresh if x in self._late and x.aval.size > 1]:
                del self._values[var]  # Such as the rows that a global norm has read.
        return [found[place] for place in range(len(atoms))]

    def _compute(self, wanted: list[core.Var], after: list[Tensor]) -> None:
        equations: dict[int, Equation] = {}
        while wanted:
            if (var := wanted.pop()) in self._on_host:
                held = jax.lax.optimization_barrier((self._on_host.pop(var), after))
                self._values[var] = to_device(held[0])
            elif var not in self._values and (maker := self._makers[var])[0] not in equations:
                equations[maker[0]] = maker[1]
                wanted += variables_of(maker[1].invars)
        ordered = [equations[number] for number in sorted(equations)]
        self._fresh: list[Any] = [x for equation in ordered for x in equation.outvars]
        for equation in (x for x in ordered if x.primitive.name == "optimization_barrier"):
            if not self._makers.keys() & variables_of(equation.invars):
                given = [value_of(x, self._values) for x in equation.invars]
                held = jax.lax.optimization_barrier((given, after))[0]
                self._values.update(zip(equation.outvars, held, strict=True))
        evaluate(
            self._jaxpr, [x for x in ordered if x.outvars[0] not in self._values], self._values
        )


def _from_stacks(jaxpr: Jaxpr, slots: set[core.Var]) -> set[Any]:
    """Returns what is computed cheaply from the gradients that a loop of blocks has stacked.

    Reading those rows early would hold every gradient twice.
    """
    loops = [n for n, x in enumerate(jaxpr.eqns) if x.primitive.name == "scan"]
    stacks, found = set(jaxpr.eqns[loops[-1]].outvars if loops else ()), set[Any]()
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, set(variables_of(equation.invars))
        if operands & slots:
            slots.update(equation.outvars)
        elif operands & found and (name == "dot_general" or equation.params.get("name") == BLOCK):
            return set()
        elif operands & (stacks if name == "optimization_barrier" else set()) or operands & found:
            found.update(equation.outvars)
    return found


def is_activation(var: Any) -> bool:
    return var.aval.ndim > 1 and jnp.issubdtype(var.aval.dtype, jnp.floating)


class Parking:
    """Evaluates a differentiated step, with each block's inputs on the host between its passes."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr, self._parked = jaxpr, dict[core.Var, Tensor]()
        made, readers = {x for e in jaxpr.eqns for x in e.outvars}, defaultdict(list)
        self._order = {x: n for n, e in enumerate(jaxpr.eqns) for x in e.outvars}
        for equation in (e for e in jaxpr.eqns if e.params.get("name") == BLOCK):
            for var in made.intersection(variables_of(equation.invars)):
                readers[var].append(equation)
        self._readers = {x: own for x, own in readers.items() if len(own) == 2 and is_activation(x)}
        current_trace().offload_inputs(
            sum(x.aval.size * x.aval.dtype.itemsize for x in self._readers)
        )  # type: ignore[misc]

    def __call__(self, _: Jaxpr, equations: Sequence[Equation], values: dict[Any, Tensor]) -> None:
        pending: list[Equation] = []
        for equation in equations:
            operands = dict.fromkeys(variables_of(equation.invars))
            own = [x for x in operands if any(e is equation for e in self._readers.get(x, ()))]
            if own:
                evaluate(self._jaxpr, pending, values)
                pending = []
            latest = max(operands, key=lambda x: self._order.get(x, -1), default=None)
            for var in own:
                if self._readers[var][0] is equation:
                    self._parked[var] = to_host(values[var])
                elif var in self._parked and latest is not var:
                    # The barrier holds the copy back until the block's cotangent exists.
                    held = jax.lax.optimization_barrier((self._parked.pop(var), values[latest]))
                    values[var], values[latest] = to_device(held[0]), held[1]
            pending.append(equation)
        evaluate(self._jaxpr, pending, values)
