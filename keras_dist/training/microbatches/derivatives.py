"""Follows where a model's own step differentiates by its weights, and replaces the results."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor


class Derivative(NamedTuple):
    """The result of one differentiation."""

    variables: list[keras.Variable]
    gradients: list[Nested]
    """Each is None, a dense tensor, or a sparse one's values and rows."""


class Derivatives:
    """Gives the step the `known` gradients first, and after those its own.

    Its own are multiplied by `tag`, which is 1, so that the trace shows all that depends on them.
    """

    def __init__(
        self, model: keras.Model, state: Nested, known: Sequence[Derivative], tag: Tensor
    ) -> None:
        self.found: list[Derivative] = []
        self.are_nested = self.are_recorded = False
        """Whether some were taken inside another differentiation, or while a tape recorded."""
        self._depth = 0
        self._known, self._tag, self._scope = known, tag, backend().autodiff.scope()
        self._weights = weights = model.trainable_variables
        values = state[0][0] if state else map(compat.stored_value, weights)
        self._by_id = dict(zip(map(id, [*weights, *values]), weights * 2, strict=True))
        self._tagged: dict[int, tuple[Nested, Nested]] = {}

    @contextlib.contextmanager
    def differentiating(self, sources: Sequence[Any]) -> Iterator[None]:
        primals = list(map(backend().autodiff.primal_of, sources))
        self.are_nested |= bool(self._depth and self._weights_of(primals))
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def follows(self, sources: Sequence[Any]) -> bool:
        """Whether these are weights, and their gradients can outlast the code that makes them."""
        is_outermost = not self._depth and backend().autodiff.scope() is self._scope
        return is_outermost and bool(self._weights_of(sources))

    def replace(self, sources: Sequence[Any], gradients: list[Nested]) -> list[Nested]:
        variables, place = self._weights_of(sources), len(self.found)
        own = list(map(backend().autodiff.parts_of, gradients))
        self.found.append(Derivative(variables, own))
        known = self._known[place] if place < len(self._known) else None
        if known and list(map(id, known.variables)) == list(map(id, variables)):
            given = zip(variables, known.gradients, sources, strict=True)
            return [
                assembled(v, x, lambda y, like=like: ops.cast(y, like.dtype))
                for v, x, like in given
            ]
        tagged = [assembled(v, x, self._with_tag) for v, x in zip(variables, own, strict=True)]
        self._tagged |= {id(x): (x, y) for x, y in zip(tagged, gradients, strict=True)}
        return tagged

    def is_unchanged(self, value: Nested) -> bool:
        return value is None or id(value) in self._tagged

    def untagged(self, value: Nested) -> Nested:
        return self._tagged[id(value)][1] if id(value) in self._tagged else value

    def _with_tag(self, x: Tensor) -> Tensor:
        return x * ops.cast(self._tag, x.dtype)

    def _weights_of(self, sources: Sequence[Any]) -> list[keras.Variable]:
        """A list with the shapes of all weights stands for them, as when they are cast first."""
        if all(id(x) in self._by_id for x in sources):
            return [self._by_id[id(x)] for x in sources]
        shapes = [[tuple(getattr(x, "shape", ())) for x in own] for own in (sources, self._weights)]
        return self._weights if len(sources) > 1 and shapes[0] == shapes[1] else []


def assembled(variable: keras.Variable, parts: Nested, change: Function = lambda x: x) -> Nested:
    """Returns a gradient as the backend has it, with `change` applied to its values."""
    if isinstance(parts, tuple):
        return backend().autodiff.sparse_gradient(change(parts[0]), parts[1], variable.shape)
    return None if parts is None else change(parts)
