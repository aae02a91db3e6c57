"""Planning before a JAX step function's first call."""

from collections.abc import Callable
from typing import Any

from keras_dist.backends.jax import stand_ins
from keras_dist.backends.jax.tracer import state_variables
from keras_dist.backends.jax.trainer_state import set_state
from keras_dist.backends.batches import elements_of, peek
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.core.errors import NoRoomError, memory_shortage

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
        with layer_record(model).lock:
            if not made or policy.outgrows_plan(model, kind, batch):
                return plan_and_run(state, batch, replay)
            function = made[0]
            if state_was_moved(state):
                _read_variables(model, kind, state)
        return function(state, replay)

    def state_was_moved(state: Any) -> bool:
        """By another thread's plan, since this one has read it."""
        pairs = zip(state[0], model.trainable_variables, strict=True)
        return kind == "predict" and any(placement_of(x) != placement_of(v) for x, v in pairs)

    def plan_and_run(state: Any, batch: Any, replay: Any) -> Any:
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
    set_state(model, None, is_synced=was_synced)


def _plan(model: Any, policy: Policy, kind: str, batch: Any, share: float, state: Any) -> None:
    # Keras's lists would keep every old array alive while the variables move.
    for arrays in state:
        arrays.clear()
    try:
        policy.plan_step(model, kind, batch, share)
    finally:
        _read_variables(model, kind, state)


def _read_variables(model: Any, kind: str, state: Any) -> None:
    with stand_ins.described():
        for arrays, variables in zip(state, state_variables(model, kind), strict=True):
            arrays[:] = [variable.value for variable in variables]
