"""A kernel's trial: one run on a small input, beside the plain formula."""

from collections.abc import Callable
from typing import Protocol, TypeAlias


class Trial(Protocol):
    """Equal trials have equal outcomes. `str` names the kernel and the case."""

    def fault(self) -> str | None:
        """Runs it, and says what went wrong."""


Trusts: TypeAlias = Callable[[Trial], bool]
"""Whether the kernel has passed the trial, in every process."""
