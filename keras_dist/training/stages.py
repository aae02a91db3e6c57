"""The three stages of a train step: gradients, accumulation and update.

The model's `train_step`, be it Keras's or its own, runs as it is written. The gradient stage ends
wherever that code calls an optimizer, so the same stages serve any backend and any number of them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras

from keras_dist.core.types import Function, Nested, Tensor, Transform
from keras_dist.runtime.trace import current_trace, tracing


class Gradients(NamedTuple):
    """One call of an optimizer that has not happened yet."""

    optimizer: keras.Optimizer
    values: list[Tensor]
    weights: list[Tensor] | None
    """The variables, or their values in a stateless call. None is all that it was built for."""
    slots: list[Tensor] | None
    """The values of the optimizer's variables, in a stateless call."""
    method: Function


Update: TypeAlias = Callable[[Gradients], Nested]
"""Returns what the optimizer's method returns: in a stateless call, the new weights and slots."""


def compute_gradients(train_step: Function, receive: Update, *arguments: Nested) -> Nested:
    """The gradient stage. It runs `train_step`, with `receive` in place of each optimizer."""
    with tracing(receive_gradients=receive):
        return train_step(*arguments)


def whole_batch(gradients: Function, update: Update, transform: Transform) -> Function:
    """The accumulation stage of a batch that runs in one piece, which passes each gradient on."""
    return transform(functools.partial(gradients, update))


def apply_gradients(gradients: Gradients) -> Nested:
    """The update stage."""
    optimizer, values, weights, slots, method = gradients
    return method(optimizer, *[slots] * (slots is not None), values, weights)


class Stages(NamedTuple):
    gradients: Function = compute_gradients
    accumulation: Callable[[Function, Update, Function], Function] = whole_batch
    update: Update = apply_gradients

    def around(self, train_step: Function, transform: Function) -> Function:
        """Returns the whole step. `transform` wraps the gradient stage, as `Step.inside` does."""
        gradients = functools.partial(self.gradients, train_step)
        return self.accumulation(gradients, self.update, transform)


def hand_over(method: Function, /, *args: object, **kwargs: object) -> Nested:
    """Intercepts an optimizer's `apply` and `stateless_apply`, to end the gradient stage."""
    given = inspect.signature(method).bind(*args, **kwargs).arguments
    optimizer, values = given.pop("self"), given.pop("grads")
    weights, slots = (given.pop(x, None) for x in ("trainable_variables", "optimizer_variables"))
    weights, receive = (
        weights if weights is None else list(weights),
        current_trace().receive_gradients,
    )

    def call(*own: object) -> Nested:
        with tracing(
            receive_gradients=None
        ):  # One method calls the other, or an inner optimizer's.
            return method(*own, **given)

    return (receive or apply_gradients)(Gradients(optimizer, list(values), weights, slots, call))
