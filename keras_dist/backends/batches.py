"""Looking at the batches that a step function is about to take."""

import itertools
import math
from collections.abc import Iterator

import keras

from keras_dist.core.types import Nested


class Replay(Iterator[Nested]):
    """Gives again the items that were taken from `source`."""

    def __init__(self, items: list[Nested], source: Iterator[Nested]) -> None:
        self._remaining = iter(items)
        self.element_spec = getattr(source, "element_spec", None)

    def __next__(self) -> Nested:
        return next(self._remaining)


def take(iterator: Iterator[Nested], count: int) -> list[Nested]:
    """Up to `count` items. Keras's trainers end an epoch on the `StopIteration` for none."""
    return [next(iterator), *itertools.islice(iterator, count - 1)]


def rows_of(batch: Nested) -> int:
    return next((x.shape[0] for x in keras.tree.flatten(batch) if len(getattr(x, "shape", ()))), 1)


def elements_of(batch: Nested) -> int:
    """Of a ragged tensor, only the sizes that are known count."""
    shapes = (x.shape for x in keras.tree.flatten(batch) if hasattr(x, "shape"))
    return sum(math.prod(size for size in shape if size is not None) for shape in shapes)


def longest_of(batch: Nested, dims: slice = slice(1, None)) -> int:
    """The largest size of those dimensions."""
    shapes = (tuple(getattr(x, "shape", ()))[dims] for x in keras.tree.flatten(batch))
    return max((size or 1 for shape in shapes for size in shape), default=1)


def shapes_of(batch: Nested) -> str:
    """A key that batches share if one trace serves them."""
    return repr([getattr(x, "shape", None) for x in keras.tree.flatten(batch)])
