"""Agreeing with the job's other processes, through the backend's key-value store.

A meeting is a barrier at which the processes exchange values. Each has a label, so a process that
is at another meeting, or at none, causes an error and not a hang.
"""

import contextlib
import json
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence

from keras_dist.backends import backend
from keras_dist.backends.ownership import process_count, process_index, spans_processes
from keras_dist.cluster.job_settings import parse_timeout
from keras_dist.core.errors import DisagreementError, ProcessError
from keras_dist.core.job import START_FACTOR, TIMEOUT
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Json

STILL_HERE = "no"
_FAILED = "failed"
_POLL_SECONDS = 1.0


class _State:
    timeout: float | None = None
    meetings = 0
    joint_calls = 0
    """The number of running calls in which all processes take part."""
    patient = False
    was_initialized = is_joined = False
    nodes: Sequence[str] = ()
    """An identifier of each process's machine."""
    lock = threading.RLock()


state = _State()


def timeout() -> float:
    return state.timeout or parse_timeout()


def long_timeout() -> float:
    """Returns the timeout for where processes drift apart: downloads, data loading, callbacks."""
    return START_FACTOR * timeout()


def node_of(process: int) -> int:
    """Returns the lowest index of a process on the same machine as `process`."""
    return state.nodes.index(state.nodes[process]) if state.nodes else process


def has_left(process: int | str) -> bool:
    """Whether a process has exited. Its key is preset, as waiting on a missing key leaks memory."""
    return backend().processes.get(f"left/{process}", _POLL_SECONDS) not in (None, STILL_HERE)


def wait_for(key: str, process: int, label: str, patience: float) -> str:
    store, deadline = backend().processes, time.monotonic() + patience
    while (text := store.get(key, min(_POLL_SECONDS, patience))) is None:
        is_gone = has_left(process)
        if is_gone and (text := store.get(key, _POLL_SECONDS)) is not None:
            break
        if is_gone or time.monotonic() > deadline:
            cause = "has ended" if is_gone else f"did not come within {patience:g} s ({TIMEOUT})"
            raise ProcessError(
                f"Process {process_index()} is at {label}, but process {process} {cause}. Every "
                "process must make this call, because the shards are spread over all of them. Do "
                "not put it under a test of the process id: one process writes each file anyway."
            )
    return text


def exchange(label: str, value: Json = None, patience: float | None = None) -> list[Json]:
    """Waits for all processes and returns each one's value, which must be JSON-serializable."""
    store, count = backend().processes, process_count()
    if count == 1:
        return [value]
    patience = math.inf if state.patient else patience or timeout()
    with state.lock:
        state.meetings += 1
        prefix, own = f"meeting/{state.meetings}", json.dumps([label, value])
        if store.index():
            store.put(f"{prefix}/{store.index()}", own)
            # The first process knows who is missing, so it should be the one to give up.
            text = wait_for(f"{prefix}/all", 0, label, patience * (1.1 if count > 2 else 1))
        else:
            text = _collect(prefix, own, label, patience)
    arrived = json.loads(text)
    for process, (other, message) in enumerate(arrived):
        if other == _FAILED != label:
            raise ProcessError(f"Process {process} failed during {label}: {message}")
    for process, (other, _) in enumerate(arrived):
        if other != label != _FAILED:
            raise ProcessError(
                f"Process {store.index()} is at {label}, but process {process} is at {other}. "
                "Every process must make the same calls in the same order, also those that gather "
                "or save weights."
            )
    return [value for _, value in arrived]


def _collect(prefix: str, own: str, label: str, patience: float) -> str:
    store, parts = backend().processes, [own]
    try:
        for process in range(1, process_count()):
            parts.append(wait_for(f"{prefix}/{process}", process, label, patience))
            store.delete(f"{prefix}/{process}")
    except ProcessError as error:
        store.put(f"{prefix}/all", json.dumps([[_FAILED, str(error)]]))
        raise
    text = f"[{','.join(parts)}]"
    store.put(f"{prefix}/all", text)
    store.delete(f"meeting/{state.meetings - 1}/all")
    return text


def agree(subject: str, value: Json, remedy: str, label: str | None = None) -> None:
    values = exchange(label or subject, value, long_timeout())
    for process, other in enumerate(values):
        if other != values[0]:
            raise DisagreementError(
                f"The processes disagree on {subject}: process 0 has {values[0]}, and process "
                f"{process} has {other}. {remedy}"
            )


@contextlib.contextmanager
def joint_call() -> Iterator[None]:
    """Marks a block that all processes run together. If one exits during it, all exit."""
    state.joint_calls += 1
    try:
        yield
    finally:
        state.joint_calls -= 1


@contextlib.contextmanager
def together(label: str, patience: float | None = None) -> Iterator[None]:
    """Runs a block in all processes, with no timeout inside. If it fails in one, all raise."""
    exchange(label, patience=patience)
    was_patient, state.patient = state.patient, True
    try:
        yield
    except ProcessError:
        raise
    except Exception as error:
        with contextlib.suppress(ProcessError):
            exchange(_FAILED, f"{type(error).__name__}: {error}")
        raise
    else:
        exchange(f"the end of {label}")
    finally:
        state.patient = was_patient


def together_on(mesh: Mesh, label: str) -> contextlib.AbstractContextManager[None]:
    """Returns `together` with the long timeout, or a no-op if the mesh is local to this process."""
    return together(label, long_timeout()) if spans_processes(mesh) else contextlib.nullcontext()


def from_first(label: str, compute: Callable[[], Json]) -> Json:
    if process_count() == 1:
        return compute()
    with together(label, long_timeout()):
        return exchange(f"the result of {label}", compute() if process_index() == 0 else None)[0]


@contextlib.contextmanager
def joint_gather(label: str) -> Iterator[None]:
    exchange(label)
    with joint_call():
        yield


def checksum(*parts: object) -> int:
    return zlib.crc32(b"".join(p if isinstance(p, bytes) else repr(p).encode() for p in parts))
