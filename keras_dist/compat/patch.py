"""`Patch`, a row of the patch table, and unwrapping the functions that the table has wrapped."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from keras_dist.core.types import Function

Wrapped = TypeVar("Wrapped", bound=Function)
WRAPPER = "keras_dist_wrapper"
"""The attribute that marks one of our wrappers. Its value is the wrapper itself."""


@dataclass(frozen=True, eq=False)
class Patch:
    targets: str | Sequence[str] | Callable[[], Iterable[tuple[object, str]]]
    """What to patch, as "module:attribute". A private target adds "(its, first, parameters)".

    A function instead returns (owner, name) pairs from the modules that are loaded by now.
    """
    interceptor: Function
    """The wrapper. It takes the next interceptor or the original, then the call's arguments."""
    reason: str
    when: Callable[[], object] = lambda: True
    """The condition for installing the row. It is checked again at each later installation."""
    applies: Callable[[Any], object] | None = field(default=None, kw_only=True)
    """A test of a call's first argument. If it is false, the call skips the interceptor."""
    action: Literal["wrap", "replace", "add"] = field(default="wrap", kw_only=True)
    """How to patch. `interceptor` maps the old value ("replace") or name ("add") to a new value."""
    optional: int | None = field(default=None, kw_only=True)
    """The log level for a workaround, which is logged and skipped if its target has changed.

    Its target must be safe to call a second time.
    """


def unwrapped(function: Any) -> Any:
    """Returns the function without our wrapper. Wrappers that others have put around it stay."""
    is_ours = function is not None and getattr(function, WRAPPER, None) is function
    return function.__wrapped__ if is_ours else function


def not_for_autograph(function: Wrapped) -> Wrapped:
    """Keeps TensorFlow's AutoGraph from rewriting the function and all that it calls."""
    vars(function)["autograph_info__"] = None
    return function
