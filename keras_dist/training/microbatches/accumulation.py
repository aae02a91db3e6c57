"""Loops over a batch's microbatches, and sums their gradients for one update.

The model's step is traced once for each size of microbatch. That trace serves two loops. The first
computes only the losses' divisors, which usually need just a mask, and the second computes it all.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.compat.patch import not_for_autograph
from keras_dist.core.spec import Axes, OpenSpec, replicated, without
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import Policy, decided_spec
from keras_dist.model.records import layer_record
from keras_dist.runtime.trace import current_trace, tracing
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.training.microbatches import draws, losses
from keras_dist.training.microbatches.deferral import Deferral
from keras_dist.training.stages import Update


class _Results(NamedTuple):
    """What the gradient stage gives for one microbatch."""

    divisors: dict[int, Tensor]
    logs: Nested
    changed: dict[int, Tensor]
    gradients: list[Nested]
    """Each is None, a tensor with a first dimension for the replicas, or sparse values and rows."""


class _Run(NamedTuple):
    """Consecutive microbatches of one size."""

    length: int
    share: float
    batch_at: Function
    like: _Results
    call: Function
    divisors: Function


@dataclass(frozen=True)
class Microbatches:
    model: keras.Model
    policy: Policy

    def __call__(self, gradients: Function, update: Update, transform: Function) -> Function:
        return not_for_autograph(lambda *given: self._step(gradients, update, transform, *given))

    def _step(
        self, gradients: Function, update: Update, transform: Function, *given: Nested
    ) -> Nested:
        *state, batch = given
        rows, deferral, leaves = rows_of(batch), Deferral(self.model), keras.tree.flatten(state)
        axes, totals, runs = self._replica_axes(), ops.ones((losses.MOST_LOSSES,)), []
        for start, count, size in _parts(rows, self.policy.microbatches):
            one = functools.partial(
                self._microbatch, gradients, transform, deferral, axes, size, size / rows
            )
            batch_at = self._slices(batch, start, count, size)
            traced = self._once(one, state, batch_at(0), totals)
            runs.append(_Run(count, size / rows, batch_at, *traced))
        if any(run.like.divisors for run in runs):
            totals = sum(_total_divisors(run, state, totals) for run in runs)
        # Where a step has no state, its variables change in place.
        seeds = draws.seeds_of(self.model).items()
        starts = {n: leaves[n] if state else ops.copy(v.value) for n, v in seeds}
        variables = deferral.variables
        specs = [self._spec_of_sums(variable, axes) for variable in variables]
        sums, sparse = (
            self._zeros(runs[0].like.gradients, specs),
            [list[Nested]() for _ in variables],
        )
        logs = means = keras.tree.map_structure(_zeros_like, runs[0].like.logs)
        changed = {place: leaves[place] for place in runs[0].like.changed}
        for run in runs:
            stacks = [
                [ops.zeros((run.length, *y.shape), y.dtype) for y in x]
                if isinstance(x, tuple)
                else []
                for x in run.like.gradients
            ]
            body = functools.partial(self._accumulate, run, state, starts, totals, variables, specs)
            sums, stacks, changed, logs, means = _repeat(
                run, body, (sums, stacks, changed, logs, means)
            )
            sparse = [own + [new] * bool(new) for own, new in zip(sparse, stacks, strict=True)]
        values = [self._total(v, sums.get(n), sparse[n]) for n, v in enumerate(variables)]
        leaves = deferral.finish(update, [changed.get(n, x) for n, x in enumerate(leaves)], values)
        state = keras.tree.pack_sequence_as(state, leaves)
        logs = self._logs(logs, means, state)
        return (logs, *state) if state else logs

    def _microbatch(
        self,
        gradients: Function,
        transform: Function,
        deferral: Deferral,
        axes: Axes,
        rows: int,
        share: float,
        state: Nested,
        rows_at: tuple[Nested, Tensor],
        totals: Tensor,
    ) -> _Results:
        batch, first = rows_at

        def stage(*given: Nested) -> _Results:
            part = losses.start(self.model, first, rows, share, totals)
            with tracing(microbatch=part, batch=None):
                logs, changed = deferral.run(gradients, list(given[:-1]), given[-1])
            logs = keras.tree.map_structure(ops.convert_to_tensor, logs)
            values = [
                _weighed(x, 1 if part.weighed or variable.overwrite_with_gradient else share)
                for variable, x in zip(deferral.variables, deferral.values, strict=True)
            ]
            return _Results(part.divisors, logs, changed, values)

        def by_replica(step: Function) -> Function:
            def specs() -> list[OpenSpec | None]:
                own = ((v, self._spec_of_sums(v, axes)) for v in deferral.variables)
                return [None if v.overwrite_with_gradient else spec[1:] for v, spec in own]

            return backend().autodiff.unreduced(step, self.policy.roles, axes, specs)

        return transform(stage, by_replica)(*state, lay_out_batch(batch, self.policy.roles))

    def _once(self, one: Function, *arguments: Nested) -> tuple[_Results, Function, Function]:
        if any(map(backend().arrays.is_traced, keras.tree.flatten(arguments[1][0]))):
            return backend().autodiff.trace_once(one, arguments)

        def with_no_effect(*given: Nested) -> _Results:
            """Eager code really runs, so what it assigns to is put back."""
            variables = (
                []
                if given[0]
                else self.model.non_trainable_variables + self.model.metrics_variables
            )
            before = {id(v): ops.copy(v.value) for v in variables}
            results = one(*given)
            for v in variables + ([] if given[0] else self.model.metrics_variables):
                v.assign(before.get(id(v), ops.zeros(v.shape, v.dtype)))
            return results

        return with_no_effect(*arguments), one, lambda *given: with_no_effect(*given).divisors

    def _accumulate(
        self,
        run: _Run,
        state: Nested,
        starts: dict[int, Tensor],
        totals: Tensor,
        variables: list[keras.Variable],
        specs: list[OpenSpec],
        index: Tensor,
        carry: Nested,
    ) -> Nested:
        (sums, stacks, changed, _, means), autodiff = carry, backend().autodiff
        newer = changed | starts
        leaves = [newer.get(n, x) for n, x in enumerate(keras.tree.flatten(state))]
        for place, variable in () if state else draws.seeds_of(self.model).items():
            variable.assign(starts[place])
        # Or else a compiler would all-gather every weight once, before the loop, and hold them all.
        count = len(self.model.variables)  # Slots follow those, and may be offloaded.
        index, *leaves[:count] = autodiff.together([ops.convert_to_tensor(index), *leaves[:count]])
        found = run.call(keras.tree.pack_sequence_as(state, leaves), run.batch_at(index), totals)
        sums, stacks = dict(sums), list(stacks)
        for n, gradient in enumerate(found.gradients):
            if isinstance(gradient, tuple):
                stacks[n] = [
                    autodiff.add_at(a, [index], b) for a, b in zip(stacks[n], gradient, strict=True)
                ]
            elif gradient is not None and variables[n].overwrite_with_gradient:
                sums[n] = ops.maximum(sums[n], gradient)  # It is float8's largest value so far.
            elif gradient is not None:
                sums[n] = self._constrain(sums[n] + gradient, specs[n])
        means = keras.tree.map_structure(
            lambda total, x: total + x * run.share if "float" in ops.dtype(x) else x,
            means,
            found.logs,
        )
        return sums, stacks, found.changed, found.logs, means

    def _replica_axes(self) -> Axes:
        """Returns the axes over which gradients are summed only once in a step."""
        if not self.policy.plans:
            return self.policy.roles.plain_axes(map(self._spec_of, self.model.trainable_variables))
        tried, plan = current_trace().replica_axes, layer_record(self.model).plan
        return tried if tried is not None else plan.replica_axes if plan else ()

    def _spec_of(self, variable: keras.Variable) -> Any:
        if self.policy.plans and current_trace().marks_outputs:
            return (None,) * variable.ndim  # The plan lays out each op.
        return decided_spec(variable, self.policy) or replicated(variable.ndim)

    def _spec_of_sums(self, variable: keras.Variable, axes: Axes) -> OpenSpec:
        own = (each and without(each, axes) for each in self._spec_of(variable))
        return () if variable.overwrite_with_gradient else axes, *own

    def _constrain(self, x: Tensor, spec: OpenSpec) -> Tensor:
        is_left_open = self.policy.plans and current_trace().marks_outputs and not any(spec)
        return x if is_left_open else constrain(x, self.policy.abstract_mesh, spec)

    def _slices(self, batch: Nested, start: int, count: int, size: int) -> Function:
        """Returns a function from a microbatch's number to its tensors and its first row."""
        roles = self.policy.roles

        def stacked(x: Tensor) -> Tensor:
            shape = (size, *x.shape[1:])
            x = ops.reshape(x[start : start + count * size], (count, *shape))
            return constrain(x, roles.mesh, ((), *roles.batch_spec(shape)))

        stacks = keras.tree.map_structure(stacked, batch, none_is_leaf=False)
        return lambda n: (
            keras.tree.map_structure(lambda x: x[n], stacks, none_is_leaf=False),
            ops.convert_to_tensor(start + n * size, "int32"),
        )

    def _zeros(self, gradients: list[Nested], specs: list[OpenSpec]) -> dict[int, Tensor]:
        return {
            n: self._constrain(_zeros_like(x), specs[n])
            for n, x in enumerate(gradients)
            if x is not None and not isinstance(x, tuple)
        }

    def _total(self, variable: keras.Variable, total: Tensor, sparse: list[Nested]) -> Tensor:
        if sparse:
            parts = (
                [ops.reshape(x, (-1, *x.shape[2:])) for x in own]
                for own in zip(*sparse, strict=True)
            )
            values, rows = map(ops.concatenate, parts)
            return backend().autodiff.sparse_gradient(values, rows, variable.shape)
        if total is None:
            return None
        return ops.cast(self._constrain(ops.sum(total, 0), self._spec_of(variable)), variable.dtype)

    def _logs(self, last: Nested, means: Nested, state: Nested) -> Nested:
        """A metric's result covers all microbatches by now. Any other value is averaged by rows."""
        if not compat.overridden(self.model, "train_step", "test_step", "compute_metrics"):
            return last
        with backend().trainer.metrics_state(self.model, state):
            results = keras.tree.flatten(self.model.get_metrics_result())

        def chosen(own: Tensor, mean: Tensor) -> Tensor:
            alike = (x for x in results if ops.is_tensor(x) and tuple(x.shape) == tuple(own.shape))
            matches = [ops.all(ops.isclose(own, x, rtol=1e-6, atol=0)) for x in alike]
            return ops.where(ops.any(ops.stack(matches)), own, mean) if matches else mean

        return keras.tree.map_structure(chosen, last, means)


