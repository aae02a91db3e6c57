"""When one process sets `stop_training` or its like, all stop at the same step."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import cluster
from keras_dist.compat.patching import Hooks
from keras_dist.hooks import calls

_FLAG_READ_AFTER = {
    "on_train_batch_end": "stop_training",
    "on_epoch_end": "stop_training",
    "on_test_batch_end": "stop_evaluating",
    "on_predict_batch_end": "stop_predicting",
}


def register(hooks: Hooks) -> None:
    for event, flag in _FLAG_READ_AFTER.items():
        hooks.wrap(keras.callbacks.CallbackList, event, functools.partial(_agreeing_on, flag))


def _agreeing_on(
    flag: str, original: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any
) -> None:
    call = calls.current.get()
    is_joint = call is not None and call.is_joint and not call.is_in_callbacks
    if call is None or not is_joint or compat.model_of(callbacks) not in (None, call.model):
        return original(callbacks, *args, **kwargs)
    call.is_in_callbacks = True
    try:
        original(callbacks, *args, **kwargs)
    finally:
        call.is_in_callbacks = False
    own = bool(getattr(call.model, flag, False)) or flag in call.late_stops
    agreed = any(cluster.exchange(f"{original.__name__}()", own, cluster.long_timeout()))
    if getattr(call.model, flag, False) and not agreed:  # A thread or a signal has just set it.
        call.late_stops.add(flag)
    return setattr(call.model, flag, agreed)
