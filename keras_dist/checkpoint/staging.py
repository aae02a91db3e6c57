"""Writing Keras's files, local or remote, so that the old or the new save always loads."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_dist import compat
from keras_dist.checkpoint import sharded_weights
from keras_dist.checkpoint.sharded_weights import Destination
from keras_dist.runtime.atomic_write import flush, move_into_place, staging

_files = compat.files_module
_DESCRIPTIONS = (".json", ".pb")
"""The suffixes of files that refer to other files, and so are moved into place last."""
_NO_FILE = ".keras-dist-folder"


@contextlib.contextmanager
def staged(path: str) -> Iterator[str]:
    """Yields a local path to write to. On success, what was written replaces `path`."""
    if path.startswith("hf://"):
        yield path
    elif not _files.is_remote_path(path):
        if not os.path.splitext(path)[1]:
            os.makedirs(path, exist_ok=True)  # Keras makes the folder of an unzipped model.
        with staging(path) as target:
            yield str(target)
            _publish(target, Path(os.path.realpath(path)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            parent, _, name = path.rpartition("/")
            yield os.path.join(folder, name)
            _upload(Path(folder), parent)


@contextlib.contextmanager
def staged_folder(path: str) -> Iterator[str]:
    """Yields a local folder to write to. On success, its files join or replace those in `path`."""
    if _files.is_remote_path(path):
        with staged(path.rstrip("/")) as target:
            yield target
        return
    os.makedirs(path, exist_ok=True)
    # Stage inside `path`, since it may be a mount, or the only folder that the user can write to.
    with staging(Path(path, _NO_FILE)) as unused:
        yield str(unused.parent)
        _publish(unused, Path(os.path.realpath(path), _NO_FILE))


def _upload(folder: Path, parent: str) -> None:
    def publish(file: Path, name: str) -> None:
        _files.copy(str(file), f"{parent}/{name}.writing")
        move(f"{parent}/{name}.writing", f"{parent}/{name}")

    def read(name: str) -> bytes:
        with _files.File(f"{parent}/{name}", "rb") as file:
            return file.read()

    if index := sharded_weights.staged_index(folder):
        _files.makedirs(parent)
        names = set(_files.listdir(parent))
        to = Destination(names, read, publish, lambda name: _files.remove(f"{parent}/{name}"))
        sharded_weights.publish_save(index, to)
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


def _publish(staged: Path, target: Path) -> None:
    """Moves `staged` to `target`, and the files written beside it into `target`'s folder."""
    files = sorted(file for file in staged.parent.rglob("*") if file.is_file())
    for file in files:
        flush(file)

    def final(name: str) -> Path:
        return target if name == staged.name else target.with_name(name)

    def publish(file: Path, name: str) -> None:
        flush(file)
        move_into_place(file, final(name))

    if index := sharded_weights.staged_index(staged.parent):
        names = {*os.listdir(target.parent), *[staged.name] * target.exists()}
        to = Destination(
            names, lambda name: final(name).read_bytes(), publish, lambda name: final(name).unlink()
        )
        files = [x for x in files if x != index and not sharded_weights.is_shard_of(index, x)]
        sharded_weights.publish_save(index, to)

    def place_of(file: Path) -> Path:
        first, *rest = file.relative_to(staged.parent).parts
        return final(first).joinpath(*rest)

    for folder in (x for x in staged.parent.rglob("*") if x.is_dir()):  # Some are empty.
        place_of(folder).mkdir(parents=True, exist_ok=True)
    for file in sorted(files, key=lambda file: file.suffix in _DESCRIPTIONS):
        move_into_place(file, place_of(file))


def check_destination(callback: keras.callbacks.Callback) -> None:
    """Raises if a callback's remote path is unreachable, rather than hours later at a save."""
    path = None
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        path = callback.backup_dir
    elif isinstance(callback, keras.callbacks.ModelCheckpoint):
        path = callback.filepath
    if not _files.is_remote_path(path) or str(path).startswith("hf://"):
        return
    try:
        _files.exists(path)
    except Exception as error:
        raise ValueError(
            f"{type(callback).__name__} cannot use {str(path)!r}. Keras reaches such a path "
            "through TensorFlow and its plugin for that file system. Install them, or mount the "
            f"bucket and give a local path. The cause: {error}"
        ) from error
