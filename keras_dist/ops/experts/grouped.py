"""Applies one device's experts to the tokens routed to them.

(token, expert) pairs are sorted by expert. One batched matmul then gives each expert a fixed-size
tile of its pairs, or a grouped-matmul kernel takes groups of any size. A loop handles the overflow
in as many rounds as the routing needs, so no token is dropped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.expert_sizes import kernel_rows, tile_rows, tiles_per_round
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.ops.experts.formulas import Formula, Groups

_IN_TILES = Groups(
    lambda x, kernel: backend().autodiff.keep(ops.matmul(x, kernel)),
    lambda v: ops.expand_dims(v, 1),
)

Round: TypeAlias = tuple[list[Tensor], Function]
"""One overflow round: indices into the tokens, gates and weights, and the function to apply."""


class _Sorted(NamedTuple):
    """The order that sorts the (token, expert) pairs by expert, and each expert's pair count."""

    order: Tensor
    sizes: Tensor

    def tiles(self, rows: int, experts: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the pairs in tile `places[i]` of `experts[i]`, and which are not padding."""
        within = ops.expand_dims(places * rows, 1) + ops.arange(rows, dtype="int32")
        starts = ops.cumsum(self.sizes) - self.sizes
        start, size = (ops.expand_dims(ops.take(x, experts), 1) for x in (starts, self.sizes))
        return ops.take(self.order, (start + within) % ops.shape(self.order)[0]), within < size


class Grouped:
    def __init__(
        self, formula: Formula, x: Tensor, choices: Tensor, gates: Tensor, experts: int, shards: int
    ) -> None:
        """`choices` is (tokens, top_k), numbered from this device's first expert.

        The experts are sharded `shards` ways, and this device has `experts` of them.
        """
        self._formula, self._experts, self._shards = formula, experts, shards
        self._tokens, self._top_k, self._dtype = ops.shape(x)[0], choices.shape[1], x.dtype
        # Half precision would ruin the sums over a token's experts, in both passes.
        self._wide = keras.backend.result_type(ops.dtype(x), "float32")
        self._x, self._gates = ops.cast(x, self._wide), ops.cast(ops.ravel(gates), self._wide)
        choices = ops.ravel(choices)
        is_own = (choices >= 0) & (choices < experts) & ops.not_equal(self._gates, 0)
        self._choices = ops.where(is_own, choices, experts)
        self._sizes = ops.segment_sum(ops.ones_like(choices), self._choices, experts + 1)

    def by_tiles(self, weights: Sequence[Tensor], agree: Function | None) -> Tensor:
        """Mixes by batched matmuls. `agree` syncs the devices' round count; None means no loop."""
        experts, tokens = self._experts, self._tokens
        if isinstance(tokens, int) and 4 * tokens * self._top_k <= experts:
            return self.pair_by_pair(weights)
        rows = tile_rows(tokens, self._top_k, experts * self._shards) if agree else tokens
        pairs = _Sorted(ops.cast(ops.argsort(self._choices), "int32"), self._sizes[:experts])
        rest = 0
        if agree and not (isinstance(rows, int) and rows == tokens):
            with backend().autodiff.counted(0):
                rest, *weights = self._further_tiles(weights, pairs, rows, agree)
        everyone = ops.arange(experts, dtype="int32")
        with backend().autodiff.counted(self._share_of(experts * rows)):
            return rest + self._sum(_IN_TILES, weights, *pairs.tiles(rows, everyone, everyone * 0))

    def by_kernel(self, weights: Sequence[Tensor], kernel: Function) -> Tensor:
        """Mixes by a grouped-matmul `kernel`, which gives zeros for a last group of padding."""
        rows = kernel_rows(self._tokens, self._top_k, self._experts, self._shards)
        pairs = _Sorted(ops.cast(ops.argsort(self._choices), "int32"), self._sizes[: self._experts])
        share, rest = min(self._share_of(rows), 1), 0

        def stretch(index: Tensor, order: Tensor, sizes: Tensor) -> tuple[Groups, Tensor, Tensor]:
            """Returns the groups, pairs and non-padding mask of chunk `index` of the pairs."""
            ends = ops.clip(ops.cumsum(sizes) - index * rows, 0, rows)
            places = ops.arange(rows, dtype="int32")
            counts = ops.diff(ops.concatenate([ends[:1] * 0, ends, ends[:1] * 0 + rows]))
            experts = ops.sum(ops.cast(places[:, None] >= ends[:-1], "int32"), 1)
            groups = Groups(
                lambda x, weight: backend().autodiff.keep(kernel(x, weight, counts, share)),
                lambda v: ops.take(v, experts, axis=0),
            )
            return groups, ops.take(order, (index * rows + places) % len(order)), places < ends[-1]

        def one_round(index: Tensor, *sorted_pairs: Tensor) -> Round:
            groups, own, is_real = stretch(index + 1, *sorted_pairs)
            places = [own // self._top_k, own, *[None] * len(weights)]
            return places, functools.partial(self._weighted, groups, is_real)

        if rows < self._tokens * min(self._top_k, self._experts):
            rounds = ops.maximum(ops.sum(pairs.sizes) - 1, 0) // rows
            with backend().autodiff.counted(0):
                rest, *weights = self._in_rounds(weights, rounds, pairs, one_round, is_kernel=True)
        groups, own, is_real = stretch(0, *pairs)
        with backend().autodiff.counted(self._share_of(rows)):
            return rest + self._sum(groups, weights, own, is_real)

    def pair_by_pair(self, weights: Sequence[Tensor], parts: int = 1) -> Tensor:
        """Mixes a few tokens, as in generation, by reading only their chosen experts' weights.

        If the experts are sharded in `parts`, each part takes every pair, and masks the others'.
        """
        each, pairs = self._experts // parts, self._tokens * self._top_k
        # The reshape also keeps TensorFlow from handing a variable a sparse gradient.
        own = (ops.reshape(w, (parts, each, *w.shape[1:])) for w in weights)
        chosen = [ops.take(w, self._choices % each, axis=1) for w in own]
        chosen = [ops.reshape(w, (parts * pairs, *w.shape[2:])) for w in chosen]
        places = ops.expand_dims(ops.arange(parts * pairs, dtype="int32"), 1)
        is_real = ops.equal(ops.take(self._choices, places % pairs) // each, places // pairs)
        with backend().autodiff.counted(1 / self._shards / parts):
            return self._sum(_IN_TILES, chosen, places % pairs, is_real)

    def _share_of(self, rows: int) -> float:
        """Returns the share of `rows` that is not padding on an average device, to count FLOPs."""
        is_known = isinstance(rows, int) and isinstance(self._tokens, int)
        return self._tokens * self._top_k / self._shards / max(rows, 1) if is_known else 1

    def _weighted(self, groups: Groups, is_real: Tensor, *operands: Tensor) -> Tensor:
        rows, gates, *weights = operands
        results = self._formula(groups, ops.cast(rows, self._dtype), *weights)
        return ops.cast(results, self._wide) * ops.expand_dims(ops.where(is_real, gates, 0), -1)

    def _sum(
        self, groups: Groups, weights: Sequence[Tensor], pairs: Tensor, is_real: Tensor
    ) -> Tensor:
        tokens = pairs // self._top_k
        rows, gates = ops.take(self._x, tokens, axis=0), ops.take(self._gates, pairs)
        results = self._weighted(groups, is_real, rows, gates, *weights)
        flat = ops.reshape(results, (-1, results.shape[-1]))
        return ops.segment_sum(flat, ops.ravel(tokens), self._tokens)

    def _further_tiles(
        self, weights: Sequence[Tensor], pairs: _Sorted, rows: int, agree: Function
    ) -> Sequence[Tensor]:
        width = tiles_per_round(self._experts)
        further = ops.maximum(pairs.sizes - 1, 0) // rows

        def one_round(index: Tensor, further: Tensor, *sorted_pairs: Tensor) -> Round:
            ends, tiles = ops.cumsum(further), index * width + ops.arange(width, dtype="int32")
            chosen = ops.sum(ops.cast(tiles[:, None] >= ends[:-1], "int32"), 1)
            within = 1 + tiles - ops.take(ends - further, chosen)
            own, is_real = _Sorted(*sorted_pairs).tiles(rows, chosen, within)
            places = [own // self._top_k, own, *[chosen] * len(weights)]
            return places, functools.partial(self._weighted, _IN_TILES, is_real)

        rounds = agree((ops.sum(further) + width - 1) // width)
        return self._in_rounds(weights, rounds, [further, *pairs], one_round)

    def _in_rounds(
        self,
        weights: Sequence[Tensor],
        rounds: Tensor,
        routing: Sequence[Tensor],
        round_at: Callable[..., Round],
        is_kernel: bool = False,
    ) -> Sequence[Tensor]:
        """Returns the sum over the overflow pairs, followed by the unchanged weights.

        Passing the weights through lets the backward loop add to their main gradient in place.
        `round_at` takes a round's number and the `routing`. An index of None reads a whole weight.
        """
        autodiff = backend().autodiff

        @ops.custom_gradient
        def rest(rounds: Tensor, *given: Tensor) -> Nested:
            indices, operands = given[: len(routing)], given[len(routing) :]

            def one_round(index: Tensor) -> Nested:
                places, function = round_at(index, *indices)
                pairs = zip(operands, places, strict=True)
                parts = [x if at is None else ops.take(x, at, axis=0) for x, at in pairs]
                return places, parts, function

            def forward(index: Tensor, total: Tensor) -> Tensor:
                places, parts, function = one_round(index)
                return _added(total, places[0], function(*parts))

            def backward(*upstreams: Nested) -> Nested:
                upstream, *so_far = map(ops.convert_to_tensor, keras.tree.flatten(upstreams))

                def step(index: Tensor, sums: list[Tensor]) -> list[Tensor]:
                    places, parts, function = one_round(index)
                    factors = ops.take(upstream, places[0], axis=0)
                    gradients, _ = autodiff.gradient(
                        lambda *own: (ops.sum(function(*own) * factors), ()), parts
                    )
                    return list(map(_added, sums, places, gradients))

                start = [*map(ops.zeros_like, operands[:2])]
                # A kernel's further rounds are too rare and few to need sums in float32.
                start += [x if is_kernel else ops.cast(x, self._wide) for x in so_far]
                with autodiff.counted(0):
                    sums = autodiff.repeat(rounds, step, start)
                results = (ops.cast(a, b.dtype) for a, b in zip(sums, operands, strict=True))
                return *[None] * (1 + len(routing)), *results

            total = autodiff.repeat(rounds, forward, ops.zeros_like(operands[0]))
            return (total, *operands[2:]), backward

        return rest(rounds, *routing, self._x, self._gates, *weights)


def _added(total: Tensor, places: Tensor, parts: Tensor) -> Tensor:
    if places is None:
        return total + ops.cast(parts, total.dtype)
    parts = ops.reshape(ops.cast(parts, total.dtype), (-1, *total.shape[1:]))
    return ops.scatter_update(total, ops.reshape(places, (-1, 1)), parts, reduction="add")
