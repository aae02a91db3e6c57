"""Ending a program on all processes when it fails on one.

A collective that times out would take the runtime down for good, and one that is cancelled does
not. So the process that fails tells the others, and they cancel their own runs.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import cancellation
from tensorflow.python.framework import errors_impl

from keras_dist.backends import backend
from keras_dist.backends.tensorflow.spmd.groups import failures
from keras_dist.core.errors import ProcessError

_POLL_SECONDS = 0.5
_runs = itertools.count()
"""Numbers the runs that span processes. All make the same runs, so their numbers agree."""


@contextlib.contextmanager
def ending_together(is_shared: bool) -> Iterator[cancellation.CancellationManager | None]:
    """Wraps a run with collectives. Yields the manager that cancels it if another process fails."""
    watch = _Watch(f"failed_run/{next(_runs)}") if is_shared else None
    try:
        yield watch.manager if watch else None
    except tf.errors.OpError as error:
        failures[is_shared] += 1
        if watch and watch.cause:
            raise _from_notice(watch.cause) from None
        if watch:
            with contextlib.suppress(ProcessError, tf.errors.AlreadyExistsError):
                processes = backend().processes
                processes.put(watch.key, f"{error.error_code} {processes.index()} {error.message}")
        raise
    finally:
        if watch:
            watch.has_ended.set()


class _Watch:
    def __init__(self, key: str) -> None:
        self.key, self.manager = key, cancellation.CancellationManager()
        self.cause: str | None = None
        self.has_ended = threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        with contextlib.suppress(ProcessError):  # The job's own watcher deals with a lost peer.
            while self.cause is None and not self.has_ended.wait(_POLL_SECONDS):
                self.cause = backend().processes.get(self.key, 0.02)
        if self.cause:
            self.manager.start_cancel()


def _from_notice(notice: str) -> tf.errors.OpError:
    """Rebuilds another process's error with its class, so that all processes handle it alike."""
    code, process, message = notice.split(" ", 2)
    kind = errors_impl.exception_type_from_error_code(int(code))
    return kind(None, None, f"The step failed on process {process}: {message}")
