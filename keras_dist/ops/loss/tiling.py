"""How the tokens and the classes of a head are cut, between devices and into tiles."""

import math
from dataclasses import dataclass

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes

FEWEST_LOGITS = 2**20
"""For each device. Fewer take less memory than a loop is worth."""
_FEWEST_TILES = 8
# An accelerator needs large products to be busy, and a CPU gains from what stays in its cache.
_TILE_LOGITS, _TILE_LOGITS_ON_CPUS = 2**26, 2**22
_ROWS_WORTH_A_PASS = 1024
"""Each tile reads and writes the projection's whole gradient, which few rows would not pay for."""


@dataclass(frozen=True)
class Tiling:
    mesh: Mesh
    class_axes: Axes
    """They shard the classes, so the projection is not gathered along them."""
    token_axes: Axes
    """They shard a tile's tokens."""
    gathered_axes: Axes
    """They shard the tokens outside the loop, and the classes inside it."""
    tiles: int
    rows: int
    """That each shard of the tokens gives to one tile."""
    grid_spec: tuple[Axes, Axes]
    """The axes that split the batch's rows, and those that split its sequences."""

    @property
    def shard_axes(self) -> Axes:
        return self.token_axes + self.gathered_axes

    @property
    def shards(self) -> int:
        return self.mesh.count(self.shard_axes)

    def bytes_held(self, width: int, classes: int, itemsize: int) -> int:
        """On one device: the head, a tile's gradient of it, their sum in float32, and the tile."""
        own = classes // self.mesh.count(self.class_axes)
        return own * (
            width * (2 * itemsize + 4) + self.rows * self.mesh.count(self.gathered_axes) * itemsize
        )


def tiling_for(
    roles: AxisRoles,
    tokens: int,
    width: int,
    classes: int,
    *,
    on_cpus: bool,
    splits_head: bool,
    padded_axes: Axes | None,
) -> Tiling:
    """With `splits_head`, the head stays split along FSDP's axes, and each tile's tokens travel.

    The classes are stored padded over `padded_axes`. With None, they may be padded in any way.
    """
    mesh = roles.mesh
    movable = roles.weights if splits_head else ()
    class_axes = _class_axes(mesh, classes, roles.outside_batch + movable, padded_axes)
    token_axes = tuple(n for n in roles.tokens + roles.outside_batch if n not in class_axes)
    gathered = tuple(name for name in roles.tokens if name in class_axes)
    own_classes = classes // mesh.count(class_axes)
    budget = _TILE_LOGITS_ON_CPUS if on_cpus else _TILE_LOGITS
    rows = max(budget // own_classes, min(width, _ROWS_WORTH_A_PASS)) / mesh.count(gathered)
    each = math.ceil(tokens / mesh.count(token_axes + gathered))
    rows = math.ceil(each / max(math.ceil(each / rows), _FEWEST_TILES))
    grid = roles.batch, roles.sequence
    return Tiling(mesh, class_axes, token_axes, gathered, math.ceil(each / rows), rows, grid)


def _class_axes(mesh: Mesh, classes: int, wanted: Axes, stored: Axes | None) -> Axes:
    if stored is None:
        return wanted
    if not stored or not set(stored) <= set(wanted):
        return mesh.dividing_axes(classes, wanted)
    finer = (*stored, *(name for name in wanted if name not in stored))
    # Padding it anew would gather the projection.
    return finer if -classes % mesh.count(finer) == -classes % mesh.count(stored) else stored
