"""Looking at the batches that a step function is about to take."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras

from keras_dist import compat


class Replay(Iterator[Any]):
    def __init__(self, items: list[Any], source: Any) -> None:
        self._items, self._remaining = items, iter(items)
        if hasattr(source, "element_spec"):
            self.element_spec = source.element_spec

    def __next__(self) -> Any:
        return next(self._remaining)

    def again(self) -> "Replay":
        return Replay(self._items, self)


def peek(model: Any, iterator: Any) -> tuple[list[Any], Replay]:
    """The batches of one execution, and an iterator that stands for `iterator` in it."""
    stacks = compat.stacks_batches(model)
    items = list(itertools.islice(iterator, 1 if stacks else model.steps_per_execution))
    if not items:
        raise StopIteration
    return _unstacked(items[0]) if stacks else items, Replay(items, iterator)


def _unstacked(stack: Any) -> list[Any]:
    if type(stack).__name__ == "PartialBatchList":
        return list(stack)
    import jax  # noqa: PLC0415

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stack)
    return [one] * rows_of(stack)


def rows_of(batch: Any) -> int:
    return next((x.shape[0] for x in keras.tree.flatten(batch) if len(getattr(x, "shape", ()))), 1)


def elements_of(batch: Any) -> int:
    """Of a ragged tensor, only the sizes that are known count."""
    shapes = (x.shape for x in keras.tree.flatten(batch) if hasattr(x, "shape"))
    return sum(math.prod(size for size in shape if size is not None) for shape in shapes)


def shapes_of(batch: Any) -> str:
    """A key that batches share if one trace serves them."""
    return repr([getattr(x, "shape", None) for x in keras.tree.flatten(batch)])
