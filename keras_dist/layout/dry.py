"""The state of a dry run, in which models are built without memory and steps only compile."""

import contextvars
from collections.abc import Callable
from typing import Any, NoReturn

compile_instead: contextvars.ContextVar[Callable[[Any], NoReturn] | None] = contextvars.ContextVar(
    "compile_instead", default=None
)
"""During a dry run, what gets the traced step in place of its being run."""


def is_dry_run() -> bool:
    return compile_instead.get() is not None


def is_stand_in(variable: Any) -> bool:
    """Whether it was made in a dry run, and so has a shape and a layout but no values."""
    return hasattr(variable, "_holds_no_memory")
