"""Stops all processes at the same step when one sets `stop_training` or a similar flag."""

import keras

from keras_dist import compat
from keras_dist.cluster import calls, meetings
from keras_dist.core.types import Function

FLAG_READ_AFTER = {
    "on_train_batch_end": "stop_training",
    "on_epoch_end": "stop_training",
    "on_test_batch_end": "stop_evaluating",
    "on_predict_batch_end": "stop_predicting",
}


def agree_on_stop(
    original: Function, callbacks: keras.callbacks.CallbackList, /, *args: object, **kwargs: object
) -> None:
    call, flag = calls.current.get(), FLAG_READ_AFTER[original.__name__]
    is_joint = call is not None and call.is_joint and not call.is_in_callbacks
    if call is None or not is_joint or compat.model_of(callbacks) not in (None, call.model):
        return original(callbacks, *args, **kwargs)
    call.is_in_callbacks = True
    try:
        original(callbacks, *args, **kwargs)
    finally:
        call.is_in_callbacks = False
    own = bool(getattr(call.model, flag, False)) or flag in call.late_stops
    agreed = any(meetings.exchange(f"{original.__name__}()", own, meetings.long_timeout()))
    if getattr(call.model, flag, False) and not agreed:  # A thread or a signal has just set it.
        call.late_stops.add(flag)
    return setattr(call.model, flag, agreed)
