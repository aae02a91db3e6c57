"""What surrounds one call of `fit`, `evaluate`, `predict` and the like."""

import contextlib
import contextvars
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import cluster
from keras_dist.compat.patching import Hooks
from keras_dist.checkpoint.lora import warn_of_dead_adapters
from keras_dist.model.agreement import check_new_weights, check_same_call
from keras_dist.model.policy import Policy

_MUST_AGREE = (
    "epochs",
    "initial_epoch",
    "steps",
    "steps_per_epoch",
    "validation_freq",
    "max_length",
)


@dataclass
class Call:
    model: Any
    is_joint: bool
    """Whether several processes make it together."""
    is_resumable: bool
    """Whether a backup will ask where the data stands."""
    feeds: list[Any] = field(default_factory=list)
    """The first is the training data."""
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_in_callbacks: bool = False
    late_stops: set[str] = field(default_factory=set)
    """Stop flags that were set too late for the other processes to hear of them in that step."""


current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.io_module, "print_msg", _print_once)
    hooks.wrap(compat.files_module, "makedirs", _make_folder)
    hooks.wrap(keras.callbacks.CallbackList, "__init__", _callback_list)
    hooks.wrap(keras.callbacks.CallbackList, "on_train_begin", _train_begin)


@contextlib.contextmanager
def calling(
    method: Callable[..., Any], model: Any, policy: Policy, args: Any, kwargs: Any
) -> Iterator[None]:
    is_shared = cluster.spans_processes(policy.grid)
    if current.get() is not None and not is_shared:
        yield
        return
    given = inspect.signature(method).bind_partial(model, *args, **kwargs).arguments
    callbacks = keras.tree.flatten(
        getattr(given.get("callbacks"), "callbacks", given.get("callbacks"))
    )
    is_resumable = any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks)
    for callback in callbacks:
        _check_destination(callback)
    call = Call(model, is_shared, is_resumable)
    token = current.set(call)
    with call.cleanup:
        call.cleanup.callback(current.reset, token)
        if is_shared:
            options = {name: given[name] for name in _MUST_AGREE if name in given}
            check_same_call(model, method.__name__, options)
            call.cleanup.enter_context(cluster.joint_call())
        yield
        if is_shared:
            cluster.exchange(f"the end of {method.__name__}()", patience=cluster.long_timeout())
            check_new_weights(model)


def _check_destination(callback: Any) -> None:
    """Otherwise the first save would be the one to find out, hours into the job."""
    path = None
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        path = callback.backup_dir
    elif isinstance(callback, keras.callbacks.ModelCheckpoint):
        path = callback.filepath
    if not compat.files_module.is_remote_path(path) or str(path).startswith("hf://"):
        return
    try:
        compat.files_module.exists(path)
    except Exception as error:
        raise ValueError(
            f"{type(callback).__name__} cannot use {str(path)!r}. Keras reaches such a path "
            "through TensorFlow and its plugin for that file system. Install them, or mount the "
            f"bucket and give a local path. The cause: {error}"
        ) from error


def before_first_step(model: Any) -> None:
    """By now Keras has built a model that came without weights."""
    if cluster.state.joint_calls:
        check_new_weights(model)


def _train_begin(original: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    original(callbacks, *args, **kwargs)
    if call := current.get():  # By now a backup has been restored.
        warn_of_dead_adapters(call.model.trainable_variables)


def _is_follower() -> bool:
    return bool(cluster.state.joint_calls) and not cluster.is_first_process()


def _print_once(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not _is_follower():
        original(*args, **kwargs)


def _make_folder(original: Callable[..., Any], path: Any) -> Any:
    """Another process may make it between Keras's check and this."""
    with contextlib.suppress(*[FileExistsError] * (cluster.process_count() > 1)):
        return original(path)


def _callback_list(
    original: Callable[..., None], own: Any, callbacks: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Every process runs the loggers, which may gather weights, but one keeps what they write."""
    call = current.get()
    for callback in keras.tree.flatten(callbacks) if call and _is_follower() else ():
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.filename = os.devnull
        elif isinstance(callback, keras.callbacks.TensorBoard) and call:
            callback.log_dir = call.cleanup.enter_context(tempfile.TemporaryDirectory())
    original(own, callbacks, *args, **kwargs)
    if cluster.state.joint_calls:
        own._async_predict = False  # Its threads would gather the outputs in no fixed order.
