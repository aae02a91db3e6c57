"""The state of a `fit`, `evaluate` or `predict` call, and muting all but the first process."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends.ownership import is_first_process, process_count
from keras_dist.cluster import meetings
from keras_dist.core.types import Function, Nested
from keras_dist.runtime.scoped import Scoped


@dataclass
class Call:
    model: Any
    is_joint: bool
    """Whether several processes make this call together."""
    is_resumable: bool
    """Whether a backup callback will need the position in the data."""
    feeds: list[Any] = field(default_factory=list)
    """The call's data sources, as `Feed`s. The first is the training data."""
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_in_callbacks: bool = False
    late_stops: set[str] = field(default_factory=set)
    """Stop flags that were set too late for the other processes to hear of them in that step."""


current: Scoped[Call | None] = Scoped(None)


def _is_follower() -> bool:
    return bool(meetings.state.joint_calls) and not is_first_process()


def print_once(original: Function, /, *args: object, **kwargs: object) -> None:
    if not _is_follower():
        original(*args, **kwargs)


def make_folder(original: Function, path: Any) -> Nested:
    """Makes a folder, tolerating that another process has made it since Keras checked."""
    with contextlib.suppress(*[FileExistsError] * (process_count() > 1)):
        return original(path)


def init_callback_list(
    original: Function, own: Any, /, callbacks: Nested = None, *args: object, **kwargs: object
) -> None:
    """Discards loggers' output except in process 0. All run them, as they may all-gather."""
    call = current.get()
    for callback in keras.tree.flatten(callbacks) if call and _is_follower() else ():
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.filename = os.devnull
        elif isinstance(callback, keras.callbacks.TensorBoard) and call:
            callback.log_dir = call.cleanup.enter_context(tempfile.TemporaryDirectory())
    original(own, callbacks, *args, **kwargs)
    if meetings.state.joint_calls:
        compat.predict_in_order(own)  # Threads would all-gather outputs in no fixed order.
