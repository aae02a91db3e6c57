"""Variables that have a shape and a layout but no memory, for compiling a step without running."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from keras_dist import compat

_describing: contextvars.ContextVar[bool] = contextvars.ContextVar("describing", default=False)


@contextlib.contextmanager
def described() -> Iterator[None]:
    """Meanwhile a stand-in's value is its `ShapeDtypeStruct`. Otherwise it is zeros."""
    token = _describing.set(True)
    try:
        yield
    finally:
        _describing.reset(token)


def adopt(variable: Any) -> None:
    """Only this variable changes its behaviour, so real ones pay nothing."""
    if not hasattr(variable, "_holds_no_memory"):
        variable.__class__ = _stand_in_class(variable.__class__)


@functools.cache
def _stand_in_class(base: Any) -> type:
    class StandIn(base):
        _holds_no_memory = True

        @property
        def value(self) -> Any:
            if compat.value_in_stateless_scope(self) is not None:
                return super().value
            if _describing.get():
                return self._value
            return self._maybe_autocast(jax.numpy.zeros(self._value.shape, self._value.dtype))

        def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
            return np.zeros(self._value.shape, dtype or self._value.dtype)

        def _direct_assign(self, value: Any) -> None:
            """The value is dropped."""

    return StandIn
