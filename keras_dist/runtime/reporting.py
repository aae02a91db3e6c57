"""Warnings that point to the user's own line of code."""

import os
import sys
import warnings

from keras_dist.core.errors import LayoutWarning

_LIBRARY_FOLDERS = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("keras_dist", "keras", "keras_hub", "jax", "tensorflow")
)


def report(message: str, *, strict: bool = False) -> None:
    """Issues a `LayoutWarning` at the user's own line, or raises `ValueError` if `strict`."""
    if strict:
        raise ValueError(f"{message} (This is an error because strict=True.)")
    warnings.warn(message, LayoutWarning, stacklevel=users_stacklevel())


def users_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the user's own line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and any(name in frame.f_code.co_filename for name in _LIBRARY_FOLDERS):
        level, frame = level + 1, frame.f_back
    return level
