"""Turns a run of segments into one function for all stages, and gathers what that one reads."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from keras_dist.backends.jax import arrays
from keras_dist.backends.jax.flops import Jaxpr
from keras_dist.backends.jax.jaxprs import behind, evaluate, value_of, variables_of
from keras_dist.backends.jax.pipeline.lanes import Lanes, is_float
from keras_dist.backends.jax.pipeline.loop import Loop, Operands, Storage
from keras_dist.backends.jax.pipeline.runs import Run
from keras_dist.backends.jax.pipeline.segments import Program, Segment, Tap
from keras_dist.backends.step_protocol import Keep
from keras_dist.core.schedule import Place, schedule_for
from keras_dist.core.types import Function, Nested, Tensor

Source = Callable[[Operands], Tensor]


class _Slot(NamedTuple):
    """One block of a period."""

    function: Function
    sources: list[Source]
    taps: list[int]


class Unit:
    """One period of a run's blocks."""

    def __init__(
        self,
        run: Run,
        program: Program,
        values: dict[Any, Tensor],
        wanted: dict[Segment, tuple[list[int], int]],
        lanes: Lanes,
    ) -> None:
        """`wanted` has each segment's outputs that other ops read, and its late operands."""
        self._run, self._program, self._values, self._lanes = run, program, values, lanes
        self._period, self._wanted = len(run.links), wanted
        self.schedule = schedule_for(
            lanes.stages, lanes.cut.microbatches, len(run.segments), self._period
        )
        self._operands, self._storage = Operands([], [], self._timetable()), list[Storage]()
        self._carried: list[tuple[Any, int | None]] = []
        """The type of each tensor that the stages pass on, and its dimension of rows."""
        self._passengers: dict[int, int] = {}
        first, takes = run.segments[0], run.links[-1].takes
        for place in takes:
            self._carry(first, place)
        self._taps = {x: self._taps_of(n) for n, x in enumerate(run.segments)}
        self._slots = list(map(self._slot, range(self._period)))

    def _gives(self, number: int) -> tuple[int, ...]:
        return self._run.links[number % self._period].gives

    def _taps_of(self, number: int) -> list[Tap]:
        segment, gives = self._run.segments[number], self._gives(number)
        outputs, late = self._wanted[segment]
        is_last = number == len(self._run.segments) - 1
        own = (n for n in outputs if not (is_last and n in gives))
        return [tap for n in own for tap in segment.code.taps(n, late, gives)]

    def _timetable(self) -> list[Tensor]:
        """Returns whether each block has work, and the number of its microbatch's first row."""
        schedule, lanes = self.schedule, self._lanes
        tick, turn, lane, slot = np.indices(
            (schedule.ticks, schedule.turns, len(lanes.stage_of), self._period)
        )
        stage = lanes.stage_of[lane]
        lap, microbatch = divmod(tick - stage, schedule.microbatches)
        block = schedule.unit_at(Place(lap, stage, turn)) * self._period + slot
        has_work = (lap >= 0) & (lap < schedule.rounds) & (block < schedule.blocks)
        first_row = lanes.replica_of[lane] * lanes.cut.size * schedule.microbatches + microbatch
        return [jnp.asarray(has_work), jnp.asarray(first_row[..., 0], "int32")]

    def _value(self, segment: Segment, place: int) -> Tensor:
        x = segment.operands[place]
        return self._values[x] if isinstance(x, core.Var) else x

    def _dim_of_rows(self, segment: Segment, place: int) -> int | None:
        x, own, cut = segment.operands[place], segment.code.open.invars[place].aval, self._lanes.cut
        if not isinstance(x, core.Var) or x in self._program.weights:
            return None
        if cut.size == cut.rows:
            return 0 if own.shape[:1] == (cut.rows,) else None
        return segment.code.dim_of_rows(x.aval, own)

    def _carry(self, segment: Segment, place: int) -> int:
        dim = self._dim_of_rows(segment, place)
        self._carried.append((segment.code.open.invars[place].aval, dim))
        self._operands.carried.append(self._lanes.split(self._value(segment, place), dim))
        return len(self._carried) - 1

    def _slot(self, number: int) -> _Slot:
        column, takes = (
            self._run.segments[number :: self._period],
            self._run.links[number - 1].takes,
        )
        code, taps = column[0].code, sorted({x.place for own in column for x in self._taps[own]})
        results = [code.open.outvars[n] for n in self._gives(number)]
        function, jaxpr = code.function(results + [code.variables[n] for n in taps])
        places = {x: place for place, x in enumerate(code.open.invars)}
        sources = [
            _reading("carried", takes.index(place))
            if place in takes
            else self._source(column, place, jaxpr)
            for place in map(places.__getitem__, jaxpr.invars)
        ]
        return _Slot(function, sources, taps)

    def _source(self, column: list[Segment], place: int, jaxpr: Jaxpr) -> Source:
        first, values = column[0], [self._value(x, place) for x in column]
        var, dim = first.code.open.invars[place], self._dim_of_rows(first, place)
        is_shared, operands = all(_are_same(x, values[0]) for x in values[1:]), self._operands
        if is_shared and not isinstance(first.operands[place], core.Var):
            return lambda _: values[0]
        if dim is None:
            weight = (
                self._program.weights.get(x)
                if isinstance(x := first.operands[place], core.Var)
                else None
            )
            own = values[:1] if is_shared else values
            operands.weights.append([jnp.asarray(x, var.aval.dtype) for x in own])
            self._storage.append(
                Storage(
                    weight and weight.spec,
                    _narrowest(var, jaxpr),
                    bool(weight and weight.takes_largest),
                )
            )
            return _reading("weights", len(self._storage) - 1)
        if is_shared:  # A mask, say, or an encoder's output. It travels with its microbatch.
            if id(values[0]) not in self._passengers:
                self._passengers[id(values[0])] = self._carry(first, place)
            return _reading("carried", self._passengers[id(values[0])])
        operands.timed.append(self._by_tick(values, var.aval, dim))
        return _reading("timed", len(operands.timed) - 1)

    def _by_tick(self, values: list[Tensor], like: Tensor, dim: int) -> Tensor:
        """Lays out each unit's own rows so that a stage finds them at the tick that needs them."""
        schedule, lanes, stages = self.schedule, self._lanes, []
        parts = [lanes.split(x, dim) for x in values]
        for stage in range(schedule.stages):
            places = np.ndindex(schedule.rounds, schedule.turns)
            units = (schedule.unit_at(Place(lap, stage, turn)) for lap, turn in places)
            own = jnp.stack([parts[min(unit, len(parts) - 1)] for unit in units])
            own = own.reshape(schedule.rounds, schedule.turns, *own.shape[1:]).swapaxes(1, 2)
            own = own.reshape(-1, *own.shape[2:])
            delays = [(stage, schedule.stages - 1 - stage), *[(0, 0)] * (own.ndim - 1)]
            stages.append(jnp.pad(own, delays, "edge"))
        stack = jnp.stack(stages, 3).reshape(schedule.ticks, schedule.turns, -1, *like.shape)
        return lanes.constrain(stack, lanes.layout_of(like, dim).working, leading=2)

    def _period_of_blocks(self, operands: Operands) -> Nested:
        (has_work, first_row), tapped = operands.timed[:2], []
        carried = list(operands.carried)
        for number, slot in enumerate(self._slots):
            own, count = operands._replace(carried=carried), len(self._gives(number))
            given = [_if_working(has_work[number], source(own)) for source in slot.sources]
            results = slot.function(first_row, *given)
            carried[:count] = map(
                functools.partial(jnp.where, has_work[number]), results[:count], carried[:count]
            )
            tapped += results[count:]
        return carried, tapped

    def run(self, keep: Keep) -> None:
        """Adds the wanted outputs to the values."""
        lanes, segments = self._lanes, self._run.segments
        layouts = [lanes.layout_of(*kind) for kind in self._carried]
        loop = Loop(self._period_of_blocks, self.schedule, lanes, layouts, self._storage, keep)
        carried, tapped = loop(self._operands)
        for x, (_, dim), place in zip(
            carried, self._carried, self._gives(len(segments) - 1), strict=False
        ):
            self._values[segments[-1].outputs[place]] = lanes.joined(x, dim)
        keys = ((n, place) for n, slot in enumerate(self._slots) for place in slot.taps)
        stacks = dict(zip(keys, tapped, strict=True))
        for number, segment in enumerate(segments):
            unit, slot = divmod(number, self._period)
            known = {
                tap.whole: self._tapped(
                    segment, tap, stacks[slot, tap.place], self.schedule.place_of(unit)
                )
                for tap in self._taps[segment]
            }
            missing = [
                n for n in self._wanted[segment][0] if segment.outputs[n] not in self._values
            ]
            compute_outputs(segment, missing, self._values, known)

    def _tapped(self, segment: Segment, tap: Tap, stack: Tensor, place: Place) -> Tensor:
        count, lanes = self.schedule.microbatches, self._lanes
        start = place.round * count + place.stage
        own = lanes.from_stage(stack[start : start + count, place.turn], place.stage)
        if tap.combine:
            wide = own.astype(jnp.promote_types(own.dtype, "float32")) if is_float(own) else own
            return tap.combine(wide, (0, 1)).astype(own.dtype)
        part = segment.code.variables[tap.place].aval
        return lanes.joined(own, segment.code.dim_of_rows(tap.whole.aval, part))

    def mixing(self) -> list[str]:
        mixes = functools.cache(lambda code, gives: code.mixes_rows(gives))
        return [x.name for n, x in enumerate(self._run.segments) if mixes(x.code, self._gives(n))]