def rows_of(batch: Nested) -> int:
    tensors = [x for x in keras.tree.flatten(batch) if x is not None]
    is_dense = all(backend().arrays.is_tensor(x) or hasattr(x, "__array__") for x in tensors)
    if is_dense and not all(isinstance(size, int) for x in tensors for size in x.shape):
        backend().origins.require_sizes(True)
    shapes = [tuple(getattr(x, "shape", ())) for x in tensors]
    if not is_dense or len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            "Microbatches need a batch of dense tensors that all have the same number of rows, but "
            f"its shapes are {shapes}. Give each a row for each example, or pass microbatches=1."
        )
    return shapes[0][0]


def _parts(rows: int, count: int) -> Iterator[tuple[int, int, int]]:
    """Yields each run's first row, its microbatches and their rows, as `np.array_split` cuts."""
    size, larger = divmod(rows, count)
    if larger:
        yield 0, larger, size + 1
    if size:
        yield larger * (size + 1), count - larger, size


def _weighed(gradient: Tensor, share: float) -> Nested:
    """Returns a microbatch's term of the batch's gradient. A dense one is summed in float32."""
    if gradient is None:
        return None
    if isinstance(gradient := backend().autodiff.parts_of(gradient), tuple):
        return gradient[0] * share, gradient[1]
    return ops.cast(gradient, keras.backend.result_type(gradient.dtype, "float32")) * share


def _zeros_like(x: Tensor) -> Tensor:
    return ops.zeros(tuple(x.shape), keras.backend.standardize_dtype(x.dtype))


def _repeat(run: _Run, body: Function, carry: Nested) -> Nested:
    if run.length > 1 and any(
        map(backend().arrays.is_traced, keras.tree.flatten(run.batch_at(0)[0]))
    ):
        return backend().autodiff.repeat(run.length, body, carry)
    return functools.reduce(lambda own, index: body(index, own), range(run.length), carry)


def _total_divisors(run: _Run, state: Nested, unknown: Tensor) -> Tensor:
    def add(index: Tensor, totals: Tensor) -> Tensor:
        for number, divisor in run.divisors(state, run.batch_at(index), unknown).items():
            totals += ops.one_hot(number, losses.MOST_LOSSES) * divisor
        return totals

    return _repeat(run, add, ops.zeros((losses.MOST_LOSSES,)))
