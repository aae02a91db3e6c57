"""`visualize`, which draws which device holds which shard."""

import itertools
from collections import defaultdict

from rich import box
from rich.table import Table

from keras_dist.backends import backend
from keras_dist.core.export import export
from keras_dist.core.types import Size, Tensor
from keras_dist.sharding.tensor_layout import get_layout, placement_of
from keras_dist.tools.printing import plain, show

_COLOURS = ("#393b79", "#637939", "#8c6d31", "#843c39", "#7b4173", "#31708c")


@export
def visualize(x: Tensor) -> None:
    """Draws the tiles of a variable or tensor, each with its index range and its devices.

    Rows follow the first dimension (or, beyond two dimensions, the first that is split), and
    columns the others. It prints to a terminal, and shows HTML in a notebook.

    Args:
        x: A variable or a tensor.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    layout = keras_dist.TensorLayout(("batch", "model"), mesh)
    keras_dist.visualize(keras_dist.distribute_tensor(np.ones((4, 8)), layout))
    ```
    """
    layout, placement, shape = get_layout(x), placement_of(x), tuple(x.shape)
    title = f"{getattr(x, 'path', 'tensor')} {shape}"
    if placement is None:
        show(plain(f"{title} is unsharded, on a single device.", "bold"))
        return
    mesh, spec = placement.mesh, placement.spec
    holders = defaultdict(list)
    for index, device in enumerate(mesh.devices):
        bounds = tuple((part.start, part.stop) for part in mesh.box(index, shape, spec))
        holders[bounds].append(backend().devices.name_of(device))
    row_dim = next((dim for dim, axes in enumerate(spec) if axes), 0) if len(shape) > 2 else 0

    def row_of(tile: tuple[Size, ...]) -> tuple[Size, ...]:
        return tile[: row_dim + 1] if len(shape) > 1 else ()

    table = Table(box=box.SQUARE, show_header=False, show_lines=True)
    colours = itertools.cycle(_COLOURS)
    for _, tiles in itertools.groupby(sorted(holders), row_of):
        cells = []
        for tile in tiles:
            ranges = ", ".join(f"{start}:{stop}" for start, stop in tile)
            names = " ".join(holders[tile])
            cells.append(plain(f"[{ranges}]\n{names}", f"white on {next(colours)}"))
        table.add_row(*cells)
    show(plain(f"{title} as {layout.axes} on {mesh}", "bold"), table)
