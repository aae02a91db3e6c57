"""Saving and loading Keras's own files. One process writes, atomically, a variable at a time."""

import contextlib
import errno
import inspect
import io
import math
import os
import tempfile
import warnings
import weakref
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import is_first_process, is_spread, spans_processes
from keras_dist.backends.scopes import is_dry_run, is_stand_in, using
from keras_dist.checkpoint import h5_files, orbax
from keras_dist.checkpoint.staging import staged, staged_folder
from keras_dist.checkpoint.state import file_state, handling_file
from keras_dist.cluster import meetings
from keras_dist.cluster.meetings import checksum
from keras_dist.core.errors import ProcessError
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import preparation
from keras_dist.model.inventory import every_variable
from keras_dist.model.policy import Policy, policy_of
from keras_dist.sharding.tensor_layout import placement_of

_Stage: TypeAlias = Callable[[str], AbstractContextManager[str]]
_Path: TypeAlias = str | os.PathLike[str]
_archived: weakref.WeakKeyDictionary[Any, keras.Layer] = weakref.WeakKeyDictionary()
"""For each `ExportArchive`, a distributed model that it tracks."""
_saves: Counter[str] = Counter()
_files = compat.files_module


def _policy(model: keras.Model) -> Policy | None:
    return next(filter(None, map(policy_of, getattr(model, "weights", ()))), None)


def may_buffer(original: Function, model: keras.Model) -> bool:
    """Whether Keras may hold a whole file in host memory. It may not for a distributed model."""
    return _policy(model) is None and original(model)


def store_in_h5(original: Function, store: compat.H5Store, key: str, value: Tensor) -> None:
    original(store, key, np.asarray(value).dtype.type(0) if file_state().only_gathers else value)
    if writer := file_state().writer:
        writer.check()


def open_h5(
    original: Function, store: compat.H5Store, path_or_io: Any, mode: str | None = None
) -> Nested:
    writer = file_state().writer
    is_new = (mode or store.mode) == "w" and not store.archive
    return writer.create(path_or_io) if writer and is_new else original(store, path_or_io, mode)


def save(
    original: Function, /, model: keras.Model, filepath: _Path, *args: object, **kwargs: object
) -> Nested:
    is_legacy = original.__name__ == "save_model_to_hdf5"

    def write(path: str) -> Nested:
        writer = file_state().writer
        target = writer.create(path) if is_legacy and writer else path
        return original(model, target, *args, **kwargs)

    return _save(model, filepath, write, _with_its_folder if is_legacy else staged)


def save_file(original: Function, model: Any, /, *args: object, **kwargs: object) -> Nested:
    """Wraps a model's save method whose first argument is a file."""
    return _save_by(original, model, model, staged, args, kwargs)


def save_into_folder(original: Function, model: Any, /, *args: object, **kwargs: object) -> Nested:
    """Wraps a model's save method whose first argument is a folder."""
    return _save_by(original, model, model, staged_folder, args, kwargs)


def export(original: Function, model: keras.Model, /, *args: object, **kwargs: object) -> Nested:
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    is_folder = given.get("format", "tf_saved_model") == "tf_saved_model"
    return _save_by(original, model, model, staged_folder if is_folder else staged, args, kwargs)


def track(original: Function, archive: Any, /, resource: Any) -> None:
    original(archive, resource)
    if _policy(resource):
        _archived[archive] = resource


def write_archive(original: Function, archive: Any, /, *args: object, **kwargs: object) -> Nested:
    return _save_by(original, archive, _archived.get(archive), staged_folder, args, kwargs)


def print_final_path(original: Function, /, message: object, line_break: bool = True) -> None:
    names = file_state().staged_as  # Keras would print the staging path.
    original(str(message).replace(*names) if names else message, line_break)


def _save_by(
    method: Function, owner: object, model: Any, stage: _Stage, args: Nested, kwargs: Nested
) -> Nested:
    bound = inspect.signature(method).bind(owner, *args, **kwargs)
    name = list(bound.arguments)[1]

    def write(path: str) -> Nested:
        bound.arguments[name] = path
        return method(*bound.args, **bound.kwargs)

    return _save(model, bound.arguments[name], write, stage)


def _with_its_folder(path: str) -> AbstractContextManager[str]:
    if not _files.is_remote_path(path):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)  # As Keras does.
    return staged(path)


