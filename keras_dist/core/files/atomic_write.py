"""Writing a file so that a crash or a full disk leaves the old one."""

import contextlib
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from keras_dist.specs import sharded_weights

STAGING_PREFIX = ".keras-dist-writing-"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path of the same name in a new folder, whose contents then move beside `path`."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist.")
    on_this_host = f"{STAGING_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"
    _remove_leftovers(target.parent, on_this_host)
    folder = Path(tempfile.mkdtemp(prefix=f"{on_this_host}{os.getpid()}-", dir=target.parent))
    staged = folder / Path(path).name
    try:
        yield staged
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        for file in files:
            _flush(file)

        def final(name: str) -> Path:
            return target if name == staged.name else target.with_name(name)

        def publish(file: Path, name: str) -> None:
            _flush(file)
            _move(file, final(name))

        if index := sharded_weights.index_to_replace(folder, lambda name: final(name).exists()):
            old = os.listdir(target.parent)
            sharded_weights.replace_save(index, old, publish, lambda name: final(name).unlink())
            return
        # An index of other files comes last.
        for file in sorted(files, key=lambda file: file.suffix == ".json"):
            is_inside = file.is_relative_to(staged)
            _move(file, target / file.relative_to(staged) if is_inside else final(file.name))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _flush(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _move(file: Path, final: Path) -> None:
    final.parent.mkdir(parents=True, exist_ok=True)
    if final.is_file():
        shutil.copymode(final, file)
    os.replace(file, final)


def _remove_leftovers(parent: Path, prefix: str) -> None:
    """Of writers that were killed."""
    for folder in parent.glob(f"{prefix}*"):
        process = folder.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(folder, ignore_errors=True)
