"""Keras's own files, written whole or not at all, by one process, one variable at a time."""

import contextlib
import io
import math
import os
import tempfile
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import is_first_process, is_spread, spans_processes
from keras_dist.backends.scopes import is_dry_run, is_stand_in, using
from keras_dist.checkpoint import h5_files, orbax
from keras_dist.checkpoint.staging import staged
from keras_dist.cluster import meetings
from keras_dist.cluster.meetings import checksum
from keras_dist.core.errors import ProcessError
from keras_dist.core.scoped import Scoped
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model import preparation
from keras_dist.model.allocation import only_checking
from keras_dist.model.inventory import every_variable
from keras_dist.model.policy import Policy, policy_of
from keras_dist.sharding.tensor_layout import placement_of

_only_gathering = Scoped(False)
"""In a process that takes part in the gathers of a save, and writes no values."""
_writer: Scoped[h5_files.Writer | None] = Scoped(None)
_saves: Counter[str] = Counter()
_files = compat.files_module


def _policy(model: keras.Model) -> Policy | None:
    return next(filter(None, map(policy_of, getattr(model, "weights", ()))), None)


def may_buffer(original: Function, model: keras.Model) -> bool:
    """If so, Keras builds or reads the whole file in memory."""
    return _policy(model) is None and original(model)


def store_in_h5(original: Function, store: compat.H5Store, key: str, value: Tensor) -> None:
    original(store, key, np.asarray(value).dtype.type(0) if _only_gathering.get() else value)
    if writer := _writer.get():
        writer.check()


def open_h5(
    original: Function, store: compat.H5Store, path: Any, mode: str | None = None
) -> Nested:
    writer = _writer.get()
    is_new = (mode or store.mode) == "w" and not store.archive
    return writer.create(path) if writer and is_new else original(store, path, mode)


def save(
    original: Function,
    model: keras.Model,
    filepath: str | os.PathLike[str],
    *args: object,
    **kwargs: object,
) -> Nested:
    policy = _policy(model)
    if policy is None:
        return original(model, filepath, *args, **kwargs)
    if any(is_stand_in(weight) for weight in model.weights):
        raise ValueError("A model of a dry run has no values to save.")
    preparation.sync(model)
    if not isinstance(filepath, str | os.PathLike) or isinstance(filepath, io.IOBase):
        return original(model, filepath, *args, **kwargs)
    path = os.fspath(filepath)

    def write() -> None:
        is_legacy = original.__name__ == "save_model_to_hdf5"
        if is_legacy and not _files.is_remote_path(path):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)  # As Keras does.
        with staged(path) as target, h5_files.writing() as writer, _writer.set(writer):
            original(model, writer.create(target) if is_legacy else target, *args, **kwargs)

    if not spans_processes(policy.abstract_mesh):
        return write()
    if not any(is_spread(placement_of(variable)) for variable in every_variable(model)):
        return _write_alone(path, write)
    with meetings.together(f"saving {os.path.basename(path)!r}"):
        if is_first_process():
            return write()
        # The others take part in the same gathers.
        with tempfile.TemporaryDirectory() as folder, _only_gathering.set(True):
            return original(model, os.path.join(folder, os.path.basename(path)), *args, **kwargs)


def _write_alone(path: str, write: Callable[[], None]) -> None:
    """The first process has every shard, so it needs no other. Those that ask too wait for it."""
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


def load(
    original: Function,
    model: keras.Model,
    filepath: str | os.PathLike[str],
    *args: object,
    **kwargs: object,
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
        # The whole file is read once to no effect, so that a fault in it changes nothing.
        with meetings.together_on(policy.abstract_mesh, "checking a file of weights"):
            local = stack.enter_context(_weights_file(path))
            with only_checking.set(True), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                original(model, local, *args, **kwargs)
        return original(model, local, *args, **kwargs)


@contextlib.contextmanager
def _weights_file(path: str) -> Iterator[str]:
    """Fetches or unzips once what is to be read twice."""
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
