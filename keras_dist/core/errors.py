"""Our errors, and the warning for a layout that could not be applied as asked."""

import os
import sys
import warnings

from keras_dist.core.export import export

_LIBRARY_FOLDERS = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("keras_dist", "keras", "keras_hub", "jax", "tensorflow")
)


@export
class LayoutWarning(UserWarning):
    """The numbers are right, but something is less sharded than was asked for.

    A distribution made with `strict=True` raises `ValueError` instead.

    ```python
    import warnings

    warnings.filterwarnings("error", category=keras_dist.LayoutWarning)
    ```
    """


def report(message: str, *, strict: bool = False) -> None:
    """Warns from the user's own line, or raises if `strict`."""
    if strict:
        raise ValueError(f"{message} (This is an error because strict=True.)")
    warnings.warn(message, LayoutWarning, stacklevel=users_stacklevel())


def users_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the user's own line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and any(name in frame.f_code.co_filename for name in _LIBRARY_FOLDERS):
        level, frame = level + 1, frame.f_back
    return level


class NoRoomError(ValueError):
    """A step needs more of a device's memory than there is."""

    def __init__(self, message: str, needed: int = 0, available: int = 0) -> None:
        super().__init__(message)
        self.needed, self.available = needed, available


class ProcessError(RuntimeError):
    """Another process has failed, has left, or does something else."""


class DisagreementError(ProcessError, ValueError):
    """The processes have different models, meshes or data."""


class UnknownSizeError(ValueError):
    """A manual region, the fused loss or long attention is traced with a size left open."""

    raised = 0
    """How often. Keras re-wraps errors, so a trainer cannot know one by its type."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        UnknownSizeError.raised += 1
