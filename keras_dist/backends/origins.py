"""How a traced tensor was computed, in terms that say how to compute any one element of it."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from keras_dist.core.types import Tensor


class Elementwise(NamedTuple):
    """The operands broadcast as in NumPy."""

    function: Callable[..., Tensor]
    """Equal for equal ops, so that like layers can share their code."""
    operands: Sequence[Tensor]
    kind: Literal["add", "cast", "divide", "multiply", "select", "subtract", "tanh"] | None = None


class View(NamedTuple):
    """A copy, transposition, broadcast or slice."""

    operand: Tensor
    dims: Sequence[int | None]
    """For each of the operand's dimensions, the result's that runs along it, if one does."""
    starts: Sequence[int | Tensor] = ()


class Reshaped(NamedTuple):
    operand: Tensor


class Lookup(NamedTuple):
    table: Tensor
    places: Sequence[int | Tensor]
    """For each of the table's dimensions: one of the result's, or indices of the result's rank."""


class Concatenated(NamedTuple):
    operands: Sequence[Tensor]
    dim: int


class Opaque(NamedTuple):
    name: str


Origin: TypeAlias = Elementwise | View | Reshaped | Lookup | Concatenated | Opaque


def same_as(x: Tensor) -> View:
    return View(x, range(len(x.shape)))


def along(dim: int, shape: Sequence[int]) -> list[int]:
    """The shape in which a vector broadcasts along that dimension."""
    return [size if own == dim else 1 for own, size in enumerate(shape)]
