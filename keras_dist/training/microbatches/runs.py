"""Cuts a batch into runs of equal microbatches, and traces the gradient stage once for each run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.step_protocol import Traced
from keras_dist.core.spec import OpenSpec
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import Policy
from keras_dist.runtime.trace import tracing
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.training.microbatches import losses
from keras_dist.training.microbatches.deferral import Deferral
from keras_dist.training.microbatches.derivatives import Derivative, Derivatives
from keras_dist.training.microbatches.layouts import SumLayouts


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


@dataclass
class Run:
    """Consecutive microbatches of one size."""

    length: int
    rows: int
    share: float
    rows_at: Callable[[Tensor], tuple[Nested, Tensor]]
    """Gives a microbatch's tensors and its first row."""

    @property
    def is_traced(self) -> bool:
        return any(map(backend().arrays.is_traced, keras.tree.flatten(self.rows_at(0)[0])))

    def repeat(self, body: Function, carry: Nested) -> Nested:
        if self.length > 1 and self.is_traced:
            return backend().autodiff.repeat(self.length, body, carry)
        return functools.reduce(lambda own, index: body(index, own), range(self.length), carry)


class RunTrace:
    """The gradient stage for a run's microbatches.

    Without `known`, its terms are those of the gradients that the optimizers get. Otherwise the
    step's first differentiations give `known`, and the terms are those of the next, if it has one.
    """

    def __init__(self, stage: "Stage", run: Run, known: Sequence[Derivative] | None) -> None:
        self.run, self.deferral = run, Deferral(stage.model)
        self.variables: list[keras.Variable] = []
        """Those that the terms belong to."""
        self._stage, self._known = stage, known
        given = self.given(0, ops.ones((losses.MOST_LOSSES,)))
        self.call: Traced = (
            backend().autodiff.trace_once(self._compute, given)
            if run.is_traced
            else _Eager(self._compute, given, stage.model)
        )

    def given(self, index: Tensor, totals: Tensor) -> Given:
        return Given(self._stage.state, *self.run.rows_at(index), totals, ops.ones(()))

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
        with tracing(microbatch=part, batch=None, derivatives=followed):
            logs, changed = self.deferral.run(self._stage.gradients, state, batch)
        logs, finished = keras.tree.map_structure(ops.convert_to_tensor, logs), []
        if self._known is None:
            summed = (
                self.deferral.variables,
                list(map(self.derivatives.untagged, self.deferral.values)),
            )
        elif len(self._known) < len(self.derivatives.found):
            summed = self.derivatives.found[len(self._known)]
        else:
            summed, finished = (
                ([], []),
                list(map(backend().autodiff.parts_of, self.deferral.values)),
            )
        self.variables = summed[0]
        terms = [
            _weighed(x, 1 if part.weighed or variable.overwrite_with_gradient else run.share)
            for variable, x in zip(*summed, strict=True)
        ]
        return Results(part.divisors, logs, changed, terms, finished)


class Stage(NamedTuple):
    """One step's gradient stage, and the state that it starts from."""

    model: keras.Model
    policy: Policy
    gradients: Function
    transform: Function
    state: Nested
    """Empty if the step has none, and changes its variables in place."""
    layouts: SumLayouts


class _Eager:
    """Eager code really runs, so where it must have no effect, what it assigns to is put back."""

    def __init__(self, function: Function, given: Given, model: keras.Model) -> None:
        self._function, self._model = function, None if given.state else model
        self.like = self._with_no_effect(*given)

    def __call__(self, *given: Nested) -> Nested:
        return self._function(*given)

    def only(self, pick: Function, keeps_writes: bool = False) -> Function:
        return lambda *given: pick(self._with_no_effect(*given))

    def reads(self, argument: int, pick: Function, with_effects: bool = False) -> bool:
        return True

    def written(self, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
        return []

    def _with_no_effect(self, *given: Nested) -> Nested:
        if (model := self._model) is None:
            return self._function(*given)
        variables = model.non_trainable_variables + model.metrics_variables
        before = {id(v): ops.copy(v.value) for v in variables}
        results = self._function(*given)
        for v in variables + model.metrics_variables:  # The first run may have built metrics.
            v.assign(before.get(id(v), ops.zeros(v.shape, v.dtype)))
        return results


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


def runs_of(batch: Nested, policy: Policy) -> Iterator[Run]:
    """Cuts the batch as `np.array_split` does."""
    size, larger = divmod(rows_of(batch), policy.microbatches)
    if larger:
        yield run_of(batch, policy, 0, larger, size + 1)
    if size:
        yield run_of(batch, policy, larger * (size + 1), policy.microbatches - larger, size)


def run_of(batch: Nested, policy: Policy, start: int, length: int, rows: int) -> Run:
    def stacked(x: Tensor) -> Tensor:
        shape = (rows, *x.shape[1:])
        x = ops.reshape(x[start : start + length * rows], (length, *shape))
        return constrain(x, policy.roles.mesh, ((), *policy.roles.batch_spec(shape)))

    def rows_at(index: Tensor) -> tuple[Nested, Tensor]:
        own = keras.tree.map_structure(lambda x: x[index], stacks, none_is_leaf=False)
        return own, ops.convert_to_tensor(start + index * rows, "int32")

    stacks = keras.tree.map_structure(stacked, batch, none_is_leaf=False)
    return Run(length, rows, rows / rows_of(batch), rows_at)


def _weighed(gradient: Tensor, share: float) -> Nested:
    """Returns a microbatch's term of the batch's gradient. A dense one is summed in float32."""
    if gradient is None:
        return None
    if isinstance(gradient := backend().autodiff.parts_of(gradient), tuple):
        return gradient[0] * share, gradient[1]
    return ops.cast(gradient, keras.backend.result_type(gradient.dtype, "float32")) * share
