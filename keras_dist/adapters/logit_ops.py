"""Passes the note of how logits are computed through the ops that a user's loss applies to them."""

from typing import Any

import keras

from keras_dist import compat
from keras_dist.adapters.heads import Head
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor


def is_noted(x: object) -> bool:
    return backend().arrays.is_traced(x) and compat.origin_of(x) is not None


def elementwise(original: Function, /, *given: Tensor, **kwargs: object) -> Tensor:
    """Intercepts a cast, or arithmetic with a Python number."""
    x, *args = given
    result, logits = original(x, *args, **kwargs), compat.origin_of(x)
    others = keras.tree.flatten((args, kwargs))
    is_constant = all(isinstance(y, type) or not getattr(y, "shape", ()) for y in others)
    if is_constant and not any(map(_may_vary, others)) and _is_new(result):

        def finish(tile: Tensor) -> Tensor:
            return original(logits.finish(tile), *args, **kwargs)

        compat.set_origin(result, logits._replace(finish=finish))
    return result


def stop_gradient(original: Function, /, *args: Tensor, **kwargs: object) -> Tensor:
    if _is_new(result := original(*args, **kwargs)):
        compat.set_origin(result, compat.origin_of(args[0]).without_gradient())
    return result


def reshape(original: Function, /, *args: Tensor, **kwargs: object) -> Tensor:
    x, result = args[0], original(*args, **kwargs)
    tokens = tuple(result.shape)[:-1]
    if tokens and result.shape[-1] == x.shape[-1] and all(isinstance(n, int) for n in tokens):
        _select(x, result, tokens, lambda hidden: keras.ops.reshape(hidden, (*tokens, -1)))
    return result


def index(original: Function, /, *args: Any, **kwargs: object) -> Tensor:
    """Follows a choice of tokens, as in `logits[:, :-1]`."""
    result, x, where = original(*args, **kwargs), args[0], args[1] if args[1:] else None
    items = where if isinstance(where, tuple) else (where,)
    if items and all(isinstance(y, int | slice | type(...)) for y in items):
        reaches_classes = len(items) >= len(x.shape) or ... in items
        if not reaches_classes or items[-1] in (..., slice(None)):
            _select(x, result, repr(where), lambda hidden: hidden[where])
    return result


def split(original: Function, /, x: Tensor, indices_or_sections: Nested, axis: int = 0) -> Nested:
    parts = original(x, indices_or_sections, axis)
    for number, part in enumerate(parts if axis not in (-1, len(x.shape) - 1) else ()):
        key = repr((indices_or_sections, axis, number))
        _select(x, part, key, lambda own, n=number: original(own, indices_or_sections, axis)[n])
    return parts


def _select(x: Tensor, result: Tensor, key: object, choose: Function) -> None:
    logits = compat.origin_of(x)
    if _is_new(result) and isinstance(logits.head, Head):
        compat.set_origin(result, logits._replace(head=logits.head.part(key, choose)))


def _may_vary(x: object) -> bool:
    return isinstance(x, keras.Variable) or keras.ops.is_tensor(x)


def _is_new(result: Tensor) -> bool:
    return backend().arrays.is_traced(result) and compat.origin_of(result) is None
