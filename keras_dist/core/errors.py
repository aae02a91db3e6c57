"""Our errors, and the warning for a layout that could not be applied as asked."""

from keras_dist.core.export import export


@export
class LayoutWarning(UserWarning):
    """Warns that something is less sharded than was asked for. The results are still right.

    A distribution made with `strict=True` raises `ValueError` instead.

    ```python
    import warnings

    warnings.filterwarnings("error", category=keras_dist.LayoutWarning)
    ```
    """


class NoRoomError(ValueError):
    """A step needs more of a device's memory than there is."""

    def __init__(self, message: str, needed: int = 0, available: int = 0) -> None:
        super().__init__(message)
        self.needed, self.available = needed, available


class ProcessError(RuntimeError):
    """Another process has failed, has left, or is in a different call."""


class DisagreementError(ProcessError, ValueError):
    """The processes have different models, meshes or data."""


class NoPipelineError(ValueError):
    """Raised when a model's blocks cannot run as pipeline stages."""
