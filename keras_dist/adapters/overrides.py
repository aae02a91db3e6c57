"""Detects user overrides that make it unsafe to replace part of a layer's method.

A method's dependencies are the names in its code, followed transitively.
"""

import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.compat.patch import unwrapped

_LIBRARIES = ("keras", "keras_hub")


def obstacle(layer: object, base: type, method: str, *, is_running: bool = False) -> str | None:
    """Returns why `base.method` may act differently on `layer`. `is_running` exempts `method`."""
    names = relied_on(base, method) - {method} if is_running else relied_on(base, method)
    subclasses = [kind for kind in type(layer).__mro__ if kind not in base.__mro__]
    for name in sorted(names):
        own, stock = vars(layer).get(name), inspect.getattr_static(base, name, None)
        if owner := next((kind for kind in subclasses if name in vars(kind)), None):
            return f"{owner.__name__} overrides `{name}`"
        if callable(stock) and own is not None:
            return f"its `{name}` has been replaced"
        if (function := _function_of(stock)) and not is_from_keras(function):
            return f"`{base.__name__}.{name}` has been replaced"
        if backend().arrays.is_tensor(own) and not isinstance(own, keras.Variable):
            return f"its `{name}` is a tensor, and not a weight"
    return None


@functools.cache
def relied_on(base: type, method: str) -> frozenset[str]:
    found, pending = set[str](), [method, "__getattribute__"]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            for kind in base.__mro__:  # It may call `super()`.
                function = _function_of(vars(kind).get(name))
                pending += _names_in(function.__code__) if function else ()
    return frozenset(found)


def is_from_keras(function: object) -> bool:
    """Whether Keras or KerasHub defines `function`, by its file: a wrapper can fake its module."""
    code = getattr(unwrapped(function), "__code__", None)
    files = (sys.modules[name].__file__ or "" for name in _LIBRARIES if name in sys.modules)
    folders = tuple(os.path.dirname(file) + os.sep for file in files)
    return code is not None and code.co_filename.startswith(folders)


def is_stock(operation: keras.Operation) -> bool:
    """Whether calling the operation runs only Keras's or KerasHub's code."""
    kind = type(operation)
    given = (x for name, x in vars(operation).items() if callable(x) and name != "build")
    return (
        all(map(is_from_keras, given))
        and not (isinstance(operation, keras.Layer) and compat.sublayers(operation))
        and obstacle(operation, kind, "call") is None
    )


def _function_of(attribute: object) -> FunctionType | None:
    function = unwrapped(attribute.fget if isinstance(attribute, property) else attribute)
    return function if isinstance(function, FunctionType) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
        elif isinstance(inner, str) and inner.isidentifier():  # May be a `getattr` name.
            yield inner
