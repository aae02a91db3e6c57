"""Blockwise attention on one device's shard: an online softmax over the tiles that are not masked.

The method is FlashAttention's, by Dao and others (2022). The backward pass recomputes each tile.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.collectives import Exchange
from keras_dist.core.scores import Tiling
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.ops.attention.formulas import COLUMNS, ROWS, Formula

QUERY, KEY, VALUE, SINK, IS_ROW, IS_COLUMN, FIRST_LEAF = range(7)
"""Operand positions. SINK is a logit without a value. IS_ROW and IS_COLUMN are false in padding."""

_NEGLIGIBLE = 1000
"""A score that is this far below another of its row has the weight zero, in any dtype."""


@dataclass(frozen=True)
class Blockwise:
    tiling: Tiling
    scores: Formula
    """Computes a tile's softmax input from its matmul of queries and keys."""
    weights: Formula | None
    """Applies dropout and the like to a tile's softmax output. It must be linear."""
    has_sink: bool
    may_skip: bool

    def __call__(self, operands: list[Tensor]) -> Tensor:
        stacks = [_stacked(x, self.tiling) for x in operands]

        @ops.custom_gradient
        def attend(live: Tensor, *stacks: Tensor) -> tuple[Tensor, Function]:
            results = [backend().autodiff.keep(x) for x in self._forward(live, stacks)]
            backward = functools.partial(self._backward, live, stacks, results)
            return results[0], lambda upstream: (None, *backward(upstream))

        return _unstacked(attend(self.live_tiles(stacks), *stacks))

    def live_tiles(self, stacks: Sequence[Tensor]) -> Tensor:
        """Returns a grid with 0 for each wholly masked tile, and 1 for the others."""
        tiling, stacks = self.tiling, list(map(ops.stop_gradient, stacks))
        counts = tiling.row_tiles, tiling.column_tiles
        if not self.may_skip:
            return ops.ones(counts, "int32")
        # A tile is skipped only if it is masked at both the lowest and the highest possible score.
        query, key = (ops.cast(stacks[n], _wide(stacks[QUERY])) for n in (QUERY, KEY))
        bound = ops.sqrt(ops.max(ops.sum(query**2, -1)) * ops.max(ops.sum(key**2, -1)))
        extremes = ops.reshape(ops.stack([-bound, bound]), (2, 1, 1, 1, 1))

        def limits(tile: list[Tensor]) -> Tensor:
            first, second = ops.unstack(self._changed(extremes, tile), 2)
            return ops.stack([ops.minimum(first, second), ops.maximum(first, second)])

        def one_row(i: Tensor, live: Tensor) -> Tensor:
            least, most = ops.unstack(_maxima(limits, stacks, tiling, i, bound.dtype, (2,)), 2, 1)
            is_dead = most < ops.max(least, 0, keepdims=True) - _NEGLIGIBLE
            is_live = ops.logical_and(ops.logical_not(is_dead), _item(stacks[IS_ROW], i, 0)[..., 0])
            flags = ops.cast(ops.any(is_live, (1, 2, 3, 4)), "int32")
            return backend().autodiff.add_at(live, [i], flags)

        live = _repeat(stacks, counts[0], one_row, ops.zeros(counts, "int32"))
        axes = tuple(name for name, size in tiling.mesh.sizes.items() if size > 1)
        if backend().traits.branches_per_device or not axes:
            return live
        return backend().manual.exchange(live, tiling.mesh, Exchange("all_reduce", axes, "max"))

    def _changed(self, products: Tensor, tile: Sequence[Tensor]) -> Tensor:
        scores = ops.cast(self.scores(products, tile[FIRST_LEAF:]), products.dtype)
        if self.tiling.padded == self.tiling.shape:
            return scores
        scores = ops.where(tile[IS_ROW][..., 0], scores, ops.zeros((), products.dtype))
        return ops.where(tile[IS_COLUMN][..., 0], scores, ops.full((), -np.inf, products.dtype))

    def _scores(self, tile: Sequence[Tensor], is_repeated: bool = False) -> Tensor:
        keys = ops.swapaxes(tile[KEY][:, :, 0], 2, 3)
        return self._changed(_by_groups(tile[QUERY][:, :, :, 0], keys, is_repeated), tile)

    def _weighted(self, shares: Tensor, tile: Sequence[Tensor]) -> Tensor:
        return self.weights(shares, tile[FIRST_LEAF:]) if self.weights else shares

    def _forward(self, live: Tensor, stacks: Sequence[Tensor]) -> list[Tensor]:
        """Returns the output, each row's largest score, and each row's sum of exponentials."""
        add_at, wide, dtype = backend().autodiff.add_at, _wide(stacks[QUERY]), stacks[VALUE].dtype
        rows, width = tuple(stacks[QUERY].shape[2:5]), stacks[VALUE].shape[-1]

        def one_tile(i: Tensor, j: Tensor, state: Nested) -> Nested:
            (output, top, total), tile = state, _tile(stacks, i, j)
            scores = self._scores(tile)
            new_top = ops.maximum(top, ops.max(scores, -1, keepdims=True))
            shares, decay = ops.exp(scores - new_top), ops.exp(top - new_top)
            weights = ops.cast(self._weighted(shares, tile), dtype)
            output = output * decay + _by_groups(weights, tile[VALUE][:, :, 0])
            return [output, new_top, total * decay + ops.sum(shares, -1, keepdims=True)]

        def one_row(i: Tensor, results: list[Tensor]) -> list[Tensor]:
            top = ops.full((*rows, 1), np.finfo(wide).min, wide)
            if self.has_sink:
                top = ops.maximum(top, ops.cast(_item(stacks[SINK], i, 0)[..., 0], wide))
            output = ops.zeros((*rows, width), wide)
            start = [output, top, ops.full((*rows, 1), self.has_sink, wide)]

            def if_live(j: Tensor, state: Nested) -> Nested:
                return ops.cond(live[i, j] > 0, lambda: one_tile(i, j, state), lambda: state)

            output, top, total = _repeat(stacks, self.tiling.column_tiles, if_live, start)
            total = ops.where(_item(stacks[IS_ROW], i, 0)[..., 0], total, ops.ones((), wide))
            own = [ops.cast(output / total, dtype), top, total]
            return [add_at(stack, [i], x) for stack, x in zip(results, own, strict=True)]

        count, kinds = self.tiling.row_tiles, [(width, dtype), (1, wide), (1, wide)]
        empty = [ops.zeros((count, *rows, n), own) for n, own in kinds]
        return _repeat(stacks, count, one_row, empty)

    def _backward(
        self, live: Tensor, stacks: Sequence[Tensor], results: list[Tensor], upstream: Tensor
    ) -> list[Tensor]:
        autodiff, wide = backend().autodiff, _wide(stacks[QUERY])
        floats = [n for n, x in enumerate(stacks) if keras.backend.is_float_dtype(x.dtype)]
        floats.remove(SINK)
        outputs, tops, totals = results
        means = ops.sum(ops.cast(upstream, wide) * ops.cast(outputs, wide), -1, keepdims=True)

        def gradients(i: Tensor, tile: list[Tensor]) -> list[Tensor]:
            def surrogate(*own: Tensor) -> tuple[Tensor, Nested]:
                """Returns a scalar with the tile's gradients. `means` is the normalizer's part."""
                given = list((dict(enumerate(tile)) | dict(zip(floats, own, strict=True))).values())
                shares = ops.exp(self._scores(given, is_repeated=True) - tops[i]) / totals[i]
                gains = _by_groups(upstream[i], ops.swapaxes(given[VALUE][:, :, 0], 2, 3))
                weights = ops.cast(self._weighted(shares, given), wide)
                return ops.sum(weights * gains - shares * means[i]), ()

            return list(autodiff.gradient(surrogate, [tile[n] for n in floats])[0])

        def one_tile(i: Tensor, j: Tensor, sums: list[Tensor]) -> list[Tensor]:
            tile = _tile(stacks, i, j)
            zeros = [ops.zeros_like(tile[n]) for n in floats]
            parts = ops.cond(live[i, j] > 0, lambda: gradients(i, tile), lambda: zeros)
            return [
                autodiff.add_at(total, _place(total, i, j), ops.cast(part, total.dtype))
                for total, part in zip(sums, parts, strict=True)
            ]

        def one_row(i: Tensor, sums: list[Tensor]) -> list[Tensor]:
            return autodiff.repeat(self.tiling.column_tiles, functools.partial(one_tile, i), sums)

        # Half precision would ruin sums over so many tiles.
        start = [ops.zeros(stacks[n].shape, _wide(stacks[n])) for n in floats]
        summed = _repeat(stacks, self.tiling.row_tiles, one_row, start)
        sums = dict(zip(floats, summed, strict=True))
        if self.has_sink:
            shares = ops.exp(ops.cast(stacks[SINK][:, 0, ..., 0], wide) - tops) / totals
            sums[SINK] = ops.reshape(-shares * means, stacks[SINK].shape)
        return [ops.cast(sums[n], x.dtype) if n in sums else None for n, x in enumerate(stacks)]


