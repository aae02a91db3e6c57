"""Starting a job of several processes."""

import functools
import os
import random
import socket
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import process_count, process_index
from keras_dist.cluster import job_settings, lifetime, meetings
from keras_dist.cluster.schedulers import scheduled_task
from keras_dist.core.export import export
from keras_dist.core.job import COUNT, VIRTUAL_DEVICES
from keras_dist.core.types import Device
from keras_dist.runtime.activation import patches
from keras_dist.runtime.reporting import users_stacklevel

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@export
def initialize(
    job_addresses: Any = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout: float | None = None,
    local_device_ids: int | Sequence[int] | None = None,
) -> None:
    """Joins this process to the job's others. In a single plain process it does nothing.

    Call it first. Afterwards `list_devices()` has every process's devices, and all processes have
    the same random seed. What is left out comes from the `KERAS_DISTRIBUTION_*` variables, or from
    `srun`, `mpirun`, `torchrun` or a TPU pod.

    Args:
        job_addresses: Comma-separated `host:port` pairs: every process's, or only the first's.
        num_processes: The number of processes.
        process_id: This process's index, from 0.
        timeout: The seconds to wait for a process that has died or misses an all-gather. By
            default `KERAS_DIST_TIMEOUT`, or 60.
        local_device_ids: The GPUs that this process takes, counted among those that it sees. By
            default all, or an equal share where a scheduler has started several on a node.

    ```python
    keras_dist.initialize()
    ```
    """
    job = job_settings.parse_job(job_addresses, num_processes, process_id, timeout)
    job = job._replace(local_device_ids=job_settings.parse_device_ids(local_device_ids))
    job = job_settings.with_scheduled_task(job)
    meetings.state.was_initialized = True
    meetings.state.timeout = job.timeout if timeout is not None else meetings.state.timeout
    virtual = job_settings.integer_setting(None, "", VIRTUAL_DEVICES)
    if virtual and process_count() == 1:
        backend().devices.use_virtual_devices(virtual)
    backend().processes.start(job)
    if process_count() > 1 and not meetings.state.is_joined:
        _join()


def _join() -> None:
    meetings.state.is_joined = True
    backend().processes.around_gather = meetings.joint_gather
    patches.install()
    lifetime.watch()
    own, drawn = compat.global_seed(), random.SystemRandom().getrandbits(30)
    patience = meetings.long_timeout()
    seeds = meetings.exchange("initialize()", [own, drawn], patience)
    # Containers on one node have different host names, but share its boot id.
    node = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
    meetings.state.nodes = meetings.exchange("initialize()", node, patience)
    if own is None or any(seed != own for seed, _ in seeds):
        keras.utils.set_random_seed(seeds[0][1] if seeds[0][0] is None else seeds[0][0])


def join_if_launched() -> None:
    """Calls `initialize` if a launched script did not, or each process would train alone."""
    is_launched = COUNT in os.environ or VIRTUAL_DEVICES in os.environ
    if meetings.state.is_joined:
        return
    if is_launched or process_count() > 1:
        initialize()
    elif not meetings.state.was_initialized:
        _warn_if_scheduled()


def join_runtimes_processes(devices: Sequence[Device]) -> None:
    """Joins the processes if `devices` span several, as a TPU pod's do even before `initialize`."""
    processes = backend().processes
    if len(set(map(processes.owner_of, devices))) == 1 or not processes.are_unjoined(devices[0]):
        return
    initialize()
    if processes.are_unjoined(devices[0]):
        raise ValueError(
            "This mesh has devices of other processes, but the processes have not joined, so they "
            "could not share data or save. Call keras_dist.initialize() first, in every process."
        )


@functools.cache
def _warn_if_scheduled() -> None:
    if (task := scheduled_task(os.environ)) and task.processes > 1:
        warnings.warn(
            f"{task.scheduler} has started {task.processes} processes, and each now trains by "
            "itself. To make them one job, call keras_dist.initialize() first. If they are meant "
            "to work apart, call keras_dist.initialize(num_processes=1).",
            stacklevel=users_stacklevel(),
        )


@export
def process_id() -> int:
    """This process's number in the job, from 0.

    ```python
    if keras_dist.process_id() == 0:
        print("Only the first process says this.")
    ```
    """
    return process_index()


@export
def num_processes() -> int:
    """How many processes the job has.

    ```python
    global_batch_size = 32 * keras_dist.num_processes()
    ```
    """
    return process_count()
