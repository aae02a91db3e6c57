"""Deferring Python's signal handlers while the weights are only partly updated."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_Handler = Callable[[int, FrameType | None], object]


class _Hold:
    def __init__(self) -> None:
        found = {number: signal.getsignal(number) for number in _SIGNALS}
        self.handlers: dict[int, _Handler] = {n: h for n, h in found.items() if callable(h)}
        self.is_holding = False
        self._arrived: dict[int, FrameType | None] = {}

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self.is_holding:
            self._arrived[number] = frame
        else:
            self.handlers[number](number, frame)

    def release(self) -> None:
        self.is_holding = False
        while self._arrived:
            self.receive(*self._arrived.popitem())


class _Current(threading.local):
    hold: _Hold | None = None


_current = _Current()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Defers signals, such as Ctrl-C, to the end of the `with` block."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or (_current.hold and _current.hold.is_holding):
        yield
        return
    outer, hold = _current.hold, _Hold()
    try:
        for number in hold.handlers:
            signal.signal(number, hold.receive)
        hold.is_holding, _current.hold = True, hold
        yield
    finally:
        _current.hold = outer
        try:
            for number, handler in hold.handlers.items():
                signal.signal(number, handler)
        finally:
            hold.release()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Lets signals through again inside `held`, for slow work that has changed nothing yet."""
    hold = _current.hold
    if hold is None or not hold.is_holding:
        yield
        return
    try:
        hold.release()
        yield
    finally:
        hold.is_holding = True
