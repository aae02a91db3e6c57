"""Loops over a batch's microbatches, and sums their gradients.

Each run's trace serves two kinds of loop. The first computes only the losses' divisors, which
usually need just a mask, and the second computes it all.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.types import Nested, Tensor
from keras_dist.training.microbatches import draws, losses
from keras_dist.training.microbatches.runs import RunTrace
from keras_dist.training.microbatches.stage import Stage, zeros_like


class Outcome(NamedTuple):
    gradients: list[Nested]
    """The whole batch's. A sparse one is its values and rows."""
    changed: dict[int, Tensor]
    """The leaves of the state that the step has changed, but not through an optimizer."""
    logs: Nested
    """The last microbatch's."""
    mean_logs: Nested


class _Carry(NamedTuple):
    sums: dict[int, Tensor]
    stacks: list[list[Tensor]]
    """For each sparse gradient, the values and the rows of all of a run's microbatches."""
    changed: dict[int, Tensor]
    logs: Nested
    mean_logs: Nested


class Loop:
    def __init__(self, stage: Stage, traces: Sequence[RunTrace], held: Collection[int]) -> None:
        """Each microbatch starts from the step's seeds, and its values at the `held` places."""
        self._stage, self._leaves = stage, keras.tree.flatten(stage.state)
        self.totals = ops.ones((losses.MOST_LOSSES,))
        if any(trace.call.like.divisors for trace in traces):
            self.totals = sum(self._total_divisors(trace) for trace in traces)
        self._starts = {
            place: self._leaves[place] if stage.state else ops.copy(stage.variables[place].value)
            for place in (*draws.seeds_of(stage.model), *sorted(held))
        }

    def __call__(self, traces: Sequence[RunTrace]) -> Outcome:
        like, variables, layouts = traces[0].call.like, traces[0].variables, self._stage.layouts
        sums = {
            n: layouts.constrain(zeros_like(x), layouts.of_sums(variables[n]))
            for n, x in enumerate(like.gradients)
            if x is not None and not isinstance(x, tuple)
        }
        logs = keras.tree.map_structure(zeros_like, like.logs)
        carry = _Carry(sums, [], {n: self._leaves[n] for n in like.changed}, logs, logs)
        sparse = [list[Nested]() for _ in variables]
        for trace in traces:
            stacks = [
                [ops.zeros((trace.run.length, *y.shape), y.dtype) for y in x]
                if isinstance(x, tuple)
                else []
                for x in trace.call.like.gradients
            ]
            body = functools.partial(self._accumulate, trace)
            carry = trace.run.repeat(body, carry._replace(stacks=stacks))
            sparse = [own + [x] * bool(x) for own, x in zip(sparse, carry.stacks, strict=True)]
        totals = [
            _joined(sparse[n], n in traces[0].shared_lookups)
            if sparse[n]
            else self._total(v, carry.sums.get(n))
            for n, v in enumerate(variables)
        ]
        return Outcome(totals, carry.changed, carry.logs, carry.mean_logs)

    def _total_divisors(self, trace: RunTrace) -> Tensor:
        divisors_of = trace.call.only(lambda results: results.divisors)

        def add(index: Tensor, totals: Tensor) -> Tensor:
            for number, divisor in divisors_of(*trace.given(index, self.totals)).items():
                totals += ops.one_hot(number, losses.MOST_LOSSES) * divisor
            return totals

        return trace.run.repeat(add, ops.zeros((losses.MOST_LOSSES,)))

    def _accumulate(self, trace: RunTrace, index: Tensor, carry: _Carry) -> _Carry:
        model, state, layouts = self._stage.model, self._stage.state, self._stage.layouts
        autodiff, newer = backend().autodiff, carry.changed | self._starts
        leaves = [newer.get(n, x) for n, x in enumerate(self._leaves)]
        for place, start in () if state else self._starts.items():
            self._stage.variables[place].assign(start)
        # Or else a compiler would all-gather every weight once, before the loop, and hold them all.
        count = len(model.variables)  # Slots follow those, and may be offloaded.
        index, *leaves[:count] = autodiff.together([ops.convert_to_tensor(index), *leaves[:count]])
        state = keras.tree.pack_sequence_as(state, leaves)
        found = trace.call(*trace.given(index, self.totals)._replace(state=state))
        sums, stacks = dict(carry.sums), list(carry.stacks)
        for n, (variable, term) in enumerate(zip(trace.variables, found.gradients, strict=True)):
            if isinstance(term, tuple):
                pairs = zip(stacks[n], term, strict=True)
                stacks[n] = [autodiff.add_at(stack, [index], x) for stack, x in pairs]
            elif term is not None and variable.overwrite_with_gradient:
                sums[n] = ops.maximum(sums[n], term)  # It is float8's largest value so far.
            elif term is not None:
                sums[n] = layouts.constrain(sums[n] + term, layouts.of_sums(variable))
        means = keras.tree.map_structure(
            lambda total, x: total + x * trace.run.share if "float" in ops.dtype(x) else x,
            carry.mean_logs,
            found.logs,
        )
        return _Carry(sums, stacks, found.changed, found.logs, means)

    def _total(self, variable: keras.Variable, total: Tensor) -> Tensor:
        if total is None:
            return None
        layouts = self._stage.layouts
        return ops.cast(layouts.constrain(ops.sum(total, 0), layouts.of(variable)), variable.dtype)


def _joined(stacks: list[Nested], is_shared: bool) -> tuple[Tensor, Tensor]:
    """Returns a sparse gradient with one device's slices, which optimizers square one by one."""
    values, rows = zip(*stacks, strict=True)
    if is_shared:
        return sum(ops.sum(x, 0) for x in values), rows[0][0]
    flat = ([ops.reshape(x, (-1, *x.shape[2:])) for x in own] for own in (values, rows))
    return ops.concatenate(next(flat)), ops.concatenate(next(flat))
