"""Ending a job's processes together."""

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import Any, NoReturn

from keras_dist.backends import backend
from keras_dist.backends.ownership import is_first_process, process_count, process_index
from keras_dist.cluster import meetings
from keras_dist.core.errors import ProcessError
from keras_dist.core.types import Function

_GRACE_SECONDS = 5.0
"""How long a process gets to raise an error of its own after another has exited."""


class _Ending:
    status = 0
    is_leaving = threading.Event()


class _Exit(SystemExit):
    """A `SystemExit` that records its status only if it ends the process, not if it is caught."""

    @property
    def code(self) -> Any:
        status = SystemExit.code.__get__(self)  # type: ignore[union-attr]
        if sys._getframe().f_back is None:  # No Python code is left: the interpreter asks.
            _Ending.status = status if isinstance(status, int) else int(status is not None)
        return status

    @code.setter
    def code(self, status: Any) -> None:
        SystemExit.code.__set__(self, status)  # type: ignore[union-attr]


def note_error(original: Function, *error: object) -> None:
    if getattr(sys, "last_value", None) is error[1]:  # Not for a script that only prints one.
        _Ending.status = 1
    original(*error)


def note_exit(original: Function, status: object = None) -> None:
    if threading.current_thread() is threading.main_thread():
        raise _Exit(*[status] * (status is not None))
    original(status)


def watch() -> None:
    """Starts watching the peers. Call it after the backend starts, so our exit hook runs first."""
    for name in (process_index(), *["any"] * is_first_process()):
        backend().processes.put(f"left/{name}", meetings.STILL_HERE)
    watcher = threading.Thread(target=_watch_the_others, daemon=True)
    watcher.start()
    atexit.register(_leave, watcher)


def _announce() -> None:
    for key in (f"left/{process_index()}", "left/any"):
        with contextlib.suppress(Exception):  # Another is setting the key, or the store has gone.
            backend().processes.delete(key)
            backend().processes.put(key, str(process_index()))


def _watch_the_others() -> None:
    """Ends this process if a peer dies during a joint call, which a collective cannot notice."""
    cause = None
    store = backend().processes
    while cause is None and not _Ending.is_leaving.wait(1):
        try:
            has_ended = meetings.has_left("any")
            cause = f"process {store.get('left/any', 1)} has ended" if has_ended else store.fault()
        except ProcessError as error:
            cause = str(error)
    while not _Ending.is_leaving.wait(_GRACE_SECONDS):
        if meetings.state.joint_calls:
            print(f"keras-dist: stopping, because {cause}", file=sys.stderr)
            _announce()
            _stop(1)


def _leave(watcher: threading.Thread) -> None:
    """Waits at exit for all processes, as the first hosts the store. After an error, not long."""
    _Ending.is_leaving.set()
    _announce()
    store, deadline = backend().processes, time.monotonic() + 2 * _GRACE_SECONDS
    try:
        for process in range(process_count()):
            while not meetings.has_left(process):
                time.sleep(0.1)
                if store.fault() or (_Ending.status and time.monotonic() > deadline):
                    _stop(_Ending.status or 1)
        watcher.join(2)
        if _Ending.status:
            time.sleep(is_first_process())  # So that the others see that all have left.
            _stop(_Ending.status)  # The backend would wait for a peer that may have been stopped.
        store.stop()
    except ProcessError:
        _stop(_Ending.status)


def _stop(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
