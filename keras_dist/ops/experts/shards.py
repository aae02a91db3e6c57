"""Expert parallelism: all-gathers tokens to the experts' devices, and reduce-scatters the results.

This is exact for any routing, and needs no capacity factor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.backends.kernels import Trusts
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, pad, used_axes
from keras_dist.core.types import Function, Tensor, unchanged
from keras_dist.ops.attention.shards import SCOPE
from keras_dist.ops.experts.formulas import Formula
from keras_dist.ops.experts.grouped import Grouped
from keras_dist.ops.manual.local_tensors import is_local
from keras_dist.sharding.tensor_layout import constrain


class Split(NamedTuple):
    """How a layer of experts is sharded over a mesh."""

    roles: AxisRoles
    axes: Axes
    """The mesh axes that shard the experts."""
    stored: Sequence[Spec]
    """The layout in which each weight is stored."""
    trusts: Trusts
    lays_out_result: bool = True


def mix(
    formula: Formula,
    x: Tensor,
    routing: Tensor,
    top_k: int,
    weights: Sequence[Tensor],
    split: Split | None = None,
) -> Tensor:
    """Returns the sum of the experts' results for `x`, weighted by `routing`.

    `x` is (..., width). `routing` is (..., experts), and positive in at most `top_k` places.
    """
    if split:
        with keras.name_scope(SCOPE), backend().tracer.labelled(SCOPE):
            return _on_mesh(split, formula, x, routing, top_k, weights)
    grouped = Grouped(formula, _flat(x), *_chosen(routing, top_k), routing.shape[-1], 1)
    # In a user's manual region, a loop cannot run longer on one device than on another.
    total = grouped.by_tiles(weights, None if is_local() else unchanged)
    return ops.reshape(ops.cast(total, x.dtype), ops.shape(x))


def mix_in_place(
    formula: Formula, x: Tensor, routing: Tensor, top_k: int, weights: Sequence[Tensor], parts: int
) -> Tensor:
    """As `mix` for a few tokens, in ops that leave the weights sharded, whatever their layout."""
    grouped = Grouped(formula, _flat(x), *_chosen(routing, top_k), routing.shape[-1], 1)
    return ops.reshape(ops.cast(grouped.pair_by_pair(weights, parts), x.dtype), ops.shape(x))


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def _chosen(routing: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    gates, choices = ops.top_k(_flat(routing), top_k)
    return ops.cast(choices, "int32"), gates


def _on_mesh(
    how: Split, formula: Formula, x: Tensor, routing: Tensor, top_k: int, weights: Sequence[Tensor]
) -> Tensor:
    roles, mesh, shape, kernels = how.roles, how.roles.mesh, tuple(x.shape), backend().kernels
    (split,) = mesh.without_unit_axes((how.axes,))
    # Replicas, which have the same experts and tokens, divide the tokens among themselves.
    spare = tuple(name for name in roles.outside_batch if name not in split)
    sides = (shape[0], math.prod(shape[1:-1])) if len(shape) > 1 else (1, 1)
    by_side = (roles.tokens + spare, ()) if sides[1] == 1 else (roles.batch, roles.sequence + spare)
    spec = mesh.without_unit_axes((*by_side, ()))
    extra = [(0, -size % mesh.count(axes)) for size, axes in zip(sides, by_side, strict=True)]
    grids = [ops.reshape(each, (*sides, -1)) for each in (x, routing)]
    is_padded = any(count for _, count in extra)
    grids = [ops.pad(each, [*extra, (0, 0)]) if is_padded else each for each in grids]
    # Weights come in as they are stored, so that their gradients leave by a reduce-scatter.
    specs = [
        own if own[0] == split else pad((split,), len(own))
        for own in map(mesh.without_unit_axes, how.stored)
    ]
    travel = tuple(name for name in split if name in roles.tokens)
    kernel = kernels.grouped_matmul(mesh, ops.dtype(x), how.trusts) if kernels else None
    function = _OnShards(formula, top_k, mesh, split, travel, tuple(specs), kernel)
    operands = [*grids, ops.arange(routing.shape[-1], dtype="int32"), *weights]
    result = backend().manual.map_shards(
        function, mesh, operands, [spec, spec, (split,), *specs], spec
    )
    result = ops.reshape(result[: sides[0], : sides[1]] if is_padded else result, shape)
    own = roles.activation_spec(shape)
    return constrain(result, mesh, own) if spare and how.lays_out_result else result


@dataclass(frozen=True)
class _OnShards:
    formula: Formula
    top_k: int
    mesh: Mesh
    split: Axes
    """The mesh axes that shard the experts."""
    travel: Axes
    """The mesh axes that shard both the experts and the tokens."""
    specs: tuple[Spec, ...]
    kernel: Function | None

    def __call__(self, *shards: Tensor) -> Tensor:
        if not any(used_axes(spec[1:]) for spec in self.specs):
            total = self._run(*shards)
        else:  # Checkpoint, so that the all-gathered weights are not kept for the backward pass.
            (total,) = backend().autodiff.checkpoint(lambda *own: [self._run(*own)], shards)
        others = tuple(name for name in self.split if name not in self.travel)
        return ops.reshape(self._exchange(total, "all_reduce", others), shards[0].shape)

    def _run(self, x: Tensor, routing: Tensor, numbers: Tensor, *shards: Tensor) -> Tensor:
        rows, choices, gates = (
            self._exchange(each, "all_gather", self.travel, concat_dim=0)
            for each in (_flat(x), *_chosen(routing, self.top_k))
        )
        weights = list(shards)
        for index, spec in enumerate(self.specs):
            for dim, axes in enumerate(spec[1:], 1):
                weights[index] = self._exchange(weights[index], "all_gather", axes, concat_dim=dim)
        count = self.mesh.count(self.split)
        grouped = Grouped(self.formula, rows, choices - numbers[0], gates, numbers.shape[0], count)
        if self.kernel:
            total = grouped.by_kernel(weights, self.kernel)
        else:
            total = grouped.by_tiles(weights, self._agree)
        return self._exchange(ops.cast(total, x.dtype), "reduce_scatter", self.travel, split_dim=0)

    def _agree(self, rounds: Tensor) -> Tensor:
        if backend().traits.branches_per_device:
            return rounds
        axes = tuple(name for name, size in self.mesh.sizes.items() if size > 1)
        return self._exchange(rounds, "all_reduce", axes, reduction="max")

    def _exchange(self, x: Tensor, kind: str, axes: Axes, **options: Any) -> Tensor:
        collective = Exchange(kind, axes, **options)
        return backend().manual.exchange(x, self.mesh, collective) if axes else x
