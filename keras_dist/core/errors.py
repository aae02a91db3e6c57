"""How a layout that could not be applied as asked is reported."""

import os
import re
import sys
import warnings
from collections.abc import Sequence

from keras_dist.core.export import export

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
    warnings.warn(message, LayoutWarning, stacklevel=users_stacklevel())


def users_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the user's own line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and any(name in frame.f_code.co_filename for name in _LIBRARY_FOLDERS):
        level, frame = level + 1, frame.f_back
    return level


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


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def printable(text: object) -> str:
    """With control characters spelled out, so that a user's names cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def text_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class NoRoomError(ValueError):
    """A step needs more of a device's memory than there is."""

    def __init__(self, message: str, needed: int = 0, available: int = 0) -> None:
        super().__init__(message)
        self.needed, self.available = needed, available


def memory_shortage(error: BaseException) -> NoRoomError | None:
    """The figures in the TPU compiler's refusal of a program that is too large."""
    size = r"(\d+(?:\.\d+)?)([BKMGT])"
    wordings = (
        rf"\({size}\) exceeds available HBM \({size}\)",
        rf"Used {size} of {size} hbm",
        r"Allocation \(size=(\d+)()\) would exceed memory \(size=(\d+)()\).*space=hbm",
    )
    for wording in wordings:
        if match := re.search(wording, str(error)):
            needed, available = (
                int(float(match[i]) * 1024 ** "BKMGT".index(match[i + 1])) for i in (1, 3)
            )
            return NoRoomError(str(error), max(needed, available + 1), available)
    return None
