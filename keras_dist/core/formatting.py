"""Sizes, times and tables as text."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def printable(text: object) -> str:
    """Returns text with control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def bullet_list(lines: Sequence[str], limit: int = 12) -> str:
    shown = [f"\n  - {line}" for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"\n  - and {len(lines) - limit} more")
    return "".join(shown) + "\n"


def text_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
