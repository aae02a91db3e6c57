"""What the patches of Keras's saving code share while one file is written or read."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from keras_dist.checkpoint.h5_files import Writer
from keras_dist.runtime.scoped import Scoped


class FileState(NamedTuple):
    writer: Writer | None = None
    staged_as: tuple[str, str] | None = None
    """The staging path that is being written, and the final path that the user gave."""
    only_gathers: bool = False
    """Whether this process only takes part in the all-gathers of a save, and writes no values."""
    only_checks: bool = False
    """Whether assigning to a variable only checks the shape, as in the first pass of a load."""
    is_orbax: bool = False
    stored: set[int] | None = None
    """While a backup is saved or loaded, the ids of the variables that Keras wrote unchanged."""


_current = Scoped(FileState())
file_state = _current.get


def handling_file(**changes: Any) -> AbstractContextManager[None]:
    return _current.set(_current.get()._replace(**changes))
