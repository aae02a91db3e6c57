"""A progress indicator for slow work, such as planning or compiling."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from keras_dist.runtime.scoped import Scoped

_FIRST_LINE_SECONDS = 2
_LATER_LINES_SECONDS = 30

shows_progress = Scoped(True)


@contextlib.contextmanager
def progress(task: str, shown: bool = True) -> Iterator[None]:
    """Shows that `task` is running: a spinner on a terminal, or an occasional line in a log."""
    console = Console(stderr=True)
    if not (shown and shows_progress.get()):
        yield
    elif console.is_terminal or console.is_jupyter:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as spinner:
            spinner.add_task(task)
            yield
    else:
        done = threading.Event()
        threading.Thread(target=_remind, args=(task, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _remind(task: str, done: threading.Event) -> None:
    start, pause = time.monotonic(), _FIRST_LINE_SECONDS
    while not done.wait(pause):
        print(f"{task}: {time.monotonic() - start:.0f} s so far", file=sys.stderr, flush=True)
        pause = _LATER_LINES_SECONDS
