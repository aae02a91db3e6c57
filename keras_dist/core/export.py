"""The mark from which `api_gen.py` writes the public namespace."""

from collections.abc import Callable
from typing import TypeVar

Exported = TypeVar("Exported")


def export(obj: Exported) -> Exported:
    """Marks a top-level class or function as `keras_dist.<its name>`."""
    return obj


def export_in(namespace: str) -> Callable[[Exported], Exported]:
    """Marks it as `keras_dist.<namespace>.<its name>`."""
    return export
