"""How attention's score matrix is sharded over devices and cut into tiles."""

import math
from dataclasses import dataclass

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Size

LONG_SCORES: float = 1024 * 1024
"""The scores per head from which attention runs without storing its score matrix."""

_FEWEST_TILES = 8
"""The fewest tiles along each side. A causal mask then leaves 9/16 of them to compute."""
_SHORTEST_SIDE = 64
# An accelerator needs large matmuls to be busy, and a CPU gains from what stays in its cache.
_TILE_SCORES, _TILE_SCORES_ON_CPUS = 2**25, 2**20
_MOST_PADDED_HEADS = 2
"""The most that padding may multiply the heads by. Skipping masked tiles makes up for that."""
KERNEL_SCORES: float = 128 * 128
"""The scores per head from which a GPU kernel replaces a layer's own attention."""


def is_long(rows: Size, columns: Size) -> bool:
    return isinstance(rows, int) and isinstance(columns, int) and rows * columns >= LONG_SCORES


@dataclass(frozen=True)
class Tiling:
    mesh: Mesh
    axes: tuple[Axes, Axes, Axes]
    """The axes that shard the batch, the heads and the rows. Rows are dealt out round-robin."""
    shape: tuple[int, ...]
    """The scores' shape: (batch, heads, rows, columns)."""
    padded: tuple[int, ...]
    row_tiles: int
    """The tiles along one device's rows."""
    column_tiles: int
    context: Axes = ()
    """The head axes that shard the sequence outside attention."""

    @property
    def local(self) -> tuple[int, ...]:
        """The shape of one device's scores."""
        return self.mesh.shard_shape(self.padded, (*self.axes, ()))


def tiling_for(
    mesh: Mesh, axes: tuple[Axes, Axes, Axes], shape: tuple[int, ...], *, on_cpus: bool
) -> Tiling:
    batch, heads, rows, columns = shape
    axes = _with_enough_rows(mesh, axes, rows)
    for_batch, for_heads, for_rows = map(mesh.count, axes)
    own_batch, own_rows = -(-batch // for_batch), -(-rows // for_rows)
    budget = _TILE_SCORES_ON_CPUS if on_cpus else _TILE_SCORES
    counts = _tile_counts(own_rows, columns, budget // (own_batch * heads // for_heads))
    units = [for_rows * math.lcm(counts[0], for_rows), math.lcm(counts[1], for_rows)]
    if rows == columns:  # The diagonal then runs through the tiles' corners.
        units = [math.lcm(*units)] * 2
    padded = _rounded_up(shape, (for_batch, 1, *units))
    return Tiling(mesh, axes, shape, padded, counts[0], counts[1])


def tiling_for_kernel(
    mesh: Mesh, axes: tuple[Axes, Axes, Axes], shape: tuple[int, ...], keeps_rows_split: bool
) -> Tiling:
    """Returns a kernel's tiling, in which the context axes shard the heads (DeepSpeed's Ulysses).

    A kernel's causal mask needs whole sequences. With too few heads, the rows are sharded instead.
    """
    for_batch, for_heads, context = mesh.without_unit_axes(axes)
    count = mesh.count(for_heads + context)
    if not keeps_rows_split and -(-shape[1] // count) * count <= _MOST_PADDED_HEADS * shape[1]:
        padded = _rounded_up(shape, (mesh.count(for_batch), count, 1, 1))
        return Tiling(mesh, (for_batch, for_heads + context, ()), shape, padded, 1, 1, context)
    axes = _with_enough_rows(mesh, axes, shape[2])
    units = mesh.count(for_batch), 1, mesh.count(axes[2]) ** 2, mesh.count(axes[2])
    return Tiling(mesh, axes, shape, _rounded_up(shape, units), 1, 1)


def _with_enough_rows(
    mesh: Mesh, axes: tuple[Axes, Axes, Axes], rows: int
) -> tuple[Axes, Axes, Axes]:
    return (*axes[:2], ()) if rows < mesh.count(axes[2]) ** 2 else axes


def _rounded_up(shape: tuple[int, ...], units: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // unit) * unit for size, unit in zip(shape, units, strict=True))


def _tile_counts(rows: int, columns: int, budget: int) -> list[int]:
    counts = [_FEWEST_TILES if size >= _FEWEST_TILES else 1 for size in (rows, columns)]
    while True:
        sides = [rows / counts[0], columns / counts[1]]
        if math.prod(sides) <= budget or max(sides) <= _SHORTEST_SIDE:
            return counts
        counts[sides.index(max(sides))] *= 2
