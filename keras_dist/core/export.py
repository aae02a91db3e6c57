"""The marks from which `api_gen.py` writes the public namespace."""

import functools
from collections.abc import Callable
from typing import TypeVar

Exported = TypeVar("Exported")


def export(obj: Exported, module: str = "keras_dist") -> Exported:
    """Makes a class or function `keras_dist.<its name>`, which is also the name in its pickles."""
    obj.__module__ = module
    return obj


def export_in(namespace: str) -> Callable[[Exported], Exported]:
    """Makes it `keras_dist.<namespace>.<its name>`."""
    return functools.partial(export, module=f"keras_dist.{namespace}")
