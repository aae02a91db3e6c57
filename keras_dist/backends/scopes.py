"""The context that a backend runs in: the current distribution, and whether this is a dry run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import keras

from keras_dist import compat
from keras_dist.backends.step_protocol import LoweredStep
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.runtime.scoped import Scoped

NOTE = "_keras_dist"
"""The attribute in which a variable or layer holds our record of it."""

dry_run_hook: Scoped[Callable[[LoweredStep], NoReturn] | None] = Scoped(None)
"""In a dry run, the function that receives the lowered step, which is then not run."""


def is_dry_run() -> bool:
    return dry_run_hook.get() is not None


def is_stand_in(variable: keras.Variable) -> bool:
    """Whether a variable was made in a dry run, with a shape and a layout but no values."""
    return hasattr(variable, "holds_no_memory")


def is_distributed(model: keras.Model) -> bool:
    return getattr(vars(model).get(NOTE), "policy", None) is not None


def active_roles() -> AxisRoles | None:
    """Returns the current distribution's axis roles, if it is one of ours."""
    roles = getattr(keras.distribution.distribution(), "roles", None)
    return roles if isinstance(roles, AxisRoles) else None


@contextlib.contextmanager
def using(distribution: compat.Distribution | None) -> Iterator[None]:
    previous = keras.distribution.distribution()
    keras.distribution.set_distribution(distribution)
    try:
        yield
    finally:
        keras.distribution.set_distribution(previous)
