"""Planning before a JAX step function's first call."""

from collections.abc import Callable
from typing import Any

from keras_dist.backends.jax import stand_ins
from keras_dist.backends.jax.tracing import state_variables
from keras_dist.hooks.peeking import elements_of, peek
from keras_dist.layout.policy import Policy
from keras_dist.layout.records import layer_record
from keras_dist.specs.problems import NoRoomError, memory_shortage

_ATTEMPTS = 3
_MARGIN = 0.97


def planning_first(
    model: Any, policy: Policy, kind: str, make: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """`make` gives Keras's function for the layouts that the variables have at that time."""
    made: list[Callable[..., Any]] = []

    def run(state: Any, iterator: Any) -> Any:
        batches, replay = peek(model, iterator)
        batch = max(batches, key=elements_of)
        if made and not policy.outgrows_plan(model, kind, batch):
            return made[0](state, replay)
        made.clear()
        _store_state(model)
        share, refusal = 1.0, None
        for _ in range(_ATTEMPTS):
            try:
                _plan(model, policy, kind, batch, share, state)
            except NoRoomError as error:
                plan = layer_record(model).plan
                if refusal is None or plan.predicted.peak_bytes <= error.needed:
                    raise refusal or error from None
                _plan(model, policy, kind, batch, (error.needed + 1) / plan.memory_limit, state)
            made[:] = [make()]
            try:
                return made[0](state, replay.again())
            except RuntimeError as error:
                if (refusal := memory_shortage(error)) is None or not layer_record(model).plan:
                    raise
            # The compiler needs more than was predicted, so the next plan must leave that much.
            made.clear()
            plan = layer_record(model).plan
            share = plan.predicted.peak_bytes / plan.memory_limit
            share *= _MARGIN * refusal.available / refusal.needed
            refusal = NoRoomError(
                f"No plan fits: the compiler needs {refusal.needed} bytes per device for the last "
                f"that was tried, and has {refusal.available}. Raise memory_limit, or use a "
                "smaller batch, keras.RematScope or more devices.",
                refusal.needed,
                refusal.available,
            )
        raise refusal or NoRoomError("No plan fits.")

    return run


def _store_state(model: Any) -> None:
    """In the middle of a call, the variables lag behind the state that the steps pass on."""
    was_synced = model._jax_state_synced
    model.jax_state_sync()
    vars(model).update(_jax_state=None, _jax_state_synced=was_synced)


def _plan(model: Any, policy: Policy, kind: str, batch: Any, share: float, state: Any) -> None:
    # Keras's lists would keep every old array alive while the variables move.
    for arrays in state:
        arrays.clear()
    try:
        policy.plan_step(model, kind, batch, share)
    finally:
        with stand_ins.described():
            for arrays, variables in zip(state, state_variables(model, kind), strict=True):
                arrays += [variable.value for variable in variables]
