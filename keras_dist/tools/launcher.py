"""`keras-dist launch`, which runs a script in several local processes."""

import argparse
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO, Any

from keras_dist.backends.machine import visible_gpus
from keras_dist.cluster.job_settings import parse_timeout
from keras_dist.core import job
from keras_dist.tools.arguments import positive

SUMMARY = "Run a script in several processes on this machine."
_STOP_SECONDS = 5
_LOOPBACK = "127.0.0.1"
_LINE_END = re.compile(rb"(\r?\n|\r(?=[^\n]))")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--num-processes", type=positive, required=True)
    add("--virtual-devices", type=positive, help="CPU devices in each process")
    add("command", nargs=argparse.REMAINDER, metavar="script.py [arguments]", help="or `check`")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    is_ours = command[:1] in (["check"], ["keras-dist"]) and not os.path.isfile(command[0])
    if is_ours:
        command = ["-m", "keras_dist", *command[command[0] != "check" :]]
    if not command or not (command[0] == "-m" or os.path.exists(command[0])):
        arguments.parser.error(f"there is no script {command[0]!r}" if command else "name a script")
    try:
        timeout = parse_timeout()
        gpus = _gpu_settings(arguments.num_processes, bool(arguments.virtual_devices))
    except ValueError as error:
        arguments.parser.error(str(error))
    count, received = arguments.num_processes, list[int]()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.append(number))
    shared = {**os.environ, "PYTHONUNBUFFERED": "1", job.COUNT: str(count)}
    shared[job.ADDRESSES] = ",".join(_free_addresses(count))
    if arguments.virtual_devices:
        shared[job.VIRTUAL_DEVICES] = str(arguments.virtual_devices)
    processes: list[subprocess.Popen[bytes]] = []
    relays, lock = [], threading.Lock()
    try:
        for index in range(count):
            process = subprocess.Popen(
                [sys.executable, *command],
                env={**shared, **gpus[index], job.INDEX: str(index)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # So that its own children can be stopped with it.
            )
            processes.append(process)
            label = b"[%d] " % index  # Our own commands print once, and perhaps JSON.
            for pipe in (
                (process.stdout, sys.stdout.buffer, b"" if is_ours else label),
                (process.stderr, sys.stderr.buffer, label),
            ):
                relays.append(threading.Thread(target=_relay, args=(*pipe, lock), daemon=True))
                relays[-1].start()
        return _supervise(processes, received, timeout)
    finally:
        _signal(processes, signal.SIGKILL)
        for relay in relays:
            relay.join(2)


def _gpu_settings(count: int, may_use_cpus: bool) -> list[dict[str, str]]:
    """Returns the environment variables that give each process its own GPUs."""
    gpus = visible_gpus()
    if not gpus:
        return [{}] * count
    if count > len(gpus) and may_use_cpus:
        return [{"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}] * count
    if count > len(gpus):
        raise ValueError(
            f"{count} processes cannot share {len(gpus)} GPU(s). Start fewer, or give "
            "--virtual-devices to use the CPU."
        )
    each, idle = divmod(len(gpus), count)
    if idle:
        print(f"keras-dist: {idle} of the {len(gpus)} GPUs stay idle.", file=sys.stderr)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[i * each :][:each])} for i in range(count)]


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [f"{_LOOPBACK}:{probe.getsockname()[1]}" for probe in probes]


def _relay(source: Any, target: IO[bytes], label: bytes, lock: threading.Lock) -> None:
    """Copies a process's lines to `target`, labelled. Progress updates go only to a terminal."""
    rest = b""
    while chunk := source.read1() or b"\n" * bool(rest):
        *pieces, rest = _LINE_END.split(rest + chunk)
        with lock, contextlib.suppress(OSError):
            for text, end in zip(pieces[::2], pieces[1::2], strict=True):
                if end != b"\r" or (text.strip(b"\b") and target.isatty()):
                    target.write(label + text.strip(b"\b") + end)
            target.flush()


def _supervise(
    processes: list[subprocess.Popen[bytes]], received: list[int], timeout: float
) -> int:
    while not received:
        statuses = [process.poll() for process in processes]
        if failed := [(index, status) for index, status in enumerate(statuses) if status]:
            index, status = failed[0]
            print(f"keras-dist: process {index} ended with status {status}.", file=sys.stderr)
            _wait(processes, 1)  # The others may be printing the same error.
            _signal(processes, signal.SIGTERM)
            _wait(processes, _STOP_SECONDS)
            return status if status > 0 else 128 - status
        if None not in statuses:
            return 0
        time.sleep(0.05)
    # SIGTERM means preemption, on which the processes save a backup first.
    is_preemption = received[0] == signal.SIGTERM
    _signal(processes, signal.SIGTERM if is_preemption else signal.SIGINT)
    _wait(processes, job.START_FACTOR * timeout if is_preemption else _STOP_SECONDS, received)
    return 128 + received[0]


def _wait(
    processes: list[subprocess.Popen[bytes]], seconds: float, received: list[int] | None = None
) -> None:
    """Waits until the processes end, `seconds` pass or a second signal arrives."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and len(received or ()) < 2:
        if all(process.poll() is not None for process in processes):
            return
        time.sleep(0.05)


def _signal(processes: list[subprocess.Popen[bytes]], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            # SIGTERM spares a process's data loaders, which it needs to finish its step.
            (os.kill if number == signal.SIGTERM else os.killpg)(process.pid, number)
