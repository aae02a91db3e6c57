"""Recognizes attention that a layer writes out itself, as a matmul, a softmax and a matmul."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.backends.origins import Concatenated, Elementwise
from keras_dist.core.types import Tensor
from keras_dist.ops.attention import op
from keras_dist.ops.attention.formulas import COLUMNS, ROWS, Builder, Cast, Index, Slot


class Product(NamedTuple):
    """A traced matmul or two-operand einsum."""

    operands: Sequence[Tensor]
    labels: Sequence[str]
    """The einsum subscripts of each operand, and then of the result."""
    result: Tensor


def product_of(equation: str | None, operands: Sequence[Tensor], result: Tensor) -> Product | None:
    """Describes an einsum, or a matmul if `equation` is None, unless it cannot be attention's."""
    if equation is None:
        leading = string.ascii_uppercase[: len(result.shape) - 2]
        equation = f"{leading}ij,{leading}jk->{leading}ik"
    labels, tensors = equation.replace("->", ",").replace(" ", "").split(","), [*operands, result]
    if len(operands) != 2 or len(labels) != 3 or not all(map(backend().arrays.is_tensor, tensors)):
        return None
    pairs = zip(labels, tensors, strict=True)
    is_plain = all(len(set(own)) == len(own) == len(x.shape) > 2 for own, x in pairs)
    return Product(operands, labels, result) if is_plain and "." not in equation else None


@dataclass
class Notes:
    """The matmuls, softmaxes and repeats traced in one call of a layer, by their results' ids."""

    products: dict[int, Product] = field(default_factory=dict)
    softmaxes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The output and input of each large softmax that has not been replaced."""
    repeats: dict[int, tuple[Tensor, Tensor, int]] = field(default_factory=dict)
    """The result, its source, and the dimension along which that was repeated."""

    def without_repeats(self, x: Tensor, dim: int) -> Tensor:
        """Undoes a repeat of grouped heads along `dim`, so that no copies are sent or stored."""
        _, source, along = self.repeats.get(id(x), (None, None, None))
        return source if along == dim else x


def builder_for(shape: Sequence[int]) -> tuple[Builder, Index]:
    """Returns a builder for a (batch, *heads, rows, columns) tensor, and that tensor's index."""
    builder = Builder((shape[0], math.prod(shape[1:-2]), *shape[-2:]))
    batch, heads = builder.axes[:ROWS]
    return builder, (batch, *builder.unravel(heads, shape[1:-2]), *builder.axes[ROWS:])


