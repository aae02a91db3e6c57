"""The paths that compute attention on one device: a kernel, or the plain formula.

Between their two passes they save only the output and `lse`, each row's log-sum-exp.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.lax import dynamic_slice_in_dim, dynamic_update_slice_in_dim

from keras_dist.backends.jax.flops import priced
from keras_dist.backends.jax.kernels.attention import masks
from keras_dist.backends.jax.kernels.attention.calls import Call, Kernel, Operands
from keras_dist.backends.jax.kernels.attention.masks import Rows
from keras_dist.backends.kernels import Pattern, Term
from keras_dist.core.types import Tensor

HIDING = -1e8
"""A term this low masks a key, whatever its score, unless the whole row is masked."""
_BACKWARD_COST = 2.5
"""A flash kernel's backward pass has five matmuls, where the forward pass has two."""


class Inputs(NamedTuple):
    """A path's inputs. Query, key and value are (batch, tokens, heads, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    sink: Tensor
    """An optional extra score with no value, of shape (batch, heads, rows)."""
    leaves: list[Tensor]
    """The inputs of the mask and bias: (batch, heads, rows, columns, entries), any of them 1."""
    rows: Rows | None = None
    """The keys that each query sees. None if the mask is absent or known to be a band."""


@dataclass(frozen=True)
class Changes:
    """The steps from scores to weights: `Scores`, with its terms split into biases and masks."""

    scale: float
    soft_cap: float | None = None
    biases: tuple[Term, ...] = ()
    added_masks: tuple[Term, ...] = ()
    """Additive masks, each expected to be 0 or `HIDING` everywhere."""
    sees: Pattern | None = None
    fill: float = HIDING
    kept: Pattern | None = None
    zeroes_blind_rows: bool = False

    def bias(self, leaves: list[Tensor]) -> Tensor:
        return sum(term.of(leaves) for term in self.biases) if self.biases else None

    def mask(self, leaves: list[Tensor]) -> Tensor:
        parts = [term.of(leaves) == 0 for term in self.added_masks]
        parts += [self.sees(None, leaves)] if self.sees else []
        return functools.reduce(jnp.logical_and, parts, jnp.ones((1,) * 4, bool))

    def rows(self, leaves: list[Tensor], rows: int, columns: int) -> Rows:
        terms = (term.of(leaves) for term in self.added_masks)
        flags = [(x != 0) & ~(x <= HIDING) for x in terms]
        is_irregular = functools.reduce(jnp.logical_or, flags) if flags else None
        found = masks.rows_of(self.mask(leaves), columns, is_irregular)
        return Rows(*(jnp.broadcast_to(x, (*x.shape[:2], rows)) for x in found))

    @property
    def needs_formula_for_blind_rows(self) -> bool:
        """Whether a fully masked row gives something other than zero or the values' mean."""
        return bool(self.added_masks) or bool(self.kept and not self.zeroes_blind_rows)


