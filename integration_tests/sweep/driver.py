"""Runs cases in worker processes, so that a crash or a hang costs one case."""

import collections
import concurrent.futures
import contextlib
import json
import os
import pathlib
import queue
import subprocess
import sys
import tempfile
import threading
import time

from integration_tests.quick_compiles import compile_quickly

REPOSITORY_ROOT = pathlib.Path(__file__).parents[2]
WORKER_COMMAND = (sys.executable, "-m", "integration_tests.sweep.worker")
STARTUP_SECONDS = 300
DEFAULT_TIMEOUT_SECONDS = 180
# Compiled programs pile up in a process, so workers are replaced now and then.
CASES_PER_WORKER = 200


class WorkerLostError(RuntimeError):
    """A worker crashed or stopped answering."""


class Worker:
    def __init__(self, command, log):
        self._log = log
        self._messages = queue.SimpleQueue()
        self._process = subprocess.Popen(
            command,
            cwd=REPOSITORY_ROOT,
            env=_worker_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()
        self.lost = False

    def wait_until_ready(self):
        try:
            self._receive(STARTUP_SECONDS)
        except WorkerLostError as error:
            raise WorkerLostError(f"A worker did not start: {error}\n{self._log_tail()}") from None

    def run(self, case_id, timeout):
        stage = "start"
        try:
            # If the worker is already dead, `_receive` says how it died.
            with contextlib.suppress(BrokenPipeError):
                print(case_id, file=self._process.stdin, flush=True)
            while "outcome" not in (message := self._receive(timeout)):
                stage = message["stage"]
            return message["outcome"]
        except WorkerLostError as error:
            self.lost = True
            return {"failures": {stage: str(error)}, "tracebacks": {stage: self._log_tail()}}

    def close(self):
        self._process.kill()
        self._process.wait()
        self._reader.join()
        self._process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def _read_messages(self):
        for line in self._process.stdout:
            self._messages.put(line)
        self._messages.put(None)

    def _receive(self, timeout):
        try:
            line = self._messages.get(timeout=timeout)
        except queue.Empty:
            raise WorkerLostError(f"No answer in {timeout} s.") from None
        if line is None:
            raise WorkerLostError(f"Crashed with exit status {self._process.wait()}.")
        return json.loads(line)

    def _log_tail(self):
        self._log.seek(0)
        return self._log.read()[-4000:].decode(errors="replace")


def run_cases(
    case_ids, modes, *, jobs=1, timeout=DEFAULT_TIMEOUT_SECONDS, on_outcome=None, command=None
):
    """Returns each case's outcome by id. A case passed if its "failures" are empty."""
    pending = collections.deque(case_ids)
    outcomes = {}
    command = [*(command or WORKER_COMMAND), *modes]

    def use_one_worker():
        with (
            tempfile.TemporaryFile("a+b") as log,
            contextlib.closing(Worker(command, log)) as worker,
        ):
            worker.wait_until_ready()
            for _ in range(CASES_PER_WORKER):
                try:
                    case_id = pending.popleft()
                except IndexError:
                    return
                start = time.monotonic()
                outcome = worker.run(case_id, timeout)
                outcomes[case_id] = {**outcome, "seconds": round(time.monotonic() - start, 2)}
                if on_outcome:
                    on_outcome(case_id, outcome)
                if worker.lost:
                    return

    def drain():
        while pending:
            use_one_worker()

    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        try:
            for future in [pool.submit(drain) for _ in range(jobs)]:
                future.result()
        finally:
            # After an interrupt or an error, the other threads stop at their next case.
            pending.clear()
    return {case_id: outcomes[case_id] for case_id in case_ids}


def _worker_environment():
    environment = {"TF_CPP_MIN_LOG_LEVEL": "2", "KERAS_DIST_CPU_SHORTCUTS": "0", **os.environ}
    environment.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", PYTHONFAULTHANDLER="1")
    compile_quickly(environment)
    # A parent such as pytest may have asked for another number of devices.
    environment.pop("JAX_NUM_CPU_DEVICES", None)
    flags = environment.get("XLA_FLAGS", "").split()
    environment["XLA_FLAGS"] = " ".join(f for f in flags if "host_platform_device_count" not in f)
    return environment
