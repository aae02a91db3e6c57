"""The decorators that mark public names, for `api_gen.py`."""

import functools
from collections.abc import Callable
from typing import TypeVar

Exported = TypeVar("Exported")


def export(obj: Exported, module: str = "keras_dist") -> Exported:
    """Publishes a class or function as `keras_dist.<name>`, which its pickles use too."""
    obj.__module__ = module
    return obj


def export_in(namespace: str) -> Callable[[Exported], Exported]:
    """Returns a decorator that publishes as `keras_dist.<namespace>.<name>`."""
    return functools.partial(export, module=f"keras_dist.{namespace}")