class Recognizer:
    """Walks back from a matmul to see whether it multiplies attention weights by values."""

    def __init__(self, notes: Notes, last: Product) -> None:
        self._notes, self._last = notes, last
        self.builder, self._index = builder_for(tuple(last.operands[0].shape))
        self._softmax: tuple[Tensor, Index] | None = None
        self._first: Product | None = None
        self.path = ""
        """Which implementation computes the recognized attention, and why."""

    def attention(self, split: op.Split) -> Tensor | None:
        """Returns the matmul's result from sharded attention, or None to keep the layer's own."""
        builder, last = self.builder, self._last
        own, _, made = last.labels
        value = self._keyed(last.operands[1], last.labels[1], own)
        if value is None or set(made) - set(last.labels[1]) - set(own) or own[-1] in made:
            return None
        weights = builder.read(last.operands[0], self._index, self._at_softmax)
        if self._softmax is None or not builder.is_linear(weights):
            return None
        softmax, index = self._softmax
        logits, sink = _without_sink(self._notes.softmaxes[id(softmax)][1], builder.shape[COLUMNS])
        scores = builder.read(logits, index, self._at_product)
        if self._first is None or (pair := self._query_and_key(self._first)) is None:
            return None
        sink = sink if sink is None else ops.reshape(sink, builder.shape[:COLUMNS])
        labels = own[:-1] + _rest(last.labels[1], own)
        if logits.shape[-1] != builder.shape[COLUMNS] or set(made) != set(labels):
            return None
        operands, formulas = op.Operands(*pair, value), op.Formulas(scores, weights, sink)
        use_kernels = keras.config.is_flash_attention_enabled() is not False
        result, self.path = op.attend(split, builder, operands, formulas, use_kernels)
        del self._notes.softmaxes[id(softmax)]
        if result is None:
            return None
        result = ops.reshape(result, (*last.operands[0].shape[:-1], -1))
        return ops.cast(ops.transpose(result, list(map(labels.index, made))), last.result.dtype)

    def _at_softmax(self, x: Tensor, index: Index) -> Slot | None:
        is_new = self._softmax is None and id(x) in self._notes.softmaxes
        if not is_new or not self._is_aligned(x, index):
            return None
        self._softmax = x, index
        return self._argument_like(x)

    def _at_product(self, x: Tensor, index: Index) -> Slot | None:
        is_new = self._first is None and id(x) in self._notes.products
        columns = self.builder.shape[COLUMNS]
        if not is_new or x.shape[-1] != columns or not self._is_aligned(x, index):
            return None
        self._first = self._notes.products[id(x)]
        return self._argument_like(x)

    def _argument_like(self, x: Tensor) -> Slot:
        dtype = keras.backend.standardize_dtype(x.dtype)
        return self.builder.apply(Cast(dtype), self.builder.argument, kind="cast")

    def _is_aligned(self, x: Tensor, index: Index) -> bool:
        """Whether each element of `x` has the same position as the attention weight it feeds."""
        weights = self._last.operands[0]
        return index == self._index and tuple(x.shape[:-1]) == tuple(weights.shape[:-1])

    def _query_and_key(self, first: Product) -> tuple[Tensor, Tensor] | None:
        scores = first.labels[2]
        pairs = list(zip(first.operands, first.labels, strict=False))
        (query, labels), key = pairs if scores[-2] in first.labels[0] else pairs[::-1]
        width = _rest(labels, scores)
        is_query = set(labels) == {*scores[:-1], *width} and len(width) == 1
        if not is_query or _rest(key[1], scores) != width:
            return None
        query = ops.transpose(query, list(map(labels.index, scores[:-1] + width)))
        keys = self._keyed(*key, scores)
        if keys is None or tuple(query.shape[:-1]) != tuple(first.result.shape[:-1]):
            return None
        return ops.reshape(query, (*self.builder.shape[:COLUMNS], -1)), keys

    def _keyed(self, x: Tensor, labels: str, scores: str) -> Tensor | None:
        """Returns keys or values as (batch, groups, columns, width), or None if they do not fit."""
        width, heads = _rest(labels, scores), scores[1:-2]
        if len(width) != 1 or scores[-2] in labels or not {scores[0], scores[-1]} <= set(labels):
            return None
        sizes = [x.shape[labels.index(label)] if label in labels else 1 for label in heads]
        full = list(self._last.operands[0].shape[1:-2])
        shared = next((dim for dim, size in enumerate(sizes) if size != full[dim]), len(full))
        batch, columns = (x.shape[labels.index(scores[dim])] for dim in (0, -1))
        if math.prod(sizes[shared:]) > 1 or (batch, columns) != self.builder.shape[::COLUMNS]:
            return None  # Only consecutive heads may share a group.
        if len(heads) == 1 and heads in labels:
            x = self._notes.without_repeats(x, labels.index(heads))
        order = [labels.index(label) for label in scores + width if label in labels]
        return ops.reshape(ops.transpose(x, order), (batch, -1, columns, x.shape[order[-1]]))


def _rest(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _without_sink(logits: Tensor, columns: int) -> tuple[Tensor, Tensor | None]:
    """Splits off the attention sink: an extra column that some layers append for the softmax."""
    if logits.shape[-1] != columns + 1:
        return logits, None
    origin = backend().origins.origin_of(logits)
    is_shift = isinstance(origin, Elementwise) and origin.kind == "subtract"
    if isinstance(origin, Elementwise) and is_shift and origin.operands[1].shape[-1] == 1:
        return _without_sink(origin.operands[0], columns)  # A softmax ignores such a shift.
    if isinstance(origin, Concatenated) and [x.shape[-1] for x in origin.operands] == [columns, 1]:
        return origin.operands[0], origin.operands[1]
    return logits, None
