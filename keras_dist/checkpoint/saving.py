"""Keras's own files, written whole or not at all, by one process, one variable at a time."""

import contextlib
import contextvars
import io
import math
import os
import tempfile
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend, cluster
from keras_dist.compat.patching import Hooks
from keras_dist.hooks import h5_files, orbax
from keras_dist.model.allocation import only_checking
from keras_dist.layout import placing
from keras_dist.layout.dry import is_dry_run, is_stand_in
from keras_dist.model.inventory import every_variable
from keras_dist.model.policy import Policy, using
from keras_dist.cluster.startup import checksum
from keras_dist.model.records import policy_of
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.specs import sharded_weights
from keras_dist.core.files.atomic_write import replacing

_discarding: contextvars.ContextVar[bool] = contextvars.ContextVar("discarding", default=False)
_writer: contextvars.ContextVar[h5_files.Writer | None] = contextvars.ContextVar(
    "writer", default=None
)
_saves: Counter[str] = Counter()
_files = compat.files_module


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.saving_module, "save_model", _save)
    hooks.wrap(compat.saving_module, "save_weights_only", _save)
    hooks.wrap(compat.legacy_saving_module, "save_model_to_hdf5", _save)
    hooks.wrap(compat.saving_module, "is_memory_sufficient", _may_buffer)
    hooks.wrap(compat.saving_module.H5IOStore, "__setitem__", _store)
    hooks.wrap(compat.saving_module.H5IOStore, "_get_h5_file", _open_h5)
    for owner in (compat.saving_api_module, keras.saving):
        hooks.wrap(owner, "load_weights", _load)


def _policy(model: Any) -> Policy | None:
    return next(filter(None, map(policy_of, getattr(model, "weights", ()))), None)


def _may_buffer(original: Callable[..., bool], model: Any) -> bool:
    """If so, Keras builds or reads the whole file in memory."""
    return _policy(model) is None and original(model)


def _store(original: Callable[..., None], store: Any, key: str, value: Any) -> None:
    original(store, key, np.asarray(value).dtype.type(0) if _discarding.get() else value)
    if writer := _writer.get():
        writer.check()


def _open_h5(original: Callable[..., Any], store: Any, path: Any, mode: str | None = None) -> Any:
    writer = _writer.get()
    is_new = (mode or store.mode) == "w" and not store.archive
    return writer.create(path) if writer and is_new else original(store, path, mode)


def _save(
    original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    policy = _policy(model)
    if policy is None:
        return original(model, filepath, *args, **kwargs)
    if any(is_stand_in(weight) for weight in model.weights):
        raise ValueError("A model of a dry run has no values to save.")
    placing.sync(model)
    if not isinstance(filepath, str | os.PathLike) or isinstance(filepath, io.IOBase):
        return original(model, filepath, *args, **kwargs)
    path = os.fspath(filepath)

    def write() -> None:
        is_legacy = original.__name__ == "save_model_to_hdf5"
        if is_legacy and not _files.is_remote_path(path):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)  # As Keras does.
        with staged(path) as target, h5_files.writing() as writer:
            token = _writer.set(writer)
            try:
                original(model, writer.create(target) if is_legacy else target, *args, **kwargs)
            finally:
                _writer.reset(token)

    if not cluster.spans_processes(policy.grid):
        return write()
    if not any(cluster.is_spread(placement_of(variable)) for variable in every_variable(model)):
        return _write_alone(path, write)
    with cluster.together(f"saving {os.path.basename(path)!r}"):
        if cluster.is_first_process():
            return write()
        # The others take part in the same gathers.
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            stack.callback(_discarding.reset, _discarding.set(True))
            return original(model, os.path.join(folder, os.path.basename(path)), *args, **kwargs)


def _write_alone(path: str, write: Callable[[], None]) -> None:
    """The first process has every shard, so it needs no other. Those that ask too wait for it."""
    # A folder's name may hold the time, and some saves are made by the first process only.
    occasion = f"saved/{cluster.state.meetings}/{checksum(os.path.basename(path))}"
    _saves[occasion] += 1
    store, label = backend().processes, f"saving {path!r}"
    key = f"{occasion}/{_saves[occasion]}"
    if not cluster.is_first_process():
        cluster.wait_for(f"{key}/begun", 0, label, cluster.timeout())
        if (outcome := cluster.wait_for(f"{key}/ended", 0, label, math.inf)) != "written":
            raise cluster.ProcessError(f"Process 0 failed during {label}: {outcome}")
        return
    store.put(f"{key}/begun", "yes")
    try:
        write()
    except Exception as error:
        store.put(f"{key}/ended", f"{type(error).__name__}: {error}")
        raise
    store.put(f"{key}/ended", "written")


@contextlib.contextmanager
def staged(path: str) -> Iterator[str]:
    """A local path to write to. What is there afterwards takes the place of `path`."""
    if path.startswith("hf://"):
        yield path
    elif not _files.is_remote_path(path):
        if not os.path.splitext(path)[1]:
            os.makedirs(path, exist_ok=True)  # Keras makes the folder of an unzipped model.
        with replacing(path) as target:
            yield str(target)
    else:
        with tempfile.TemporaryDirectory() as folder:
            parent, _, name = path.rpartition("/")
            yield os.path.join(folder, name)
            _upload(Path(folder), parent)


def _upload(folder: Path, parent: str) -> None:
    def publish(file: Path, name: str) -> None:
        _files.copy(str(file), f"{parent}/{name}.writing")
        move(f"{parent}/{name}.writing", f"{parent}/{name}")

    if index := sharded_weights.index_to_replace(folder, lambda n: _files.exists(f"{parent}/{n}")):
        old = _files.listdir(parent)
        sharded_weights.replace_save(index, old, publish, lambda n: _files.remove(f"{parent}/{n}"))
        return
    written = (file for file in folder.rglob("*") if file.is_file())
    finals = {
        file: f"{parent}/{file.relative_to(folder).as_posix()}"
        for file in sorted(written, key=lambda file: file.suffix == ".json")
    }
    for file, final in finals.items():
        _files.makedirs(final.rpartition("/")[0])
        _files.copy(str(file), f"{final}.writing")
    for final in finals.values():
        move(f"{final}.writing", final)


def move(source: str, target: str) -> None:
    if _files.is_remote_path(source):
        _files.gfile.rename(source, target, overwrite=True)
    else:
        os.replace(source, target)


def _load(
    original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    policy = _policy(model)
    if policy is None or is_dry_run():
        return original(model, filepath, *args, **kwargs)
    placing.sync(model)
    path = os.fspath(filepath)
    if compat.saving_api_module.is_orbax_checkpoint(path):
        with using(policy), cluster.together_on(policy.grid, "loading a checkpoint"):
            orbax.build_optimizer_for(model)
            return original(model, path, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        # The whole file is read once to no effect, so that a fault in it changes nothing.
        with cluster.together_on(policy.grid, "checking a file of weights"):
            local = stack.enter_context(_weights_file(path))
            with only_checking(), warnings.catch_warnings():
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
