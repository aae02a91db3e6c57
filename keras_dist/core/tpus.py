"""The names of TPU slices, and the grids of chips behind them."""

import math
import re
from dataclasses import dataclass

# The names of v4 and v5p slices count cores, of which a chip has two.
_CORES_PER_CHIP = {"v4": 2, "v5p": 2, "v5e": 1, "v6e": 1}
_LARGEST = {"v4": 4096, "v5p": 4096, "v5e": 256, "v6e": 256}


@dataclass(frozen=True)
class Topology:
    chip: str
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        chip = "v5litepod" if self.chip == "v5e" else self.chip
        return f"{chip}-{math.prod(self.sizes) * _CORES_PER_CHIP[self.chip]}"


def parse_topology(name: object) -> Topology:
    """Parses a slice's name such as "v5e-8", or a grid of chips such as "v4:2x2x4"."""
    text = name.lower().replace("v5litepod", "v5e") if isinstance(name, str) else ""
    match = re.fullmatch(r"(v4|v5p|v5e|v6e)(?:-(\d{1,5})|:(\d{1,3}(?:x\d{1,3}){1,2}))", text)
    if match is None:
        raise ValueError(
            f"{name!r} is not a TPU topology. Name a slice, as in 'v4-8', 'v5e-256', 'v5p-128' or "
            "'v6e-16', or a grid of chips, as in 'v4:2x2x4'."
        )
    chip, grids = match[1], _grids(match[1])
    if match[3]:
        sizes = tuple(map(int, match[3].split("x")))
        if len(sizes) != len(grids[0]) or 0 in sizes:
            raise ValueError(f"{name!r} needs {len(grids[0])} positive sizes for a {chip} slice.")
        return Topology(chip, sizes)
    by_count = {math.prod(sizes) * _CORES_PER_CHIP[chip]: sizes for sizes in grids}
    if int(match[2]) not in by_count:
        raise ValueError(
            f"There is no slice {name!r}. The sizes of {chip} are {list(by_count)}; for another, "
            f"give its grid of chips, as in '{chip}:{'x'.join(map(str, grids[2]))}'."
        )
    return Topology(chip, by_count[int(match[2])])


def _grids(chip: str) -> list[tuple[int, ...]]:
    """Returns the grids of a chip's slices. Each doubles the previous one's last shortest side."""
    flat = _CORES_PER_CHIP[chip] == 1
    grids: list[tuple[int, ...]] = [(1, 1), (2, 2)] if flat else [(2, 2, 1)]
    while math.prod(grids[-1]) < _LARGEST[chip]:
        sizes = list(grids[-1])
        sizes[len(sizes) - 1 - sizes[::-1].index(min(sizes))] *= 2
        grids.append(tuple(sizes))
    return grids
