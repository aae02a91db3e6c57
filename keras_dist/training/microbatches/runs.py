"""Traces the gradient stage once for a run of equal microbatches."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.spec import OpenSpec
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import tracing
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.training.microbatches import losses
from keras_dist.training.microbatches.deferral import Deferral
from keras_dist.training.microbatches.derivatives import Derivative, Derivatives
from keras_dist.training.microbatches.stage import Run, Stage


class Given(NamedTuple):
    """What the gradient stage takes for one microbatch."""

    state: Nested
    batch: Nested
    first: Tensor
    """Its first row's place in the batch."""
    totals: Tensor
    """The whole batch's divisor for each loss."""
    tag: Tensor


class Results(NamedTuple):
    """What the gradient stage gives for one microbatch."""

    divisors: dict[int, Tensor]
    logs: Nested
    changed: dict[int, Tensor]
    gradients: list[Nested]
    """The terms to sum: None, a stack of the replicas' tensors, or sparse values and rows."""
    finished: list[Nested]
    """What the optimizers get once every derivative is known, dense or as values and rows."""


BATCH, TAG = map(Given._fields.index, ("batch", "tag"))


class RunTrace:
    """The gradient stage for a run's microbatches.

    Without `known`, its terms are those of the gradients that the optimizers get. Otherwise the
    step's first differentiations give `known`, and the terms are those of the next. A trace of
    the tail has no terms, and draws its noise as a whole batch does.
    """

    def __init__(
        self, stage: Stage, run: Run, known: Sequence[Derivative] | None, is_tail: bool = False
    ) -> None:
        self.run, self.deferral = run, Deferral(stage.model)
        self.variables: list[keras.Variable] = []
        """Those that the terms belong to."""
        self.derivatives: Derivatives
        self._stage, self._known, self._is_tail = stage, known, is_tail
        given = self.given(0, ops.ones((losses.MOST_LOSSES,)))
        self.call: Any = (
            backend().autodiff.trace_once(self._compute, given)
            if run.is_traced
            else _Eager(self._compute, given, stage.model)
        )

    def given(self, index: Tensor, totals: Tensor) -> Given:
        return Given(self._stage.state, *self.run.rows_at(index), totals, ops.ones(()))

    @functools.cached_property
    def shared_lookups(self) -> set[int]:
        """The sparse terms whose rows are the same for every microbatch, as positions' are."""
        like, traced = self.call.like.gradients, self.run.is_traced
        found = {n for n, x in enumerate(like) if isinstance(x, tuple)}
        if found and traced:
            by_batch = self.call.dependents(BATCH, [])[0].gradients
            found = {n for n in found if not by_batch[n][1]}
        if not found:
            return found
        other = RunTrace(self._stage, self._stage.twice(self.run), self._known).call.like.gradients
        found = {n for n in found if like[n][1].shape == other[n][1].shape}
        return {n for n in found if traced or ops.all(like[n][1] == other[n][1])}

    def _compute(self, *arguments: Nested) -> Results:
        given, roles, layouts = Given(*arguments), self._stage.policy.roles, self._stage.layouts

        def specs() -> list[OpenSpec | None]:
            return [
                None if v.overwrite_with_gradient else layouts.of_sums(v)[1:]
                for v in self.variables
            ]

        def by_replica(step: Function) -> Function:
            return backend().autodiff.unreduced(step, roles, layouts.replica_axes, specs)

        step = self._stage.transform(lambda *own: self._gradient_stage(given, *own), by_replica)
        return step(*given.state, lay_out_batch(given.batch, roles))

    def _gradient_stage(self, given: Given, *arguments: Nested) -> Results:
        (*state, batch), model, run = arguments, self._stage.model, self.run
        part = losses.start(model, given.first, run.rows, run.share, given.totals)
        self.derivatives = Derivatives(model, state, self._known or (), given.tag)
        followed = self.derivatives if compat.overridden(model, "train_step") else None
        with tracing(microbatch=None if self._is_tail else part, batch=None, derivatives=followed):
            logs, changed = self.deferral.run(self._stage.gradients, state, batch)
        logs, finished = keras.tree.map_structure(ops.convert_to_tensor, logs), []
        values = self.deferral.values
        if self._is_tail:
            summed, finished = Derivative([], []), list(map(backend().autodiff.parts_of, values))
        elif self._known is None:
            summed = Derivative(
                self.deferral.variables, list(map(self.derivatives.untagged, values))
            )
        else:
            summed = self.derivatives.found[len(self._known)]
        self.variables = summed.variables
        terms = [
            _weighed(x, 1 if part.weighed or variable.overwrite_with_gradient else run.share)
            for variable, x in zip(*summed, strict=True)
        ]
        return Results(part.divisors, logs, changed, terms, finished)


class _Eager:
    """Eager code really runs, so where it must have no effect, what it assigns to is put back."""

    def __init__(self, function: Function, given: Given, model: keras.Model) -> None:
        self._function, self._model = function, None if given.state else model
        self.like = self._with_no_effect(*given)

    def __call__(self, *given: Nested) -> Nested:
        return self._function(*given)

    def only(self, pick: Function, writes: object = None) -> Function:
        return lambda *given: pick(self._with_no_effect(*given))

    def written(self, variables: Sequence[keras.Variable]) -> set[int]:
        return set()

    def _with_no_effect(self, *given: Nested) -> Nested:
        if (model := self._model) is None:
            return self._function(*given)
        variables = model.non_trainable_variables + model.metrics_variables
        before = {id(v): ops.copy(v.value) for v in variables}
        results = self._function(*given)
        for v in variables + model.metrics_variables:  # The first run may have built metrics.
            v.assign(before.get(id(v), ops.zeros(v.shape, v.dtype)))
        return results


def _weighed(gradient: Tensor, share: float) -> Nested:
    """Returns a microbatch's term of the batch's gradient. A dense one is summed in float32."""
    if gradient is None:
        return None
    if isinstance(gradient := backend().autodiff.parts_of(gradient), tuple):
        return gradient[0] * share, gradient[1]
    return ops.cast(gradient, keras.backend.result_type(gradient.dtype, "float32")) * share
