"""Plans and runs a step under `AutoParallel`, replanning if the compiler runs out of memory."""

from collections.abc import Callable

import keras

from keras_dist.backends import backend
from keras_dist.backends.batches import elements_of
from keras_dist.backends.step_protocol import StepInputs
from keras_dist.core.errors import NoRoomError
from keras_dist.core.types import Nested
from keras_dist.model.records import layer_record
from keras_dist.training.memory import MemoryBudget
from keras_dist.training.step import Step

_PLANS_TRIED = 3
_MARGIN = 0.97


def plan_and_run(
    model: keras.Model,
    make_step: Callable[[], Step],
    budget: MemoryBudget | None,
    inputs: StepInputs,
) -> tuple[Step, Nested]:
    """Returns the step that has run, and its results. `make_step` follows the budget's choice."""
    record, share, refusal = layer_record(model), 1.0, None

    def plan(share: float) -> None:
        def attempt() -> None:
            step, batch = make_step(), max(inputs.batches, key=elements_of)
            with backend().trainer.moving_variables(model, step.kind, inputs.state):
                step.policy.plan_step(model, step.kind, batch, share, step.transform)

        if budget is None:
            return attempt()
        budget.fit_plan(attempt)
        return budget.log()

    for _ in range(_PLANS_TRIED):
        try:
            plan(share)
        except NoRoomError as error:
            if refusal is None or record.plan.predicted.peak_bytes <= error.needed:
                raise refusal or error from None
            plan((error.needed + 1) / record.plan.memory_limit)
        try:
            return (step := make_step()), step(inputs)
        except RuntimeError as error:
            if (refusal := backend().trainer.memory_shortage(error)) is None or not record.plan:
                raise
        # The compiler needs more than was predicted, so the next plan must leave that much.
        share = record.plan.predicted.peak_bytes / record.plan.memory_limit
        share *= _MARGIN * refusal.available / refusal.needed
        message = (
            f"No plan fits: the compiler needs {refusal.needed} bytes per device for the last that "
            f"was tried, and has {refusal.available}. Raise memory_limit, or use a smaller batch, "
            "remat='full' or more devices."
        )
        refusal = NoRoomError(message, refusal.needed, refusal.available)
    raise refusal or NoRoomError("No plan fits.")
