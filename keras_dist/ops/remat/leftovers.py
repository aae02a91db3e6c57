"""Finds the traced tensors that code has stored in attributes and containers."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import keras

from keras_dist.backends import backend
from keras_dist.core.types import Tensor

_NEVER_ENTERED = (str, int, float, type(None), type, ModuleType, FunctionType, MethodType)
_LIBRARIES = ("keras", "keras_dist", "jax", "jaxlib", "tensorflow", "numpy", "logging")
"""Packages whose objects, except layers and containers, hold none of a user's tensors."""


class Place(NamedTuple):
    """An entry of a list, deque or dict that holds a traced tensor, or a tuple with some."""

    holder: Any
    key: Hashable
    value: Any

    @property
    def tensors(self) -> list[Tensor]:
        return list(filter(backend().arrays.is_traced, _items_of(self.value)))

    def refill(self, tensors: Iterator[Tensor]) -> None:
        """Replaces the entry's tensors, bypassing Keras's tracking, which saw the old ones."""
        kind: Any = next(kind for kind in (dict, list, deque) if isinstance(self.holder, kind))
        kind.__setitem__(self.holder, self.key, _rebuilt(self.value, tensors))


def places_in(roots: Sequence[object]) -> dict[tuple[int, Hashable], Place]:
    found, seen, pending = {}, set(), list(roots)
    while pending:
        own = pending.pop()
        if id(own) in seen or isinstance(own, _NEVER_ENTERED):
            continue
        seen.add(id(own))
        if isinstance(own, dict | list | deque):
            for key, value in own.items() if isinstance(own, dict) else enumerate(own):
                if (place := Place(own, key, value)).tensors:
                    found[id(own), key] = place
                pending.append(value)
        elif isinstance(own, tuple):
            pending += own
        elif isinstance(own, keras.Layer) or type(own).__module__.split(".")[0] not in _LIBRARIES:
            pending.append(getattr(own, "__dict__", None))
    return found


def _items_of(value: object) -> Iterator[object]:
    for item in value if isinstance(value, tuple) else ():
        yield from _items_of(item)
    yield value


def _rebuilt(value: Any, tensors: Iterator[Tensor]) -> Any:
    if not isinstance(value, tuple):
        return next(tensors) if backend().arrays.is_traced(value) else value
    return tuple.__new__(type(value), [_rebuilt(item, tensors) for item in value])
