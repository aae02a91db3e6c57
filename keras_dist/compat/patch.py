"""A row of the patch table, and seeing through the wrappers that the table installs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from keras_dist.core.types import Function

WRAPPER = "keras_dist_wrapper"
"""The attribute by which one of our wrappers points to itself."""


@dataclass(frozen=True, eq=False)
class Patch:
    targets: str | Sequence[str] | Callable[[], Iterable[tuple[object, str]]]
    """Each is "module:attribute", followed for a private one by its first parameters in brackets.

    A function finds owners and names among the modules that are loaded by now.
    """
    interceptor: Function
    """Takes the next function to call, which is at last the original, and then the arguments."""
    reason: str
    when: Callable[[], object] = lambda: True
    """Until it is true, the row waits for a later installation."""
    applies: Callable[[Any], object] | None = field(default=None, kw_only=True)
    """Gets a call's first argument. Where it is false, the call goes past the interceptor."""
    action: Literal["wrap", "replace", "add"] = field(default="wrap", kw_only=True)
    """To replace, `interceptor` makes a new value from the old, and to add, from the name."""
    optional: int | None = field(default=None, kw_only=True)
    """Marks a workaround, which logs at this level and steps aside if its target has changed.

    Its target must be safe to call a second time.
    """


def unwrapped(function: Any) -> Any:
    """Returns the function without our wrapper. Wrappers that others have put around it stay."""
    is_ours = function is not None and getattr(function, WRAPPER, None) is function
    return function.__wrapped__ if is_ours else function