def _save(model: Any, filepath: Any, write_to: Callable[[Any], Nested], stage: _Stage) -> Nested:
    policy, is_inside_a_save = _policy(model), file_state().writer or file_state().only_gathers
    if policy is None or is_inside_a_save:
        return write_to(filepath)
    if any(is_stand_in(weight) for weight in model.weights):
        raise ValueError("A model of a dry run has no values to save.")
    preparation.sync(model)
    if not isinstance(filepath, str | os.PathLike) or isinstance(filepath, io.IOBase):
        return write_to(filepath)
    path = os.fspath(filepath)

    def write() -> None:
        with (
            _full_disk_as_os_error(path),
            stage(path) as target,
            h5_files.writing() as writer,
            handling_file(writer=writer, staged_as=(target, path)),
        ):
            write_to(target)

    if not spans_processes(policy.abstract_mesh):
        return write()
    if not any(is_spread(placement_of(variable)) for variable in every_variable(model)):
        return _write_alone(path, write)
    with meetings.together(f"saving {os.path.basename(path)!r}"):
        if is_first_process():
            return write()
        # The others take part in the same all-gathers.
        with tempfile.TemporaryDirectory() as folder, handling_file(only_gathers=True):
            return write_to(os.path.join(folder, os.path.basename(path)))


@contextlib.contextmanager
def _full_disk_as_os_error(path: str) -> Iterator[None]:
    """Turns TensorFlow's and safetensors' own errors for a full disk into `OSError`."""
    try:
        yield
    except Exception as error:
        codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        code = next((x for x in codes if os.strerror(x) in str(error)), None)
        if code is None or isinstance(error, OSError):
            raise
        raise OSError(code, os.strerror(code), path) from error


def _write_alone(path: str, write: Callable[[], None]) -> None:
    """Writes from the first process, which holds every shard. Other callers wait for it."""
    # A folder's name may hold the time, and some saves are made by the first process only.
    occasion = f"saved/{meetings.state.meetings}/{checksum(os.path.basename(path))}"
    _saves[occasion] += 1
    store, label = backend().processes, f"saving {path!r}"
    key = f"{occasion}/{_saves[occasion]}"
    if not is_first_process():
        meetings.wait_for(f"{key}/begun", 0, label, meetings.timeout())
        if (outcome := meetings.wait_for(f"{key}/ended", 0, label, math.inf)) != "written":
            raise ProcessError(f"Process 0 failed during {label}: {outcome}")
        return
    store.put(f"{key}/begun", "yes")
    try:
        write()
    except Exception as error:
        store.put(f"{key}/ended", f"{type(error).__name__}: {error}")
        raise
    store.put(f"{key}/ended", "written")


def check_shape(original: Function, variable: keras.Variable, value: Tensor) -> Nested:
    fits = file_state().only_checks and tuple(np.shape(value)) == tuple(variable.shape)
    return value if fits else original(variable, value)


def load(
    original: Function, /, model: keras.Model, filepath: _Path, *args: object, **kwargs: object
) -> Nested:
    policy = _policy(model)
    if policy is None or is_dry_run():
        return original(model, filepath, *args, **kwargs)
    preparation.sync(model)
    path = os.fspath(filepath)
    if compat.saving_api_module.is_orbax_checkpoint(path):
        with using(policy), meetings.together_on(policy.abstract_mesh, "loading a checkpoint"):
            orbax.build_optimizer_for(model)
            return original(model, path, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        # A first pass only checks the file, so that a damaged one leaves the model unchanged.
        with meetings.together_on(policy.abstract_mesh, "checking a file of weights"):
            local = stack.enter_context(_weights_file(path))
            with handling_file(only_checks=True), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                original(model, local, *args, **kwargs)
        return original(model, local, *args, **kwargs)


@contextlib.contextmanager
def _weights_file(path: str) -> Iterator[str]:
    """Yields a local path to the weights, so that reading twice downloads or unzips only once."""
    with tempfile.TemporaryDirectory() as folder:
        if _files.is_remote_path(path) and path.endswith((".keras", ".h5")):
            remote, path = path, os.path.join(folder, path.rpartition("/")[2])
            _files.copy(remote, path)
        if path.endswith(".keras"):
            try:
                with zipfile.ZipFile(path) as archive:
                    member = archive.getinfo("model.weights.h5")
                    # Keras guards against a member that would unpack to a huge size.
                    if member.compress_type == zipfile.ZIP_STORED:
                        path = archive.extract(member, os.path.join(folder, "unzipped"))
            except (zipfile.BadZipFile, KeyError) as error:
                raise ValueError(f"{path!r} is truncated, or no Keras file: {error}") from None
        yield path
