"""What a backend may ask about its surroundings: the distribution, and the kind of run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import keras

from keras_dist import compat
from keras_dist.backends.step_protocol import LoweredStep
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.runtime.scoped import Scoped

NOTE = "_keras_dist"
"""The attribute under which a variable or layer has our record."""

dry_run_hook: Scoped[Callable[[LoweredStep], NoReturn] | None] = Scoped(None)
"""During a dry run, what gets the lowered step in place of its being run."""


def is_dry_run() -> bool:
    return dry_run_hook.get() is not None


def is_stand_in(variable: keras.Variable) -> bool:
    """Whether it was made in a dry run, and so has a shape and a layout but no values."""
    return hasattr(variable, "holds_no_memory")


def is_distributed(model: keras.Model) -> bool:
    return getattr(vars(model).get(NOTE), "policy", None) is not None


def active_roles() -> AxisRoles | None:
    """The axis roles of the current distribution, if it is one of ours."""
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