@dataclass(frozen=True)
class RowMaxima:
    """Computes, in tiles, each row's maximum of a formula that reads only its leaves."""

    tiling: Tiling
    formula: Formula

    def __call__(self, operands: list[Tensor]) -> Tensor:
        tiling = self.tiling
        stacks = [_stacked(ops.stop_gradient(x), tiling) for x in operands]

        def one_row(i: Tensor, found: Tensor) -> Tensor:
            maxima = _maxima(functools.partial(self.formula, None), stacks, tiling, i, "int32")
            return backend().autodiff.add_at(found, [i], ops.max(maxima, 0))

        batch, heads, rows, _ = tiling.local
        start = ops.zeros((tiling.row_tiles, batch, heads, rows // tiling.row_tiles, 1), "int32")
        return _unstacked(backend().autodiff.repeat(tiling.row_tiles, one_row, start))


def _repeat(stacks: Sequence[Tensor], count: int, body: Function, start: Nested) -> Nested:
    """Runs a loop. In a manual region, its constant `start` must be marked as varying by device."""
    _, *marked = backend().manual.vary_alike([stacks[0], *keras.tree.flatten(start)])
    return backend().autodiff.repeat(count, body, keras.tree.pack_sequence_as(start, marked))


def _maxima(
    function: Callable[[list[Tensor]], Tensor],
    stacks: Sequence[Tensor],
    tiling: Tiling,
    i: Tensor,
    dtype: str,
    leading: tuple[int, ...] = (),
) -> Tensor:
    """Returns the row maxima of the tiles in row `i`: (tiles, *leading, batch, heads, rows, 1)."""
    batch, heads, rows, _ = tiling.local
    shape = (*leading, batch, heads, rows // tiling.row_tiles, 1)

    def one_tile(j: Tensor, maxima: Tensor) -> Tensor:
        own = ops.max(function(_tile(stacks, i, j)), -1, keepdims=True)
        return backend().autodiff.add_at(maxima, [j], ops.broadcast_to(own, shape))

    count = tiling.column_tiles
    return _repeat(stacks, count, one_tile, ops.zeros((count, *shape), dtype))


def _by_groups(left: Tensor, right: Tensor, is_repeated: bool = False) -> Tensor:
    """Returns a matmul for each head, where several heads of `left` may share one of `right`."""
    batch, heads, rows, width = left.shape
    grouped = ops.reshape(left, (batch, right.shape[1], -1, width))
    product = backend().autodiff.wide_matmul(grouped, right, is_repeated)
    return ops.reshape(product, (batch, heads, rows, -1))


def _wide(x: Tensor) -> str:
    return "float64" if keras.backend.standardize_dtype(x.dtype) == "float64" else "float32"


def _stacked(x: Tensor, tiling: Tiling) -> Tensor:
    """Cuts `x` into (row tiles, column tiles, ...), with size 1 along a side that broadcasts."""
    batch, heads, rows, columns, rest = x.shape
    down = tiling.row_tiles if rows == tiling.local[ROWS] else 1
    across = tiling.column_tiles if columns == tiling.local[COLUMNS] else 1
    x = ops.reshape(x, (batch * heads, down, rows // down, across, columns // across * rest))
    x = ops.transpose(x, (1, 3, 0, 2, 4))
    return ops.reshape(x, (down, across, batch, heads, rows // down, columns // across, rest))


def _unstacked(x: Tensor) -> Tensor:
    return ops.reshape(ops.transpose(x, (1, 2, 0, 3, 4)), (*x.shape[1:3], -1, x.shape[-1]))


def _place(stack: Tensor, i: Tensor, j: Tensor) -> list[Tensor]:
    return [own if count > 1 else 0 for own, count in zip((i, j), stack.shape[:2], strict=True)]


def _item(stack: Tensor, i: Tensor, j: Tensor) -> Tensor:
    row, column = _place(stack, i, j)
    return stack[row, column]


def _tile(stacks: Sequence[Tensor], i: Tensor, j: Tensor) -> list[Tensor]:
    return [_item(stack, i, j) for stack in stacks]