def compute_outputs(
    segment: Segment, places: Sequence[int], values: dict[Any, Tensor], known: dict[Any, Tensor]
) -> None:
    """Computes some of a segment's outputs for the whole batch, from values inside it."""
    closed = segment.code.whole
    jaxpr, own = closed.jaxpr, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    own |= {a: values[b] for a, b in zip(jaxpr.invars, segment.inputs, strict=True) if b in values}
    own |= known
    evaluate(jaxpr, behind(jaxpr.eqns, [jaxpr.outvars[n] for n in places], own), own)
    values.update({segment.outputs[n]: value_of(jaxpr.outvars[n], own) for n in places})


def _reading(group: str, place: int) -> Source:
    return lambda operands: getattr(operands, group)[place]


def _if_working(has_work: Tensor, x: Tensor) -> Tensor:
    """Gives no gradient otherwise. A zero from upstream could meet an infinity in an idle block."""
    if not arrays.is_traced(x) or not is_float(x):
        return x
    return jnp.where(has_work, x, jax.lax.stop_gradient(x))


def _are_same(x: Tensor, y: Tensor) -> bool:
    on_host = (not arrays.is_traced(own) and not arrays.placement_of(own) for own in (x, y))
    return x is y or (all(on_host) and np.array_equal(x, y))


def _narrowest(var: Any, jaxpr: Jaxpr) -> np.dtype:
    """Returns the type that every op casts a weight to, or else its own."""
    copies: set[Any] = {var}
    dtypes = {var.aval.dtype} if _is_among(copies, jaxpr.outvars) else set()
    for equation in (e for e in jaxpr.eqns if _is_among(copies, e.invars)):
        if equation.primitive.name == "sharding_constraint":
            copies.update(equation.outvars)
        else:
            is_cast = equation.primitive.name == "convert_element_type"
            dtypes.add(equation.params["new_dtype"] if is_cast else var.aval.dtype)
    only = dtypes.pop() if len(dtypes) == 1 else var.aval.dtype
    is_narrower = jnp.issubdtype(only, jnp.floating) and only.itemsize < var.aval.dtype.itemsize
    return only if is_narrower and is_float(var.aval) else var.aval.dtype


def _is_among(variables: Collection[Any], atoms: Sequence[Any]) -> bool:
    return any(x in variables for x in variables_of(atoms))
