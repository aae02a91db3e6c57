"""Printing to a terminal, a notebook or a file."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from keras_dist.core.formatting import printable

_WIDE_ENOUGH = 10_000


def plain(text: object, style: str = "") -> Text:
    """Returns text that rich prints literally: no markup, and control characters escaped."""
    return Text(printable(text), style=style)


def show(*parts: RenderableType) -> None:
    console = Console(highlight=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = _WIDE_ENOUGH  # In a file, keys stay in one piece for searching.
    for part in parts:
        console.print(part)


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Redirects stdout to stderr, also for native libraries and child processes."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(output, 1)
        os.close(output)
