"""The loop over a pipeline's ticks. Its backward pass is the same loop, run the other way round."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from keras_dist.backends.jax import arrays, offload
from keras_dist.backends.jax.autodiff import POLICIES
from keras_dist.backends.jax.flops import Jaxpr
from keras_dist.backends.jax.jaxprs import only_results
from keras_dist.backends.jax.pipeline.lanes import Lanes, Layout, is_float, where
from keras_dist.backends.step_protocol import Keep
from keras_dist.core.schedule import Place, Schedule
from keras_dist.core.spec import Spec, without
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import current_trace


class Operands(NamedTuple):
    """What a unit reads. The comments give each entry's form outside the loop."""

    carried: list[Any]
    """Passed from stage to stage: (microbatches, replicas, ...)."""
    weights: list[Any]
    """The same for all microbatches: a list with each unit's tensor, or with one for all."""
    timed: list[Any]
    """Different in each turn of each tick: (ticks, turns, lanes, ...)."""


class Storage(NamedTuple):
    """How one kind of weight is kept."""

    spec: Spec | None
    dtype: np.dtype
    """A type that loses nothing that the block reads, in which it and its gradient travel."""
    takes_largest: bool


class _Turn(NamedTuple):
    """Where the stages find their weights. Those that lag behind are still in the last round."""

    ahead: Tensor
    behind: Tensor
    is_ahead: Tensor


