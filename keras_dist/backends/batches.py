"""Helpers that inspect the batches of a step."""

import itertools
import math
from collections.abc import Iterator

import keras

from keras_dist.core.types import Nested


class Replay(Iterator[Nested]):
    """An iterator over items that were already taken from `source`."""

    def __init__(self, items: list[Nested], source: Iterator[Nested]) -> None:
        self._remaining = iter(items)
        self.element_spec = getattr(source, "element_spec", None)

    def __next__(self) -> Nested:
        return next(self._remaining)


def take(iterator: Iterator[Nested], count: int) -> list[Nested]:
    """Returns up to `count` items, or raises `StopIteration`, which ends Keras's epoch."""
    return [next(iterator), *itertools.islice(iterator, count - 1)]


def rows_of(batch: Nested) -> int:
    return next((x.shape[0] for x in keras.tree.flatten(batch) if len(getattr(x, "shape", ()))), 1)


def elements_of(batch: Nested) -> int:
    """Counts a batch's elements, ignoring dimensions of unknown size."""
    shapes = (x.shape for x in keras.tree.flatten(batch) if hasattr(x, "shape"))
    return sum(math.prod(size for size in shape if size is not None) for shape in shapes)


def longest_of(batch: Nested, dims: slice = slice(1, None)) -> int:
    """Returns the largest size that any tensor of the batch has in `dims`."""
    shapes = (tuple(getattr(x, "shape", ()))[dims] for x in keras.tree.flatten(batch))
    return max((size or 1 for shape in shapes for size in shape), default=1)


def shapes_of(batch: Nested) -> str:
    """Returns the batch's shapes as a cache key."""
    return repr([getattr(x, "shape", None) for x in keras.tree.flatten(batch)])
