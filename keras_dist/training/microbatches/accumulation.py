"""The accumulation stage of a batch that runs in microbatches.

Most steps only hand their gradients to an optimizer, and take one pass over the microbatches. A
step that clips or measures them must see the whole batch's. It takes a pass for each of its
differentiations, in which the earlier ones give their totals, and then its tail runs once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.compat.patch import not_for_autograph
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import Policy
from keras_dist.training.microbatches.derivatives import Derivative, assembled
from keras_dist.training.microbatches.loop import Loop, Outcome
from keras_dist.training.microbatches.runs import Results, RunTrace
from keras_dist.training.microbatches.stage import Stage
from keras_dist.training.microbatches.tail import Effects, tail_of
from keras_dist.training.stages import Update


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
        stage = Stage(self.model, self.policy, gradients, transform, state, batch)
        traces = [RunTrace(stage, run, None) for run in stage.runs()]
        tail = tail_of(stage, traces[0])
        outcome = _in_passes(stage, traces, tail) if tail else Loop(stage, traces, ())(traces)
        leaves = [outcome.changed.get(n, x) for n, x in enumerate(keras.tree.flatten(state))]
        deferral = traces[0].deferral
        values = list(map(assembled, deferral.variables, outcome.gradients))
        leaves = deferral.finish(update, leaves, values)
        state = keras.tree.pack_sequence_as(state, leaves)
        logs = self._logs(outcome, state)
        return (logs, *state) if state else logs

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


def _in_passes(stage: Stage, plain: Sequence[RunTrace], tail: Effects) -> Outcome:
    loop, known, outcomes = Loop(stage, plain, tail.places), list[Derivative](), []
    written = plain[0].call.written(stage.variables)
    written -= set(range(len(stage.model.trainable_variables)))
    restore_start = _snapshot(stage, written)
    for _ in plain[0].derivatives.found:
        restore_start()
        traces = [RunTrace(stage, each.run, list(known)) for each in plain]
        outcomes.append(loop(traces))
        known.append(Derivative(traces[0].variables, outcomes[-1].gradients))
    restore_end = _snapshot(stage, written - tail.places)
    restore_start()

    def pick(results: Results) -> Nested:
        logs = keras.tree.flatten(results.logs)
        changed = {n: x for n, x in results.changed.items() if n in tail.places}
        return results.finished, changed, {n: logs[n] for n in tail.logs}

    last = RunTrace(stage, plain[0].run, known, is_tail=True)
    run_tail = last.call.only(pick, writes=[stage.variables[n] for n in tail.places])
    gradients, changed, own_logs = run_tail(*last.given(0, loop.totals))
    restore_end()

    def merged(logs: Nested) -> Nested:
        leaves = [own_logs.get(n, x) for n, x in enumerate(keras.tree.flatten(logs))]
        return keras.tree.pack_sequence_as(logs, leaves)

    _, looped, *logs = outcomes[-1]
    return Outcome(gradients, looped | changed, *map(merged, logs))


def _snapshot(stage: Stage, places: set[int]) -> Callable[[], None]:
    """Returns a function that gives these variables their present values back."""
    values = {place: ops.copy(stage.variables[place].value) for place in sorted(places)}

    def restore() -> None:
        for place, value in values.items():
            stage.variables[place].assign(value)

    return restore