@dataclass(frozen=True)
class ByFormula:
    """Attention by ordinary ops, which materialize the scores and accept any mask."""

    changes: Changes

    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        changes, (batch, rows, heads, _), groups = self.changes, x.query.shape, x.key.shape[2]
        grouped = x.query.reshape(batch, rows, groups, heads // groups, -1)
        scores = jnp.einsum("btkgh,bskh->bkgts", grouped, x.key, preferred_element_type="float32")
        scores = scores.reshape(batch, heads, rows, -1) * changes.scale
        terms = changes.biases + changes.added_masks
        scores += sum(term.of(x.leaves) for term in terms if not term.follows_cap)
        if changes.soft_cap is not None:
            scores = jnp.tanh(scores / changes.soft_cap) * changes.soft_cap
        scores += sum(term.of(x.leaves) for term in terms if term.follows_cap)
        sees = changes.sees(None, x.leaves) if changes.sees else True
        scores = jnp.where(sees, scores, changes.fill)
        joined = scores if x.sink is None else jnp.concatenate([scores, x.sink[..., None]], -1)
        weights = jax.nn.softmax(joined)[..., : scores.shape[-1]]
        weights = jnp.where(sees, weights, 0) if changes.zeroes_blind_rows else weights
        weights = jnp.where(changes.kept(None, x.leaves), weights, 0) if changes.kept else weights
        weights = weights.astype(x.value.dtype).reshape(batch, groups, heads // groups, rows, -1)
        output = jnp.einsum("bkgts,bskh->btkgh", weights, x.value)
        return output.reshape(batch, rows, heads, -1), jnp.zeros(scores.shape[:3], "float32")

    def backward(self, x: Inputs, output: Tensor, lse: Tensor, upstream: Tensor) -> Inputs:
        def attend(own: Inputs) -> Tensor:
            pairs = zip(own.leaves, x.leaves, strict=True)
            leaves = [given if leaf is None else leaf for leaf, given in pairs]
            return self.forward(own._replace(leaves=leaves))[0]

        return jax.vjp(attend, x._replace(leaves=_floats(x.leaves), rows=None))[1](upstream)[0]


@dataclass(frozen=True)
class ByKernel:
    """Attention by a kernel, adding what kernels lack: sinks, fully masked rows and dropout.

    cuDNN's own dropout would draw other numbers than Keras does. So every head runs twice in one
    call: without the dropped keys, for the output, and with them, for the softmax's denominator.
    """

    changes: Changes
    kernel: Kernel
    call: Call
    share: float = 1
    """The fraction of the scores that the kernel is expected to compute."""

    def fits(self, rows: Rows, columns: int) -> Tensor:
        fits = masks.structure(self.call.form, rows, self.call.band, columns)[1]
        return fits & rows.seen.all() if self.changes.needs_formula_for_blind_rows else fits

    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        with priced(self._flops(x)):
            output, lse = self.kernel.forward(self.call, self._operands(x))
        total = lse
        if self.changes.kept:
            output, (lse, total) = jnp.split(output, 2, 2)[0], jnp.split(lse, 2, 1)
        if x.sink is not None:
            total = jnp.logaddexp(total, x.sink)
        if total is not lse:
            share = _by_token(jnp.exp(lse - total))
            output = jnp.where(share > 0, output * share, 0).astype(output.dtype)
        if (is_blind := self._blind(x)) is not None:
            mean = jnp.repeat(x.value.mean(1, keepdims=True), x.query.shape[2] // x.key.shape[2], 2)
            output = jnp.where(is_blind, 0 if self.changes.zeroes_blind_rows else mean, output)
        return output, total

    def backward(self, x: Inputs, output: Tensor, lse: Tensor, upstream: Tensor) -> Inputs:
        to_mean = sink = None
        if (is_blind := self._blind(x)) is not None:
            if not self.changes.zeroes_blind_rows:
                to_mean = jnp.where(is_blind, upstream, 0).sum(1, keepdims=True, dtype="float32")
            upstream = jnp.where(is_blind, 0, upstream)
        if x.sink is not None:
            gain = jnp.einsum("bthd,bthd->bht", upstream, output, preferred_element_type="float32")
            sink = -jnp.exp(x.sink - lse) * gain
        saved = output, lse, upstream
        if self.changes.kept:
            # The first copies give the softmax's Jacobian its diagonal, and the second the rest.
            saved = _twice(output, 2, first=0), _twice(lse, 1), _twice(upstream, 2)
        with priced(_BACKWARD_COST * self._flops(x)):
            query, key, value, bias = self.kernel.backward(self.call, self._operands(x), *saved)
        if self.changes.kept:
            query, key = (sum(jnp.split(g, 2, 2)) for g in (query, key))
            value = jnp.split(value, 2, 2)[0]
        if to_mean is not None:
            shares = to_mean.reshape(*to_mean.shape[:2], value.shape[2], -1, value.shape[3]).sum(3)
            value += (shares / value.shape[1]).astype(value.dtype)
        return Inputs(query, key, value, sink, self._leaf_gradients(x, bias))

    def _operands(self, x: Inputs) -> Operands:
        (batch, rows, heads, _), columns, call = x.query.shape, x.key.shape[1], self.call
        mask = structure = None
        if call.form == "dense":
            mask = self.changes.mask(x.leaves)
            if x.rows is not None:
                mask |= (x.rows.seen == 0)[..., None] & (jnp.arange(columns) == 0)
        elif call.form != "band" and x.rows is not None:
            found = masks.structure(call.form, x.rows, call.band, columns)[0]
            structure = jax.tree.map(lambda y: jnp.broadcast_to(y, (batch, *y.shape[1:])), found)
        query, key, value = x[:3]
        if self.changes.kept:
            kept = self.changes.kept(None, x.leaves)
            halves = [kept, jnp.ones((), bool)] if mask is None else [kept & mask, mask]
            shape = batch, heads, rows, columns
            mask = jnp.concatenate([jnp.broadcast_to(y, shape) for y in halves], 1)
            query, key, value = _twice(query, 2), _twice(key, 2), _twice(value, 2, second=0)
        return Operands(query, key, value, self._bias(x, x.leaves), _with_sides(mask, x), structure)

    def _bias(self, x: Inputs, leaves: list[Tensor]) -> Tensor:
        if (bias := self.changes.bias(leaves)) is None:
            return None
        bias = _with_sides(bias.astype(self.call.bias_dtype), x)
        return _twice(bias, 1) if self.changes.kept and bias.shape[1] > 1 else bias

    def _leaf_gradients(self, x: Inputs, upstream: Tensor) -> list[Tensor]:
        def bias(floats: list[Tensor]) -> Tensor:
            pairs = zip(floats, x.leaves, strict=True)
            return self._bias(x, [given if leaf is None else leaf for leaf, given in pairs])

        return jax.vjp(bias, _floats(x.leaves))[1](upstream)[0]

    def _blind(self, x: Inputs) -> Tensor:
        if x.rows is None or self.changes.needs_formula_for_blind_rows:
            return None
        return _by_token(x.rows.seen == 0)

    def _flops(self, x: Inputs) -> float:
        copies = 2 if self.changes.kept else 1
        return copies * self.share * dense_flops(x)


@dataclass(frozen=True)
class InChunks:
    """Runs another path on chunks of the examples, heads or rows, to bound its memory."""

    inner: "Path"
    dim: int
    """The dimension of the scores to cut: 0, 1 or 2."""
    size: int
    """The size of a chunk. For heads, it counts key heads."""

    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        def one(index: Tensor, results: list[Tensor]) -> list[Tensor]:
            parts = self.inner.forward(self._chunk(x, x, _dims(x, self.dim), index))
            return [
                dynamic_update_slice_in_dim(whole, part, self._start(x, whole, dim, index), dim)
                for whole, part, dim in zip(results, parts, self._result_dims, strict=True)
            ]

        batch, rows, heads, _ = x.query.shape
        output = jnp.zeros((batch, rows, heads, x.value.shape[3]), x.value.dtype)
        start = [output, jnp.zeros((batch, heads, rows), "float32")]
        return tuple(jax.lax.fori_loop(0, self._count(x), one, start))

    def backward(self, x: Inputs, output: Tensor, lse: Tensor, upstream: Tensor) -> Inputs:
        like = x._replace(leaves=_floats(x.leaves), rows=None)
        dims, (by_token, by_head) = _dims(like, self.dim), self._result_dims

        def one(index: Tensor, sums: Inputs) -> Inputs:
            def add(total: Tensor, part: Tensor, dim: int) -> Tensor:
                if dim < 0:
                    return total + part
                start = self._start(x, total, dim, index)
                part += dynamic_slice_in_dim(total, start, part.shape[dim], dim)
                return dynamic_update_slice_in_dim(total, part, start, dim)

            saved = self._chunk(x, [output, lse, upstream], [by_token, by_head, by_token], index)
            # The last chunk may overlap the previous one. The overlap must count only once.
            each = saved[2].shape[by_token]
            places = self._start(x, upstream, by_token, index) + jnp.arange(each)
            is_new = jnp.expand_dims(places >= index * each, tuple({0, 1, 2, 3} - {by_token}))
            own = self._chunk(x, x, _dims(x, self.dim), index)
            parts = self.inner.backward(own, saved[0], saved[1], jnp.where(is_new, saved[2], 0))
            return jax.tree.map(add, sums, parts, dims)

        # Half precision would ruin sums over many chunks.
        start = jax.tree.map(
            lambda y, d: jnp.zeros(y.shape, "float32" if d < 0 else y.dtype), like, dims
        )
        sums = jax.lax.fori_loop(0, self._count(x), one, start)
        return jax.tree.map(lambda total, y: total.astype(y.dtype), sums, like)

    @property
    def _result_dims(self) -> tuple[int, int]:
        return (0, 2, 1)[self.dim], self.dim

    def _units(self, x: Inputs) -> int:
        return _units(x)[self.dim]

    def _count(self, x: Inputs) -> int:
        return -(-self._units(x) // self.size)

    def _start(self, x: Inputs, tensor: Tensor, dim: int, index: Tensor) -> Tensor:
        units = self._units(x)
        return jnp.minimum(index * self.size, units - self.size) * (tensor.shape[dim] // units)

    def _chunk(self, x: Inputs, tensors: Tensor, dims: Tensor, index: Tensor) -> Tensor:
        def cut(tensor: Tensor, dim: int) -> Tensor:
            if dim < 0:
                return tensor
            size = self.size * tensor.shape[dim] // self._units(x)
            return dynamic_slice_in_dim(tensor, self._start(x, tensor, dim, index), size, dim)

        return jax.tree.map(cut, tensors, dims)


Path: TypeAlias = ByFormula | ByKernel | InChunks


def within(budget: int, path: Path, x: Inputs, held: tuple[int, ...], splits_rows: bool) -> Path:
    """Returns `path`, chunked so that its tensor of shape `held` fits in `budget` entries."""
    entries, chunks = math.prod(held), list[tuple[int, int]]()
    for dim, units in enumerate(_units(x)[: 2 + splits_rows]):
        if entries > budget and units > 1 and held[dim] > 1:
            size = max(budget * units // entries, 1)
            size = -(-units // -(-units // size))  # Evens out the chunk sizes.
            entries, chunks = entries * size // units, [(dim, size), *chunks]
    return functools.reduce(lambda inner, chunk: InChunks(inner, *chunk), chunks, path)


def dense_flops(x: Inputs) -> float:
    """Returns the FLOPs of the forward pass's two matmuls, with nothing skipped."""
    return 2.0 * math.prod(x.query.shape[:3]) * x.key.shape[1] * (x.key.shape[3] + x.value.shape[3])


def _units(x: Inputs) -> tuple[int, int, int]:
    return x.query.shape[0], x.key.shape[2], x.query.shape[1]


def _dims(x: Inputs, dim: int) -> Inputs:
    """Returns each input's dimension that matches `dim` of the scores, or -1."""
    own = jax.tree.map(lambda y: dim if y.shape[dim] > 1 else -1, x)
    of_keys = (0, 2, -1)[dim]
    return own._replace(query=(0, 2, 1)[dim], key=of_keys, value=of_keys)


def _floats(leaves: list[Tensor]) -> list[Tensor]:
    return [x if jnp.issubdtype(x.dtype, jnp.floating) else None for x in leaves]


def _by_token(x: Tensor) -> Tensor:
    """Rearranges (batch, heads, rows) to broadcast against the output."""
    return x.swapaxes(1, 2)[..., None]


def _with_sides(pattern: Tensor, x: Inputs) -> Tensor:
    sides = x.query.shape[1], x.key.shape[1]
    return None if pattern is None else jnp.broadcast_to(pattern, (*pattern.shape[:2], *sides))


def _twice(x: Tensor, dim: int, first: int = 1, second: int = 1) -> Tensor:
    return jnp.concatenate([x if flag else jnp.zeros_like(x) for flag in (first, second)], dim)
