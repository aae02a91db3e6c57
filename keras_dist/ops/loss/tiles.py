"""One loop over tiles of tokens, which gives their losses and metrics, and the gradients too.

A tile runs the head's own `call` and Keras's own loss and metrics, so the numbers are Keras's.
Given each token's weight in the loss, the same pass takes the gradients, which saves a matmul.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.backends.protocol import Shard
from keras_dist.core.spec import Spec, pad, replace, replicated
from keras_dist.core.types import Function, Nested, Shape, Tensor
from keras_dist.ops.loss.tiling import Tiling
from keras_dist.sharding.tensor_layout import constrain, constrain_gradient


class Weight(NamedTuple):
    value: Tensor
    stored: Spec | None
    """Its layout outside the loop, if that is settled."""
    is_trained: bool


class Projection(NamedTuple):
    """Logits as a function of small tensors, from which any tile of them can be computed."""

    hidden: Tensor
    weights: Sequence[Weight]
    classes: int
    project: Callable[[Tensor, Sequence[Tensor]], Tensor]
    """Takes the hidden states of some tokens, as (tokens, width), and the weights' values."""
    label: str = "head"

    @property
    def tensors(self) -> list[Tensor]:
        return [self.hidden, *(weight.value for weight in self.weights)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Projection":
        weights = [w._replace(value=x) for w, x in zip(self.weights, tensors[1:], strict=True)]
        return self._replace(hidden=tensors[0], weights=weights)


class Measure(NamedTuple):
    """A loss or a metric, before its reduction."""

    function: Function
    """Takes a tile's labels, and then its logits from each head."""
    labels: Tensor | None


class Results(NamedTuple):
    values: list[Tensor]
    """For each measure, one number for each token."""
    operands: list[Tensor]
    gradients: list[Tensor]
    """Of the measures' weighted sum, for the first head's hidden states and trained weights."""


class TiledHead:
    def __init__(
        self, heads: Sequence[Projection], tokens: Shape, tiling: Tiling, knows_layouts: bool
    ) -> None:
        """`knows_layouts` is false while the variables' layouts are yet to be planned."""
        self._heads, self._tokens, self._tiling = heads, tokens, tiling
        self._knows_layouts = knows_layouts
        can_vectorize = backend().autodiff.CAN_VECTORIZE
        self._groups = tiling.mesh.count(tiling.token_axes) if can_vectorize else 1
        self._runs_on_shards = not can_vectorize and not tiling.class_axes and knows_layouts
        """Whether each device runs a loop of its own, where they cannot be one vectorized loop."""
        keeps_terms = not can_vectorize and not self._runs_on_shards
        self._sums = tiling.mesh.count(tiling.token_axes) if keeps_terms else self._groups
        """The number of separate sums of each weight's gradient."""

    def run(self, measures: Sequence[Measure], token_weights: Sequence[Tensor] = ()) -> Results:
        """`token_weights` weigh the first measures. With none, no gradient is taken."""
        autodiff, tokens, heads = backend().autodiff, self._tokens, self._heads
        hidden = [ops.reshape(head.hidden, (*tokens, head.hidden.shape[-1])) for head in heads]
        given = [weight for head in heads for weight in head.weights]
        stored = [self._as_stored(weight.value, weight) for weight in given]
        trained = [i for i, v in enumerate(heads[0].weights) if v.is_trained and token_weights]
        specs = list(map(self._spec_in_loop, stored))
        weights = list(map(self._constrain, map(ops.stop_gradient, stored), specs))

        def one_group(
            weights: list[Tensor],
            hidden: list[Tensor],
            labels: dict[int, Tensor],
            scales: list[Tensor],
        ) -> Nested:
            def total(first: Tensor, *own: Tensor) -> tuple[Tensor, list[Tensor]]:
                used = (dict(enumerate(weights)) | dict(zip(trained, own, strict=True))).values()
                values = self._measure(measures, labels, [first, *hidden[1:]], iter(used))
                return sum(ops.sum(a * b) for a, b in zip(values, scales, strict=False)), values

            if not scales:
                return [], total(hidden[0])[1]
            gradients, values = autodiff.gradient(
                total, [hidden[0], *(weights[i] for i in trained)]
            )
            return gradients[1:], [*values, gradients[0]]

        def loop(weights: list[Tensor], tiles: Nested) -> Nested:
            def one_tile(sums: list[Tensor], tile: Nested) -> tuple[list[Tensor], Nested]:
                by_group = autodiff.vmap(functools.partial(one_group, weights))
                gradients, rows = by_group(*keras.tree.map_structure(self._gather, tile))
                gradients = [
                    self._terms(x, specs[i]) for i, x in zip(trained, gradients, strict=True)
                ]
                sums = [
                    self._per_group(total + ops.cast(gradient, total.dtype), specs[i])
                    for i, total, gradient in zip(trained, sums, gradients, strict=True)
                ]
                return sums, list(map(self._scatter, rows))

            # Each group of devices sums its own tiles' gradients, so they are reduced only once.
            sums = [self._per_group(self._zeros_for(weights[i]), specs[i]) for i in trained]
            return autodiff.scan(one_tile, sums, tiles)

        labels = {n: ops.reshape(x, tokens) for n, (_, x) in enumerate(measures) if x is not None}
        parts = (hidden, labels, [ops.reshape(x, tokens) for x in token_weights])
        tiles = keras.tree.map_structure(lambda x: self._cut(ops.stop_gradient(x), tokens), parts)
        with keras.name_scope("fused_loss"), backend().tracer.labelled(heads[0].label):
            run = functools.partial(self._on_shards, loop) if self._runs_on_shards else loop
            sums, stacks = run(weights, tiles)
        joined = [self._join(stack, tokens) for stack in stacks]
        totals = [
            self._as_stored(ops.sum(x, 0), given[i]) for i, x in zip(trained, sums, strict=True)
        ]
        operands = [hidden[0], *(stored[i] for i in trained)] if token_weights else []
        gradients = joined[len(measures) :] + totals
        if totals and self._knows_layouts:  # Or else whole sums are held through the backward pass.
            gradients = autodiff.together(gradients)
        return Results(joined[: len(measures)], operands, gradients)

    def _on_shards(self, loop: Function, weights: list[Tensor], tiles: Nested) -> Nested:
        manual, mesh = backend().manual, self._tiling.mesh
        (axes,) = mesh.without_unit_axes((self._tiling.shard_axes,))

        def enter(spec: Spec, x: Tensor) -> Tensor:
            return manual.enter(x, mesh, pad(spec, len(x.shape))).value

        def leave(spec: Spec, x: Tensor) -> Tensor:
            shard = Shard(x, frozenset(axes), tuple(x.shape), x.dtype)
            return manual.leave(shard, mesh, pad(spec, len(x.shape)))

        tiles = keras.tree.map_structure(functools.partial(enter, ((), axes)), tiles)
        sums, stacks = loop([enter((), x) for x in weights], tiles)
        return [leave((axes,), x) for x in sums], [leave(((), axes), x) for x in stacks]

    def _measure(
        self,
        measures: Sequence[Measure],
        labels: dict[int, Tensor],
        hidden: list[Tensor],
        weights: Iterator[Tensor],
    ) -> list[Tensor]:
        tiling, tiles = self._tiling, []
        for head, x in zip(self._heads, hidden, strict=True):
            logits = head.project(x, [next(weights) for _ in head.weights])
            if not backend().autodiff.CAN_VECTORIZE and not self._runs_on_shards:
                # Or else the projection's gradient is made whole.
                spec = tiling.token_axes, tiling.class_axes
                logits = constrain_gradient(logits, tiling.mesh, spec)
            tiles.append(logits)
        values = (measure.function(labels.get(n), *tiles) for n, measure in enumerate(measures))
        return [ops.reshape(x, hidden[0].shape[:1]) for x in values]

    def _constrain(self, x: Tensor, spec: Spec) -> Tensor:
        mesh = self._tiling.mesh
        return constrain(x, mesh, pad(spec, len(x.shape))) if len(mesh.devices) > 1 else x

    def _as_stored(self, x: Tensor, weight: Weight) -> Tensor:
        return x if weight.stored is None else self._constrain(x, weight.stored)

    def _spec_in_loop(self, weight: Tensor) -> Spec:
        classes, shape = self._heads[0].classes, tuple(weight.shape)
        spec = replicated(len(shape))
        return (
            replace(spec, shape.index(classes), self._tiling.class_axes)
            if classes in shape
            else spec
        )

    def _zeros_for(self, weight: Tensor) -> Tensor:
        dtype = keras.backend.result_type(ops.dtype(weight), "float32")
        return ops.zeros((self._sums, *weight.shape), dtype)

    def _terms(self, gradient: Tensor, spec: Spec) -> Tensor:
        if self._sums == self._groups:
            return gradient
        mesh, axes = self._tiling.mesh, self._tiling.token_axes
        return backend().autodiff.by_replica(ops.squeeze(gradient, 0), mesh, axes, spec)

    def _per_group(self, x: Tensor, spec: Spec) -> Tensor:
        if self._runs_on_shards:
            return x
        return self._constrain(x, (self._tiling.token_axes if self._sums > 1 else (), *spec))

    def _cut(self, x: Tensor, tokens: Shape) -> Tensor:
        """Reshapes to (tiles, shards, rows, ...). Padding has the label 0 and the weight 0."""
        tiling, rest = self._tiling, tuple(x.shape[len(tokens) :])
        each = -(-math.prod(tokens) // tiling.shards)
        if blocks := self._blocks(tokens):
            x = ops.swapaxes(ops.reshape(x, (*blocks, *rest)), 1, 2)
            x = self._constrain(x, self._tiling.grid_spec)
        x = _padded(ops.reshape(x, (-1, *rest)), 0, each * tiling.shards)
        x = self._constrain(ops.reshape(x, (tiling.shards, each, *rest)), (tiling.shard_axes,))
        x = _padded(x, 1, tiling.tiles * tiling.rows)
        x = ops.reshape(x, (tiling.shards, tiling.tiles, tiling.rows, *rest))
        return self._constrain(ops.swapaxes(x, 0, 1), ((), tiling.shard_axes))

    def _join(self, stack: Tensor, tokens: Shape) -> Tensor:
        tiling, rest, count = self._tiling, tuple(stack.shape[3:]), math.prod(tokens)
        x = ops.swapaxes(self._constrain(stack, ((), tiling.shard_axes)), 0, 1)
        x = ops.reshape(x, (tiling.shards, -1, *rest))[:, : -(-count // tiling.shards)]
        x = ops.reshape(x, (-1, *rest))[:count]
        if blocks := self._blocks(tokens):
            x = ops.reshape(x, (blocks[0], blocks[2], blocks[1], blocks[3], *rest))
            x = ops.swapaxes(self._constrain(x, self._tiling.grid_spec), 1, 2)
        return ops.reshape(x, (*tokens, *rest))

    def _blocks(self, tokens: Shape) -> tuple[int, int, int, int] | None:
        """(shards, rows, shards, tokens), if a device's tokens are not consecutive in the batch."""
        down, across = map(self._tiling.mesh.count, self._tiling.grid_spec)
        if across == 1 or len(tokens) < 2 or tokens[0] % down or tokens[1] % across:
            return None
        return down, tokens[0] // down, across, math.prod(tokens[1:]) // across

    def _gather(self, x: Tensor) -> Tensor:
        """From (shards, rows, ...) to (groups, all their rows, ...)."""
        if self._runs_on_shards:
            return x
        axes = self._tiling.token_axes
        x = self._constrain(x, (self._tiling.shard_axes,))
        x = ops.reshape(x, (self._groups, -1, *x.shape[2:]))
        return self._constrain(x, (axes,) if self._groups > 1 else ((), axes))

    def _scatter(self, x: Tensor) -> Tensor:
        if self._runs_on_shards:
            return x
        x = ops.reshape(x, (self._tiling.shards, self._tiling.rows, *x.shape[2:]))
        return self._constrain(x, (self._tiling.shard_axes,))


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    widths = [(0, size - own if index == dim else 0) for index, own in enumerate(x.shape)]
    return x if x.shape[dim] == size else ops.pad(x, widths)
