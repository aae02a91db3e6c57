"""Writing HDF5 files on a disk that may fill up.

The HDF5 library may crash the process after a failed write, which would lose the weights. So the
error is hidden from the library, and raised once it has returned.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

from keras_dist.core.types import Nested


class _QuietFile(io.FileIO):
    failure: OSError | None = None

    def write(self, data: Nested) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        while rest and not self.failure:
            rest = rest[self._quietly(super().write, rest) :]
        return length

    def truncate(self, size: int | None = None) -> int:
        return self._quietly(super().truncate, size)

    def _quietly(self, action: Callable[[Any], Any], argument: Any) -> int:
        try:
            return action(argument)
        except OSError as error:
            self.failure = self.failure or error.with_traceback(None)
            return 0


class Writer:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._files: list[_QuietFile] = []

    def create(self, path: Any) -> Any:
        import h5py  # noqa: PLC0415

        self._files.append(file := self._cleanup.enter_context(_QuietFile(path, "w+")))
        opened = h5py.File(os.fspath(path), "w", driver="fileobj", fileobj=file)
        return self._cleanup.enter_context(opened)

    def check(self) -> None:
        for file in self._files:
            if file.failure:
                raise file.failure


@contextlib.contextmanager
def writing() -> Iterator[Writer]:
    """Yields a `Writer`. On exit, closes its files and raises any write error that it hid."""
    with contextlib.ExitStack() as cleanup:
        yield (writer := Writer(cleanup))
    writer.check()
