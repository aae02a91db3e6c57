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

STAGING_PREFIX = ".keras-dist-writing-"


@contextlib.contextmanager
def staging(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path of the same name in a temporary folder beside `path`."""
    parent = Path(os.path.realpath(path)).parent
    if not parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist.")
    on_this_host = f"{STAGING_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"
    _remove_leftovers(parent, on_this_host)
    folder = Path(tempfile.mkdtemp(prefix=f"{on_this_host}{os.getpid()}-", dir=parent))
    try:
        yield folder / Path(path).name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write one file to. On success, that file replaces `path`."""
    with staging(path) as staged:
        yield staged
        flush(staged)
        move_into_place(staged, Path(os.path.realpath(path)))


def flush(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def move_into_place(file: Path, final: Path) -> None:
    final.parent.mkdir(parents=True, exist_ok=True)
    if final.is_file():
        shutil.copymode(final, file)
    os.replace(file, final)


def _remove_leftovers(parent: Path, prefix: str) -> None:
    """Removes the staging folders of killed processes."""
    for folder in parent.glob(f"{prefix}*"):
        process = folder.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(folder, ignore_errors=True)
