"""The mark from which `api_gen.py` writes the public namespace."""

from typing import TypeVar

Exported = TypeVar("Exported")


def export(obj: Exported) -> Exported:
    """Marks a top-level class or function as `keras_dist.<its name>`."""
    return obj
