"""Printing with rich, to a terminal, a notebook or a file."""

from rich.console import Console, RenderableType
from rich.text import Text

_WIDE_ENOUGH = 10_000


def plain(text: object, style: str = "") -> Text:
    """Users' names stay text: brackets are not markup, and control characters are spelled out."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
    return Text(shown, style=style)


def show(*parts: RenderableType) -> None:
    console = Console(highlight=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = _WIDE_ENOUGH  # In a file, keys stay in one piece for searching.
    for part in parts:
        console.print(part)
