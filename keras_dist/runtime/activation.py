"""Lets any module ask for the patches without importing their table, which imports most modules."""

from collections.abc import Callable


class _Patches:
    install: Callable[[], None]
    """Installs the rows of the table that are due. The package's `__init__` provides it."""
    are_installed = False

    def ensure(self) -> None:
        """Installs them unless that has happened. It is cheap enough to call for every tensor."""
        if not self.are_installed:
            self.install()


patches = _Patches()
