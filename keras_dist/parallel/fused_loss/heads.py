"""Noting, on a traced tensor of logits, how any tile of it can be computed again."""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor

MANY_CLASSES = 4096
_PROJECTION = re.compile(r"([\w.]*)(\w),(?:\2(\w)|(\w)\2)->\1(?:\3|\4)")
_SOFTMAXES = (keras.activations.softmax, keras.activations.log_softmax)


class Head(NamedTuple):
    """One call of a layer that projects each token to its classes."""

    layer: keras.Layer
    hidden: Tensor
    call: Callable[[Tensor], Tensor]
    scopes: Callable[[], AbstractContextManager[None]]


class Logits(NamedTuple):
    head: Head
    finish: Callable[[Tensor], Tensor]
    """What has been done to the head's output since, such as a cast or a soft cap."""
    is_tokenwise: Callable[[], bool]
    """Whether all of that treats each token alone and alike. Asking takes a trace."""


def classes_of(layer: keras.Operation) -> int:
    """The number that a layer projects to, if it can be a head. Otherwise 0."""
    call, layers = type(layer).call, keras.layers
    if not isinstance(layer, keras.Layer) or layer.quantization_mode == "float8":
        return 0  # That mode keeps a history of each call's largest values.
    if call is layers.Dense.call:
        return layer.units
    if call is layers.ReversibleEmbedding.call:
        return layer.input_dim
    if call is layers.EinsumDense.call and _PROJECTION.fullmatch(layer.equation):
        is_bias_by_class = layer.bias_axes in (None, layer.equation[-1])
        return (layer.partial_output_shape[-1] or 0) if is_bias_by_class else 0
    return 0


def note_call(operation: keras.Operation, arguments: Nested, output: Tensor) -> None:
    args, kwargs = arguments
    if classes_of(operation) >= MANY_CLASSES and len(args) == 1:
        if isinstance(operation, keras.layers.Embedding) and not kwargs.get("reverse"):
            return
        call = operation.quantized_call if operation.quantization_mode else operation.call
        head = Head(operation, args[0], functools.partial(call, **kwargs), compat.captured_scopes())
        activation = getattr(operation, "activation", None)
        is_tokenwise = functools.partial(_keeps_tokens_apart, activation, args[0])
        compat.set_origin(output, Logits(head, lambda tile: tile, is_tokenwise))
    elif compat.origin_of(output) is None and not getattr(operation, "variables", ()):
        note_function(operation.call, arguments, output, _is_softmax(operation, kwargs))


def note_function(function: Function, arguments: Nested, output: Tensor, is_known: bool) -> None:
    """For a function of logits. `is_known` says that it is tokenwise."""
    leaves = keras.tree.flatten(arguments)
    origins = [compat.origin_of(x) if backend().arrays.is_traced(x) else None for x in leaves]
    sources = [(x, origin) for x, origin in zip(leaves, origins, strict=True) if origin]
    if not sources or any(origin.head is not sources[0][1].head for _, origin in sources):
        return

    def apply(value_of: Callable[[Logits], Tensor]) -> Tensor:
        given = [
            value_of(origin) if origin else x for x, origin in zip(leaves, origins, strict=True)
        ]
        args, kwargs = keras.tree.pack_sequence_as(arguments, given)
        with compat.inner_stateless_scope((), ()):  # A loss that it adds has been added.
            return function(*args, **kwargs)

    def is_tokenwise() -> bool:
        return all(origin.is_tokenwise() for _, origin in sources) and (
            is_known
            or backend().autodiff.is_elementwise(lambda x: apply(lambda _: x), sources[0][0])
        )

    def finish(tile: Tensor) -> Tensor:
        return apply(lambda origin: origin.finish(tile))

    compat.set_origin(output, Logits(sources[0][1].head, finish, is_tokenwise))


def _keeps_tokens_apart(activation: Function | None, like: Tensor) -> bool:
    if activation is None or activation in _SOFTMAXES:
        return True
    return backend().autodiff.is_elementwise(activation, like)


def _is_softmax(operation: keras.Operation, kwargs: dict[str, object]) -> bool:
    if type(operation) is keras.layers.Softmax:
        return keras.tree.flatten(operation.axis) == [-1] and kwargs.get("mask") is None
    return type(operation) is keras.layers.Activation and operation.activation in _SOFTMAXES
