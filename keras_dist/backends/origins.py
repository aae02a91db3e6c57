"""Descriptions of the op that made a traced tensor, from which any element can be recomputed."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from keras_dist.core.types import Tensor


class Elementwise(NamedTuple):
    """An elementwise op, whose operands broadcast as in NumPy."""

    function: Callable[..., Tensor]
    """The op. Equal ops compare equal, so that identical layers can share code."""
    operands: Sequence[Tensor]
    kind: Literal["add", "cast", "divide", "multiply", "select", "subtract", "tanh"] | None = None


class View(NamedTuple):
    """A copy, transposition, broadcast or slice."""

    operand: Tensor
    dims: Sequence[int | None]
    """The result's dimension for each of the operand's, or None if it is dropped."""
    starts: Sequence[int | Tensor] = ()


class Reshaped(NamedTuple):
    operand: Tensor


class Lookup(NamedTuple):
    table: Tensor
    places: Sequence[int | Tensor]
    """For each table dimension: the result's dimension, or indices of the result's rank."""


class Concatenated(NamedTuple):
    operands: Sequence[Tensor]
    dim: int


class Opaque(NamedTuple):
    name: str


Origin: TypeAlias = Elementwise | View | Reshaped | Lookup | Concatenated | Opaque


def same_as(x: Tensor) -> View:
    return View(x, range(len(x.shape)))


def along(dim: int, shape: Sequence[int]) -> list[int]:
    """Returns the shape in which a vector broadcasts along `dim` of `shape`."""
    return [size if own == dim else 1 for own, size in enumerate(shape)]
