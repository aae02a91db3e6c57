"""Lets any module ask for the patches without importing their table, which imports most modules."""

from collections.abc import Callable


class _Patches:
    install: Callable[[], None]
    """Installs the patches whose conditions hold by now. The package's `__init__` sets this."""
    are_installed = False

    def ensure(self) -> None:
        """Installs the patches unless they are installed. Cheap enough to call for every tensor."""
        if not self.are_installed:
            self.install()


patches = _Patches()
