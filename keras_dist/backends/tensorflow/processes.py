"""Starting and coordinating several processes with DTensor's multi-client runtime."""

import contextlib
import json
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf
from tensorflow.dtensor.python import accelerator_util
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context

from keras_dist.backends.tensorflow import devices
from keras_dist.core.errors import ProcessError
from keras_dist.core.job import START_FACTOR, Job, check_complete
from keras_dist.core.types import Device

_PREFIX = "keras_dist/"


class TensorFlowProcesses:
    around_gather: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext

    def start(self, job: Job) -> None:
        if self.count() == 1 and job.local_device_ids:
            devices.take_gpus(job.local_device_ids)
        if self.count() > 1 or job.processes == 1:
            return
        if job.addresses or job.processes is not None:
            check_complete(job)
            os.environ.update(
                DTENSOR_JOBS=",".join(job.addresses if len(job.addresses) > 1 else _introduce(job)),
                DTENSOR_NUM_CLIENTS=str(job.processes),
                DTENSOR_CLIENT_ID=str(job.process),
                DTENSOR_JOB_NAME="worker",
            )
        if dtensor.num_clients() == 1:
            return
        if context.context()._initialized:
            raise ValueError(
                "keras_dist.initialize() came too late: TensorFlow has already started. Call it "
                "first, before any tensor, model or mesh is made and before KerasHub is imported."
            )
        heartbeat = max(math.ceil(job.timeout / 2), 5)
        os.environ.setdefault("DTENSOR_HEARTBEAT_TIMEOUT_SECS", str(heartbeat))
        dtensor.initialize_accelerator_system(enable_coordination_service=True)

    def are_unjoined(self, device: Device) -> bool:
        return False

    def stop(self) -> None:
        """Signals this process's end. The first one hosts the store, so it waits for the others."""
        if self.index():
            self.put(f"stopped/{self.index()}", "1")
        for process in range(1, self.count()) if not self.index() else ():
            self.get(f"stopped/{process}", 10)

    def count(self) -> int:
        return dtensor.num_clients() if accelerator_util.is_initialized() else 1

    def index(self) -> int:
        return dtensor.client_id() if self.count() > 1 else 0

    def owner_of(self, device: Device) -> int:
        return devices.locate(device)[0]

    def put(self, key: str, text: str) -> None:
        try:
            context.context().set_config_key_value(_PREFIX + key, text)
        except tf.errors.UnavailableError as error:
            raise ProcessError(f"The first process cannot be reached: {error}") from None

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return context.context().get_config_key_value(_PREFIX + key, math.ceil(seconds * 1e3))
        except tf.errors.DeadlineExceededError:
            if fault := self.fault():
                raise ProcessError(f"This process cannot go on, because {fault}") from None
            return None
        except tf.errors.OpError as error:
            raise ProcessError(f"The first process cannot be reached: {error}") from None

    def delete(self, key: str) -> None:
        context.context().delete_config_key_value(_PREFIX + key)

    def fault(self) -> str | None:
        try:
            states = context.context().get_task_states([(dtensor.job_name(), self.count())])
        except tf.errors.OpError as error:
            return f"the first process cannot be reached: {error.message}"
        lost = [process for process, error in enumerate(states) if error is not None]
        return f"process {lost[0]} has stopped answering." if lost else None


def _introduce(job: Job) -> list[str]:
    """Returns every process's address, for DTensor. The others send theirs to the first process."""
    host, _, port = job.addresses[0].rpartition(":")
    patience, count = START_FACTOR * job.timeout, job.processes or 1
    try:
        if job.process:
            return _report(host, int(port), job.process, time.monotonic() + patience)
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(socket.create_server((_to_bind(host), int(port))))
            server.settimeout(patience)
            peers = [
                stack.enter_context(server.accept()[0].makefile("rw")) for _ in range(1, count)
            ]
            known = dict([(0, _free_address(host)), *(json.loads(p.readline()) for p in peers)])
            if sorted(known) != list(range(count)):
                raise ValueError(
                    f"The process ids must be 0 to {count - 1}, but are {sorted(known)}."
                )
            addresses = [known[process] for process in range(count)]
            for peer in peers:
                print(json.dumps(addresses), file=peer, flush=True)
            return addresses
    except OSError as error:
        raise ProcessError(f"The processes did not meet at {job.addresses[0]}: {error}") from None


def _report(host: str, port: int, process: int, deadline: float) -> list[str]:
    while True:
        try:
            connection = socket.create_connection((host, port), deadline - time.monotonic() + 1)
            break
        except (ConnectionRefusedError, socket.gaierror):  # A new node's name takes time to spread.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
    with connection, connection.makefile("rw") as leader:
        # On the first process's machine, the connection may come from a loopback address.
        source = connection.getsockname()[0]
        own = _free_address(host if source.startswith("127.") else source)
        print(json.dumps([process, own]), file=leader, flush=True)
        return json.loads(leader.readline())


def _to_bind(host: str) -> str:
    """Returns the address to listen on: all, if a name resolves to loopback, as on Debian."""
    is_local_by_name = host == "localhost" or host.startswith("127.")
    return "" if not is_local_by_name and socket.gethostbyname(host).startswith("127.") else host


def _free_address(host: str) -> str:
    with socket.create_server((_to_bind(host), 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"
