"""How a layout that could not be applied as asked is reported."""

import os
import sys
import warnings
from collections.abc import Sequence

from keras_dist.specs.export import export

_LIBRARY_FOLDERS = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("keras_dist", "keras", "keras_hub", "jax", "tensorflow")
)


@export
class LayoutWarning(UserWarning):
    """The numbers are right, but something is less sharded than was asked for.

    A distribution made with `strict=True` raises `ValueError` instead.
    """


def report(message: str, *, strict: bool = False) -> None:
    """Warns from the user's own line, or raises if `strict`."""
    if strict:
        raise ValueError(f"{message} (This is an error because strict=True.)")
    level, frame = 1, sys._getframe()
    while frame.f_back and any(name in frame.f_code.co_filename for name in _LIBRARY_FOLDERS):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LayoutWarning, stacklevel=level)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def bullet_list(lines: Sequence[str], limit: int = 12) -> str:
    shown = [f"\n  - {line}" for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"\n  - and {len(lines) - limit} more")
    return "".join(shown) + "\n"
