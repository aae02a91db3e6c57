"""One layer's attention on one device, by the first of a few paths that fits the batch's mask."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from keras_dist.backends.jax.autodiff import counted, keep
from keras_dist.backends.jax.flops import FIRST_BRANCH, noting_flops
from keras_dist.backends.jax.kernels.attention import paths
from keras_dist.backends.jax.kernels.attention.masks import Band, Rows
from keras_dist.backends.jax.kernels.attention.paths import ByFormula, ByKernel, Changes, Inputs
from keras_dist.core.spec import Axes
from keras_dist.core.types import Function, Nested, Tensor

DENSE_ENTRIES, PLAIN_SCORES = 2**27, 2**25
"""The chunk limits, in entries, for a kernel's mask or bias and for the formula's scores."""
SHARED_READING = 2**28
_SWALLOWED = -1e7
"""Below this log-sum-exp, float32 loses the sum, and a kernel's gradients are too large."""


@dataclass(frozen=True)
class Fused:
    changes: Changes
    options: tuple[ByKernel | ByFormula, ...]
    """The paths to try. The first suits a typical batch, and the last accepts any."""
    reads_mask: bool
    needed_share: float
    """The fraction of the scores that a typical batch leaves unmasked."""
    description: str
    mask_axes: Axes = ()
    """The mesh axes along which the mask is replicated."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor, leaves: Sequence[Tensor]
    ) -> Tensor:
        sink = sink if sink is None else sink.astype("float32")
        return _attend(self, Inputs(query, key, value, sink, list(leaves)))

    def forward(self, x: Inputs) -> tuple[Tensor, Nested]:
        columns = x.key.shape[1]
        index: Tensor = 0
        with counted(0):
            if self.reads_mask:
                rows = self._rows(x)
                fits = [option.fits(rows, columns) for option in self._kernels]
                index = jnp.argmax(jnp.array([*fits[: len(self.options) - 1], True]))
                x, index = x._replace(rows=jax.tree.map(keep, rows)), keep(index)
            branches = [self._path(option, x).forward for option in self.options]
            output, lse = _switch(index, branches, x)
        output, lse = keep(noting_flops(output, self._flops(x))), keep(lse)
        return output, (x, index, output, lse)

    def backward(self, saved: Nested, upstream: Tensor) -> tuple[Inputs]:
        x, index, output, lse = saved
        if self.changes.biases and isinstance(self.options[-1], ByFormula):
            index = jnp.where(lse.min() < _SWALLOWED, len(self.options) - 1, index)
        if len(self.options) == 1 and self._kernels[0].call.is_dense:
            # The barrier makes XLA recompute the dense mask, rather than save it.
            leaves, upstream = jax.lax.optimization_barrier((x.leaves, upstream))
            x = x._replace(leaves=leaves)
        upstream = noting_flops(upstream, 2 * self._flops(x))
        with counted(0):
            branches = [self._path(option, x).backward for option in self.options]
            return (_switch(index, branches, x, output, lse, upstream),)

    def _rows(self, x: Inputs) -> Rows:
        """Summarizes the mask's rows. Devices with the same very long mask split the work."""
        rows, columns, axes = x.query.shape[1], x.key.shape[1], self.mask_axes
        each, rest = divmod(rows, jax.lax.axis_size(axes) if axes else 1)
        if each == rows or rest or rows * columns < SHARED_READING:
            return self.changes.rows(x.leaves, rows, columns)
        start = jax.lax.axis_index(axes) * each
        leaves = [
            jax.lax.dynamic_slice_in_dim(leaf, start, each, 2) if leaf.shape[2] > 1 else leaf
            for leaf in x.leaves
        ]
        own = jnp.stack(self.changes.rows(leaves, each, columns))
        return Rows(*jax.lax.all_gather(own, axes, axis=3, tiled=True))

    @property
    def _kernels(self) -> list[ByKernel]:
        return [option for option in self.options if isinstance(option, ByKernel)]

    def _flops(self, x: Inputs) -> float:
        return self.needed_share * paths.dense_flops(x)

    def _path(self, option: ByKernel | ByFormula, x: Inputs) -> paths.Path:
        (batch, rows, heads, _), columns = x.query.shape, x.key.shape[1]
        if isinstance(option, ByFormula):
            return paths.within(PLAIN_SCORES, option, x, (batch, heads, rows, columns), True)
        call = option.call
        if not call.is_dense:
            return option
        patterns = [self.changes.bias] if call.bias_dtype else []
        patterns += [self.changes.mask] if call.form == "dense" else []
        shapes = (jax.eval_shape(pattern, x.leaves).shape[:2] for pattern in patterns)
        outer = jnp.broadcast_shapes((1, 1), *shapes)
        outer = (batch, 2 * heads) if call.has_dropout else outer
        # A band would count its positions from each chunk's first row.
        splits_rows = call.band == Band()
        return paths.within(DENSE_ENTRIES, option, x, (*outer, rows, columns), splits_rows)


def _switch(index: Tensor, branches: list[Function], *operands: Nested) -> Nested:
    if isinstance(index, int):
        return branches[index](*operands)
    with jax.named_scope(FIRST_BRANCH):
        return jax.lax.switch(index, branches, *operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(fused: Fused, x: Inputs) -> Tensor:
    return fused.forward(x)[0]


_attend.defvjp(Fused.forward, Fused.backward)
