"""The accumulation stage of a batch that runs in microbatches.

Most steps only hand their gradients to an optimizer, and take one pass over the microbatches. A
step that clips or measures them must see the whole batch's. It takes a pass for each of its
differentiations, in which the earlier ones give their totals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
from keras import ops

from keras_dist import compat
from keras_dist.adapters import plain_paths
from keras_dist.backends import backend
from keras_dist.compat.patch import not_for_autograph
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import Policy
from keras_dist.training.microbatches.derivatives import Derivative, assembled
from keras_dist.training.microbatches.layouts import SumLayouts
from keras_dist.training.microbatches.loop import Loop, Outcome, zeros_like
from keras_dist.training.microbatches.runs import Given, RunTrace, Stage, rows_of, run_of, runs_of
from keras_dist.training.stages import Update

_BATCH, _TAG = map(Given._fields.index, ("batch", "tag"))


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
        layouts = SumLayouts(self.model, self.policy)
        stage = Stage(self.model, self.policy, gradients, transform, state, layouts)
        traces = [RunTrace(stage, run, None) for run in runs_of(batch, self.policy)]
        loop = Loop(stage, traces)
        is_in_passes = self._needs_passes(stage, batch, traces[0])
        outcome = self._in_passes(stage, loop, traces) if is_in_passes else loop(traces)
        leaves = [outcome.changed.get(n, x) for n, x in enumerate(keras.tree.flatten(state))]
        deferral = traces[0].deferral
        values = list(map(assembled, deferral.variables, outcome.gradients))
        leaves = deferral.finish(update, leaves, values)
        state = keras.tree.pack_sequence_as(state, leaves)
        logs = self._logs(outcome, state)
        return (logs, *state) if state else logs

    def _needs_passes(self, stage: Stage, batch: Nested, trace: RunTrace) -> bool:
        """Whether the step works on its gradients, in a way that it could on the whole batch's."""
        if not compat.overridden(self.model, "train_step"):
            return False
        found, is_unchanged = trace.derivatives.found, trace.derivatives.is_unchanged
        changed = [n for n, x in enumerate(trace.deferral.values) if not is_unchanged(x)]
        if not trace.run.is_traced:
            return bool(changed) and self._warn("runs eagerly")
        if not trace.call.reads(_TAG, lambda results: results, with_effects=True):
            are_unseen = trace.call.reads(_BATCH, lambda x: [x.gradients[n] for n in changed])
            return are_unseen and self._warn(
                "differentiates inside a function that is compiled, mapped, looped or itself "
                "differentiated, or by something other than its weights"
            )
        larger = run_of(batch, self.policy, 0, 1, min(2 * trace.run.rows, rows_of(batch)))
        zeros = [
            keras.tree.map_structure(zeros_like, x.gradients, none_is_leaf=False) for x in found
        ]
        probe = RunTrace(stage, larger, list(map(Derivative, (x.variables for x in found), zeros)))
        if len(probe.derivatives.found) != len(found):
            return False  # It differentiates each row by itself, which any microbatch can do.
        if probe.call.reads(_BATCH, lambda results: results.finished):
            return self._warn("changes its gradients by something of the batch, such as the loss")
        return True

    def _warn(self, cause: str) -> bool:
        message = (
            f"The train_step of {self.model.name!r} {cause}. So with microbatches="
            f"{self.policy.microbatches} it sees one microbatch's gradients at a time, and the "
            "optimizer gets the mean of what it makes of them. If it clips or normalizes them, "
            "that is not the whole batch's update. Leave such work to the optimizer, as with "
            "global_clipnorm, or pass microbatches=1."
        )
        plain_paths.warn_once(self.model, "microbatches' gradients", message, self.policy)
        return False

    def _in_passes(self, stage: Stage, loop: Loop, plain: Sequence[RunTrace]) -> Outcome:
        first, known = plain[0], list[Derivative]()
        written = first.call.written(
            self.model.non_trainable_variables + self.model.metrics_variables
        )
        before = _copies(written)
        for _ in first.derivatives.found:
            traces = [RunTrace(stage, each.run, list(known)) for each in plain]
            outcome = loop(traces)
            known.append(Derivative(traces[0].variables, outcome.gradients))
            after = _copies(written)
            _assign(written, before)
        last = RunTrace(stage, first.run, known)
        finish = last.call.only(lambda results: results.finished, keeps_writes=True)
        gradients = finish(*last.given(0, loop.totals))
        # Logs or state that depend on the last gradients need one more pass, but no backward one.
        if traces[0].call.reads(_TAG, lambda x: (x.logs, x.changed), with_effects=True):
            _assign(written, before)
            outcome = loop([last, *(RunTrace(stage, each.run, known) for each in plain[1:])])
        else:
            _assign(written, after)
        return outcome._replace(gradients=gradients)

    def _logs(self, outcome: Outcome, state: Nested) -> Nested:
        """A metric's result covers all microbatches by now. Any other value is averaged by rows."""
        if not compat.overridden(self.model, "train_step", "test_step", "compute_metrics"):
            return outcome.logs
        with backend().trainer.metrics_state(self.model, state):
            results = keras.tree.flatten(self.model.get_metrics_result())

        def chosen(own: Tensor, mean: Tensor) -> Tensor:
            alike = (x for x in results if ops.is_tensor(x) and tuple(x.shape) == tuple(own.shape))
            matches = [ops.all(ops.isclose(own, x, rtol=1e-6, atol=0)) for x in alike]
            return ops.where(ops.any(ops.stack(matches)), own, mean) if matches else mean

        return keras.tree.map_structure(chosen, outcome.logs, outcome.mean_logs)


def _copies(variables: Sequence[keras.Variable]) -> list[Tensor]:
    return [ops.copy(variable.value) for variable in variables]


def _assign(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
