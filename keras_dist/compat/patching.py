"""Replacing Keras's functions with wrappers that call them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from keras_dist import compat

Wrapper = Callable[..., Any]
"""Takes the wrapped function, and then its arguments."""


def wrapped(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Keras reads constructors' arguments with `getfullargspec`, which does not look through.
    hook.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    # Autograph would rewrite the hook, and through it Keras's code that it otherwise leaves alone.
    hook.autograph_info__ = None  # type: ignore[attr-defined]
    return hook


class Hooks:
    """Collects replacements, so that none is made before all are known to fit."""

    def __init__(self) -> None:
        self._pending: dict[tuple[Any, str], Any] = {}
        self._made: dict[tuple[Any, Wrapper], Any] = {}

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        current = self._pending.get((owner, name)) or getattr(owner, compat.name_in(owner, name))
        # A function that Keras has under several names stays one function.
        hook = self._made.setdefault((current, wrapper), wrapped(current, wrapper))
        self._pending[owner, name] = hook

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._pending[owner, name] = value

    def apply(self) -> None:
        for (owner, name), value in self._pending.items():
            setattr(owner, name, value)
