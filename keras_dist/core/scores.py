"""How attention's scores are cut, between devices and into tiles."""

import math
from dataclasses import dataclass

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Size

LONG_SCORES: float = 1024 * 1024
"""From this many scores for each head, attention is computed without keeping them."""

_FEWEST_TILES = 8
"""Along each side. A causal mask then leaves 9/16 of them."""
_SHORTEST_SIDE = 64
# An accelerator needs large products to be busy, and a CPU gains from what stays in its cache.
_TILE_SCORES, _TILE_SCORES_ON_CPUS = 2**25, 2**20
_KERNEL_ROWS, _KERNEL_MASK = 128, 2**28
"""A kernel takes at least so many rows at a time, and at most so large a mask."""


def is_long(rows: Size, columns: Size) -> bool:
    return isinstance(rows, int) and isinstance(columns, int) and rows * columns >= LONG_SCORES


@dataclass(frozen=True)
class Tiling:
    mesh: Mesh
    axes: tuple[Axes, Axes, Axes]
    """They split the batch, the heads and the rows. Rows are dealt to the devices in turn."""
    shape: tuple[int, ...]
    """Of the scores: (batch, heads, rows, columns)."""
    padded: tuple[int, ...]
    row_tiles: int
    """On each device."""
    column_tiles: int

    @property
    def local(self) -> tuple[int, ...]:
        """The shape of one device's scores."""
        return self.mesh.shard_shape(self.padded, (*self.axes, ()))


def tiling_for(
    mesh: Mesh,
    axes: tuple[Axes, Axes, Axes],
    shape: tuple[int, ...],
    *,
    on_cpus: bool,
    kernel_rows: int = 0,
) -> Tiling:
    """`kernel_rows` is what a kernel's blocks of rows must be a multiple of, if one is used."""
    for_kernel = kernel_rows > 0
    batch, heads, rows, columns = shape
    if rows < mesh.count(axes[2]) ** 2:
        axes = (*axes[:2], ())
    for_batch, for_heads, for_rows = map(mesh.count, axes)
    own_batch, own_rows = -(-batch // for_batch), -(-rows // for_rows)
    if for_kernel:
        counts = [_kernel_blocks(own_rows, own_batch * columns, is_long(rows, columns)), 1]
    else:
        budget = _TILE_SCORES_ON_CPUS if on_cpus else _TILE_SCORES
        counts = _tile_counts(own_rows, columns, budget // (own_batch * heads // for_heads))
    unit = 1
    if for_kernel and (counts[0] > 1 or for_rows > 1):
        unit = kernel_rows if is_long(rows, columns) else 2
    units = [for_rows * math.lcm(counts[0] * unit, for_rows), math.lcm(counts[1], for_rows)]
    if rows == columns and not for_kernel:  # The diagonal then runs through the tiles' corners.
        units = [math.lcm(*units)] * 2
    padded = (-(-size // unit) * unit for size, unit in zip(shape[2:], units, strict=True))
    return Tiling(mesh, axes, shape, (own_batch * for_batch, heads, *padded), *counts)


def _tile_counts(rows: int, columns: int, budget: int) -> list[int]:
    counts = [_FEWEST_TILES if size >= _FEWEST_TILES else 1 for size in (rows, columns)]
    while True:
        sides = [rows / counts[0], columns / counts[1]]
        if math.prod(sides) <= budget or max(sides) <= _SHORTEST_SIDE:
            return counts
        counts[sides.index(max(sides))] *= 2


def _kernel_blocks(rows: int, mask_per_row: int, is_split: bool) -> int:
    count = 1
    while is_split and rows >= 2 * count * _KERNEL_ROWS:
        if count >= _FEWEST_TILES and rows // count * mask_per_row <= _KERNEL_MASK:
            break
        count *= 2
    return count


def view_step(columns: int, widths: int, block_rows: int) -> int:
    """A kernel that skips nothing is compiled for `widths` lengths of keys, this far apart.

    Under a causal mask, the keys that a block of rows sees then end where a length does.
    """
    step = 2 * -(-columns // (2 * widths))
    return -(-step // block_rows) * block_rows if block_rows < 2 * step else step
