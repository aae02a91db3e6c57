"""A value that holds for the duration of a `with` block, in one thread."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Held = TypeVar("Held")


class Scoped(Generic[Held]):
    def __init__(self, default: Held) -> None:
        self._variable = contextvars.ContextVar("scoped", default=default)
        self.get: Callable[[], Held] = self._variable.get

    @contextlib.contextmanager
    def set(self, value: Held) -> Iterator[None]:
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)
