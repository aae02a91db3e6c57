"""Tile sizes for mixture-of-experts matmuls, and the choice of expert-parallel axes."""

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.spec import Axes

_ALIGNED_FROM, _ALIGNMENT = 64, 8
_KERNEL_ROWS = 512


def tile_rows(tokens: int, top_k: int, experts: int) -> int:
    """Returns the rows of an expert's tile: 9/8 of the mean load, which few experts exceed.

    That assumes even routing. `tokens` may be a tensor or a symbol.
    """
    rows = (9 * tokens * top_k + 8 * experts - 1) // (8 * experts)
    if not isinstance(rows, int):
        return rows
    return min(tokens, rows if rows < _ALIGNED_FROM else rows // _ALIGNMENT * _ALIGNMENT)


def kernel_rows(tokens: int, top_k: int, own_experts: int, shards: int) -> int:
    """Returns a grouped matmul's rows: 5/4 of a device's mean load, capped at the most it can get.

    The kernel multiplies only the rows in use. Routing varies far less by device than by expert.
    """
    rows = min(-(-5 * tokens * top_k // (4 * shards)), tokens * min(top_k, own_experts))
    return -(-rows // _KERNEL_ROWS) * _KERNEL_ROWS


def tiles_per_round(experts: int) -> int:
    """Returns how many tiles each extra round runs, for tokens that overflow the first tiles."""
    return max(experts // 8, 1)


def cheapest_axes(roles: AxisRoles, experts: int, activations: int, weights: int) -> Axes:
    """Returns the expert axes with the least traffic, given a layer's sizes in elements."""
    mesh = roles.mesh

    def traffic(axes: Axes) -> float:
        gathered = mesh.count(name for name in axes if name in roles.tokens)
        copies = len(mesh.devices) // mesh.count(axes)
        # Tokens go there and back in both passes. Weights are all-gathered twice and reduced once.
        of_tokens = 4 * activations / mesh.count(roles.tokens) * (gathered - 1)
        return of_tokens + 3 * weights / mesh.count(axes) * (1 - 1 / copies)

    order = roles.outside_batch + roles.tokens[::-1]
    candidates = (mesh.dividing_axes(experts, order[:count]) for count in range(len(order) + 1))
    return min(candidates, key=traffic)