class Loop:
    def __init__(
        self,
        unit: Function,
        schedule: Schedule,
        lanes: Lanes,
        layouts: Sequence[Layout],
        storage: Sequence[Storage],
        keep: Keep,
    ) -> None:
        """`unit` maps `Operands` to the carried tensors, which have `layouts`, and to others."""
        self._unit, self._schedule, self._lanes = unit, schedule, lanes
        self._layouts, self._storage, self._keep = list(layouts), storage, keep

    def __call__(self, operands: Operands) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the last unit's carried tensors, and each turn's other results."""

        def like(x: Tensor, leading: int) -> Any:
            return jax.typeof(x).update(shape=x.shape[leading:], weak_type=False, sharding=None)

        self._offloads = current_trace().offload_inputs
        self._like = Operands(
            [like(x, 2) for x in operands.carried],
            [like(own[0], 0) for own in operands.weights],
            [like(x, 3) for x in operands.timed],
        )
        self._counts = list(map(len, operands.weights))
        pipeline = jax.custom_vjp(self._without_gradients)
        pipeline.defvjp(self._forward_pass, self._backward_pass, symbolic_zeros=True)
        return pipeline(operands)

    def _without_gradients(self, operands: Operands) -> Nested:
        closed = jax.make_jaxpr(lambda given: self._unit(given))(self._like)
        return self._forward(closed, operands, self._stacks(operands.weights), ())

    def _forward_pass(self, given: Nested) -> Nested:
        operands = jax.tree.map(lambda x: x.value, given)
        weights = [any(x.perturbed for x in own) for own in given.weights]
        flags = [*map(is_float, operands.carried), *weights, *(x.perturbed for x in given.timed)]
        self._varied = [place for place, flag in enumerate(flags) if flag]
        closed, (results, pull) = jax.make_jaxpr(self._linearized, return_shape=True)(self._like)
        count, jaxpr = len(jax.tree.leaves(results)), closed.jaxpr
        self._pull, self._results = jax.tree.structure(pull), closed.out_avals[:count]
        self._residuals, self._closed = jaxpr.outvars[count:], closed
        at_hand = {*jaxpr.constvars, *jaxpr.invars[len(operands.carried) :]}
        own = [x for x in self._residuals if not isinstance(x, core.Literal) and x not in at_hand]
        self._saved = list(dict.fromkeys(own))
        places = [jaxpr.outvars.index(x, count) for x in self._saved]
        parked = [x for x in self._saved if self._offloads and offload.is_activation(x)]
        self._parked = [self._saved.index(x) for x in parked]
        stacks, outputs = self._stacks(operands.weights), count - len(operands.carried)
        on_host = [outputs + place for place in self._parked]
        forward = only_results(closed, [*range(count), *places])
        carried, rest = self._forward(forward, operands, stacks, on_host)
        if self._offloads:
            self._offloads(sum(rest[place].size * rest[place].dtype.itemsize for place in on_host))
        return (carried, rest[:outputs]), (stacks, operands.timed, rest[outputs:])

    def _linearized(self, operands: Operands) -> Nested:
        leaves, structure = jax.tree.flatten(operands)
        unit = jax.checkpoint(lambda own: self._unit(own), policy=POLICIES[self._keep])

        def of_varied(*varied: Tensor) -> Nested:
            own = dict(enumerate(leaves)) | dict(zip(self._varied, varied, strict=True))
            results = jax.tree.leaves(unit(jax.tree.unflatten(structure, own.values())))
            return list(filter(is_float, results)), results

        _, pull, results = jax.vjp(of_varied, *(leaves[n] for n in self._varied), has_aux=True)
        return results, pull

    def _forward(
        self, closed: core.ClosedJaxpr, operands: Operands, stacks: Nested, on_host: Sequence[int]
    ) -> Nested:
        run, count = self._lanes.mapped(closed), len(operands.carried)
        inputs = self._input_layouts(closed.jaxpr)

        def resting(x: Tensor, var: Any) -> Tensor:
            if isinstance(var, core.Var) and var in inputs:
                return self._lanes.to_rest(x, inputs[var])
            return self._lanes.constrain(x, None)

        def step(carried: Nested, sums: Nested, turn: _Turn, timed: Nested) -> Nested:
            results = run(*carried, *self._picked(stacks, turn), *timed)
            pairs = zip(results[count:], closed.jaxpr.outvars[count:], strict=True)
            return results[:count], sums, [resting(x, var) for x, var in pairs]

        def leaving(results: list[Tensor]) -> list[Tensor]:
            return [offload.to_host(x) if n in on_host else x for n, x in enumerate(results)]

        found = self._circulate(
            step, operands.carried, self._layouts, {}, lambda t: _at(operands.timed, t), leaving, 1
        )
        return found[0], found[2]

    def _input_layouts(self, jaxpr: Jaxpr) -> dict[Any, Layout]:
        """Of what a unit saves, only its carried inputs have a layout that we know."""
        return dict(zip(jaxpr.invars, self._layouts, strict=False))

    def _backward_pass(self, saved: Nested, upstream: Nested) -> tuple[Operands]:
        (stacks, timed, kept), like, lanes = saved, self._like, self._lanes
        count, first_timed = len(like.carried), len(like.carried) + len(like.weights)
        moving = [n for n in self._varied if n < count]
        learned = [n - count for n in self._varied if count <= n < first_timed]
        given = {
            count + n: x
            for n, x in enumerate(upstream[1])
            if is_float(x) and not isinstance(x, SymbolicZero)
        }
        from_outputs = {n: self._results[n] for n in [*moving, *given]}
        arguments = from_outputs, [x.aval for x in self._saved], [*like.weights, *like.timed]
        run = lanes.mapped(jax.make_jaxpr(self._pulled)(*arguments))
        inputs = self._input_layouts(self._closed.jaxpr)

        def step(carried: Nested, sums: Nested, turn: _Turn, own: Nested) -> Nested:
            saved = [
                lanes.to_work(x, inputs[var]) if var in inputs else x
                for x, var in zip(own[1], self._saved, strict=True)
            ]
            found = run(*carried, *own[0], *saved, *self._picked(stacks, turn), *own[2])
            gradients = dict(zip(learned, found[len(moving) :], strict=False))
            sums = {n: self._added(n, sums[n], turn, x) for n, x in gradients.items()}
            return found[: len(moving)], sums, found[len(moving) + len(learned) :]

        def entering(tick: Tensor) -> Nested:
            own = enumerate(_at(kept, tick))
            fetched = [offload.to_device(x) if n in self._parked else x for n, x in own]
            return _at(list(given.values()), tick), fetched, _at(timed, tick)

        wide = {n: jnp.promote_types(like.weights[n].dtype, "float32") for n in learned}
        sums = {n: self._in_stages(n, jnp.zeros(stacks[n].shape, wide[n])) for n in learned}
        feed = [upstream[0][n] for n in moving]
        feed = [jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in feed]
        layouts = [self._layouts[n] for n in moving]
        carried, sums, rest = self._circulate(step, feed, layouts, sums, entering, list, -1)
        weights = [self._unstacked(n, sums[n]) for n in learned]
        found = dict(zip(self._varied, [*carried, *weights, *rest], strict=True))
        return (
            Operands(
                [found.get(n) for n in range(count)],
                [found.get(count + n, [None] * size) for n, size in enumerate(self._counts)],
                [found.get(first_timed + n) for n in range(len(timed))],
            ),
        )

    def _pulled(self, upstream: dict[int, Tensor], saved: Nested, rest: Nested) -> Nested:
        """One unit's backward pass. It reads its weights again, where it saves the other values."""
        jaxpr = self._closed.jaxpr
        names = [*jaxpr.constvars, *jaxpr.invars[len(self._like.carried) :], *self._saved]
        values = dict(zip(names, [*self._closed.consts, *rest, *saved], strict=True))
        leaves = [x.val if isinstance(x, core.Literal) else values[x] for x in self._residuals]
        floats = {n: x for n, x in enumerate(self._results) if is_float(x)}
        own = [
            upstream[n] if n in upstream else jnp.zeros(x.shape, x.dtype) for n, x in floats.items()
        ]
        return jax.tree.unflatten(self._pull, leaves)(own)

    def _circulate(
        self,
        step: Function,
        feed: list[Tensor],
        layouts: list[Layout],
        sums: Nested,
        entering: Function,
        leaving: Function,
        direction: int,
    ) -> Nested:
        """Passes the microbatches through all rounds. Between two, they wait at the entry stage."""
        schedule, lanes, reverse = self._schedule, self._lanes, direction < 0
        entry, count = (schedule.stages - 1) * reverse, schedule.microbatches

        def at_rest(tensors: list[Tensor], leading: int = 0) -> list[Tensor]:
            pairs = zip(tensors, layouts, strict=True)
            return [lanes.constrain(x, own.resting, leading) for x, own in pairs]

        def at_work(tensors: list[Tensor]) -> list[Tensor]:
            return [
                lanes.constrain(x, own.working) for x, own in zip(tensors, layouts, strict=True)
            ]

        def tick(state: Nested, now: Tensor) -> Nested:
            moving, waiting, sums = state
            latest = now // count
            is_ahead = (now - lanes.stage_of) // count == latest
            rounds = jnp.clip(jnp.array([latest, latest - 1]), 0, schedule.rounds - 1)

            def turn(state: Nested, given: Nested) -> Nested:
                places = rounds * schedule.turns + given[0]
                moving, sums, results = step(
                    *state, _Turn(places[0], places[1], is_ahead), given[1]
                )
                return (at_work(moving), sums), results

            new = _at(waiting, (now - entry) % count)
            moving = at_rest(
                list(map(functools.partial(where, lanes.stage_of == entry), new, moving))
            )
            turns = np.arange(schedule.turns, dtype="int32"), entering(now)
            (moving, sums), results = jax.lax.scan(
                turn, (list(map(lanes.to_work, moving, layouts)), sums), turns, reverse=reverse
            )
            moving = [
                lanes.shifted(x, own.resting, direction)
                for x, own in zip(map(lanes.to_rest, moving, layouts), layouts, strict=True)
            ]
            done = now - (schedule.stages - 1 - entry)
            is_done = (done >= 0) & (done < schedule.rounds * count)
            waiting = [
                jax.lax.dynamic_update_index_in_dim(
                    stack, jnp.where(is_done, x, old), done % count, 0
                )
                for stack, x, old in zip(waiting, moving, _at(waiting, done % count), strict=True)
            ]
            return (at_rest(moving), at_rest(waiting, 1), sums), leaving(results)

        waiting = at_rest(list(map(lanes.to_all_stages, feed)), 1)
        # Idle stages get real rows too, since zeros would all be routed to the same experts.
        start = at_rest([x[0] for x in waiting]), waiting, sums
        ticks = np.arange(schedule.ticks, dtype="int32")
        (_, waiting, sums), results = jax.lax.scan(tick, start, ticks, reverse=reverse)
        return [lanes.from_stage(x, entry) for x in waiting], sums, results

    def _stacks(self, weights: list[list[Tensor]]) -> list[Tensor]:
        return [
            self._stacked(n, [x.astype(self._storage[n].dtype) for x in own])
            for n, own in enumerate(weights)
        ]

    def _stacked(self, column: int, tensors: list[Tensor]) -> Tensor:
        """Gives each stage its weights by one all-to-all, as (rounds * turns, lanes, ...)."""
        schedule, lanes, spec = self._schedule, self._lanes, self._storage[column].spec
        if len(tensors) == 1:
            stack = jnp.broadcast_to(tensors[0], (1, schedule.stages, *tensors[0].shape))
        else:
            places = np.ndindex(schedule.rounds, schedule.turns, schedule.stages)
            units = (schedule.unit_at(Place(a, stage, turn)) for a, turn, stage in places)
            stack = jnp.stack([tensors[min(unit, len(tensors) - 1)] for unit in units])
            stack = stack.reshape(-1, schedule.stages, *stack.shape[1:])
        if spec is not None:
            stack = arrays.constrain(stack, lanes.mesh, ((), (), *spec))
            stack = arrays.constrain(
                stack, lanes.mesh, ((), lanes.axes[-1:], *self._spec_of(column))
            )
        return self._in_stages(column, lanes.to_all_replicas(stack))

    def _unstacked(self, column: int, total: Tensor) -> list[Tensor]:
        like, total = self._like.weights[column], total.astype(self._storage[column].dtype)
        if self._storage[column].takes_largest:  # The replicas' parts are summed below.
            lanes = self._lanes
            largest = total.reshape(len(total), lanes.replicas, lanes.stages, *like.shape).max(1)
            total = where(lanes.replica_of == 0, lanes.to_all_replicas(largest), 0, leading=1)
        tensors = [jax.ShapeDtypeStruct(like.shape, total.dtype)] * self._counts[column]
        (parts,) = jax.linear_transpose(functools.partial(self._stacked, column), tensors)(total)
        return [x.astype(like.dtype) for x in parts]

    def _spec_of(self, column: int) -> Any:
        spec = self._storage[column].spec
        return spec and tuple(without(axes, self._lanes.axes) for axes in spec)

    def _in_stages(self, column: int, stack: Tensor) -> Tensor:
        return self._lanes.constrain(stack, self._spec_of(column), leading=1)

    def _picked(self, stacks: list[Tensor], turn: _Turn) -> list[Tensor]:
        picked = _at(stacks, turn.ahead)
        if self._schedule.rounds > 1:
            picked = list(
                map(functools.partial(where, turn.is_ahead), picked, _at(stacks, turn.behind))
            )
        return [
            self._lanes.constrain(x, self._spec_of(n)).astype(self._like.weights[n].dtype)
            for n, x in enumerate(picked)
        ]

    def _added(self, column: int, total: Tensor, turn: _Turn, x: Tensor) -> Tensor:
        x = self._lanes.constrain(x, self._spec_of(column)).astype(total.dtype)
        combine = jnp.maximum if self._storage[column].takes_largest else jnp.add
        parts = [(turn.ahead, x)]
        if self._schedule.rounds > 1:
            parts = [
                (turn.ahead, where(turn.is_ahead, x, 0)),
                (turn.behind, where(~turn.is_ahead, x, 0)),
            ]
        for place, part in parts:
            new = combine(_at([total], place)[0], part)
            total = jax.lax.dynamic_update_index_in_dim(
                total, new, place, 0, allow_negative_indices=False
            )
        return self._in_stages(column, total)


def _at(stacks: Sequence[Tensor], index: Tensor) -> list[Tensor]:
    """An index past the end reads the last entry, so a stack of one serves every turn."""
    return [
        jax.lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False)
        for x in stacks
    ]
