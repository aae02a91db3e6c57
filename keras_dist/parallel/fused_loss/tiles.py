"""One loop over tiles of tokens, which gives their losses and metrics, and the gradients too.

A tile runs the head's own `call` and Keras's own loss and metrics, so the numbers are Keras's. The
gradients are taken in the same pass, because computing the logits again would cost a third more.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.protocol import Shard
from keras_dist.core.spec import Spec, pad, replace, replicated
from keras_dist.core.types import Function, Nested, Shape, Tensor
from keras_dist.model.records import variable_record
from keras_dist.parallel.fused_loss.heads import Logits, classes_of
from keras_dist.parallel.fused_loss.tiling import Tiling
from keras_dist.sharding.tensor_layout import constrain, constrain_gradient


class Measure(NamedTuple):
    """A loss or a metric, before its reduction."""

    function: Callable[[Tensor, Tensor], Tensor]
    labels: Tensor


class Results(NamedTuple):
    values: list[Tensor]
    """For each measure, one number for each token."""
    operands: list[Tensor]
    gradients: list[Tensor]
    """Of the weighted sum of the first measure, for each operand."""


class TiledHead:
    def __init__(self, logits: Logits, tokens: Shape, tiling: Tiling, knows_layouts: bool) -> None:
        """`knows_layouts` is false while the variables' layouts are yet to be planned."""
        self._logits, self._tiling, self._knows_layouts = logits, tiling, knows_layouts
        head = logits.head
        self._hidden = ops.reshape(head.hidden, (*tokens, head.hidden.shape[-1]))
        with head.scopes():
            with compat.inner_stateless_scope((), ()) as scope:
                head.call(head.hidden)  # An untied embedding has a table that it does not use here.
            self._variables = list(scope.read.values())
            # In the compute dtype, so that it is the narrow copy that travels.
            self._weights = [
                self._as_stored(backend().arrays.read(v.value), v) for v in self._variables
            ]
        can_vectorize = backend().autodiff.CAN_VECTORIZE
        self._groups = tiling.mesh.count(tiling.token_axes) if can_vectorize else 1
        self._runs_on_shards = not can_vectorize and not tiling.class_axes and knows_layouts
        """Whether each device runs a loop of its own, where they cannot be one vectorized loop."""

    def run(self, measures: Sequence[Measure], token_weights: Tensor | None) -> Results:
        """With no `token_weights`, no gradient is taken."""
        autodiff, hidden = backend().autodiff, self._hidden
        tokens, is_training = tuple(hidden.shape[:-1]), token_weights is not None
        trained = [i for i, v in enumerate(self._variables) if v.trainable and is_training]
        specs = list(map(self._spec_in_loop, self._variables))
        weights = list(map(self._constrain, map(ops.stop_gradient, self._weights), specs))

        def one_group(
            weights: list[Tensor], hidden: Tensor, labels: list[Tensor], scales: Tensor
        ) -> Nested:
            def total(hidden: Tensor, *own: Tensor) -> tuple[Tensor, list[Tensor]]:
                given = (dict(enumerate(weights)) | dict(zip(trained, own, strict=True))).values()
                values = self._measure(measures, labels, hidden, list(given))
                return ops.sum(values[0] * scales), values

            if not is_training:
                return [], total(hidden)[1]
            gradients, values = autodiff.gradient(total, [hidden, *(weights[i] for i in trained)])
            return gradients[1:], [*values, gradients[0]]

        def loop(weights: list[Tensor], tiles: Nested) -> Nested:
            def one_tile(sums: list[Tensor], tile: Nested) -> tuple[list[Tensor], Nested]:
                by_group = autodiff.vmap(functools.partial(one_group, weights))
                gradients, rows = by_group(*keras.tree.map_structure(self._gather, tile))
                sums = [
                    self._per_group(total + ops.cast(gradient, total.dtype), specs[i])
                    for i, total, gradient in zip(trained, sums, gradients, strict=True)
                ]
                return sums, list(map(self._scatter, rows))

            # Each group of devices sums its own tiles' gradients, so they are reduced only once.
            sums = [self._per_group(self._zeros_for(weights[i]), specs[i]) for i in trained]
            return autodiff.scan(one_tile, sums, tiles)

        labels = [ops.reshape(measure.labels, tokens) for measure in measures]
        scales = token_weights if is_training else ops.zeros(tokens)
        parts = (hidden, labels, ops.reshape(scales, tokens))
        tiles = keras.tree.map_structure(lambda x: self._cut(ops.stop_gradient(x), tokens), parts)
        head = self._logits.head.layer
        path = compat.scope_path(head) or head.name
        with keras.name_scope("fused_loss"), backend().tracer.labelled(path):
            run = functools.partial(self._on_shards, loop) if self._runs_on_shards else loop
            sums, stacks = run(weights, tiles)
        joined = [self._join(stack, tokens) for stack in stacks]
        totals = [
            self._as_stored(ops.sum(total, 0), self._variables[i])
            for i, total in zip(trained, sums, strict=True)
        ]
        operands = [hidden, *(self._weights[i] for i in trained)] if is_training else []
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
        labels: list[Tensor],
        hidden: Tensor,
        weights: list[Tensor],
    ) -> list[Tensor]:
        head, rows = self._logits.head, hidden.shape[0]
        tokens = (*[1] * (len(head.hidden.shape) - 2), rows)  # An einsum needs the same rank.
        with head.scopes(), compat.inner_stateless_scope(self._variables, weights):
            logits, tiling = head.call(ops.reshape(hidden, (*tokens, -1))), self._tiling
            if not backend().autodiff.CAN_VECTORIZE and not self._runs_on_shards:
                # Or else the projection's gradient is made whole.
                spec = (*replicated(len(tokens) - 1), tiling.token_axes, tiling.class_axes)
                logits = constrain_gradient(logits, tiling.mesh, spec)
            logits = self._logits.finish(logits)
        return [
            ops.reshape(measure.function(ops.reshape(own, tokens), logits), (rows,))
            for measure, own in zip(measures, labels, strict=True)
        ]

    def _constrain(self, x: Tensor, spec: Spec) -> Tensor:
        return constrain(x, self._tiling.mesh, pad(spec, len(x.shape)))

    def _as_stored(self, x: Tensor, variable: keras.Variable) -> Tensor:
        record = variable_record(variable)
        decision = record.decision if record and self._knows_layouts else None
        return self._constrain(x, decision.spec) if decision else x

    def _spec_in_loop(self, variable: keras.Variable) -> Spec:
        classes, shape = classes_of(self._logits.head.layer), tuple(variable.shape)
        spec = replicated(len(shape))
        return (
            replace(spec, shape.index(classes), self._tiling.class_axes)
            if classes in shape
            else spec
        )

    def _zeros_for(self, weight: Tensor) -> Tensor:
        dtype = keras.backend.result_type(ops.dtype(weight), "float32")
        return ops.zeros((self._groups, *weight.shape), dtype)

    def _per_group(self, x: Tensor, spec: Spec) -> Tensor:
        if self._runs_on_shards:
            return x
        return self._constrain(x, (self._tiling.token_axes if self._groups > 1 else (), *spec))

    def _cut(self, x: Tensor, tokens: Shape) -> Tensor:
        """To (tiles, shards, rows, ...). Padding has the label 0 and the weight 0."""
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
