"""Parsing a job's settings from `initialize`'s arguments and from environment variables."""

import math
import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from keras_dist.backends.machine import visible_gpus
from keras_dist.cluster.schedulers import scheduled_task, share_of_gpus
from keras_dist.core.job import ADDRESSES, COUNT, DEFAULT_TIMEOUT, INDEX, TIMEOUT, Job


def integer_setting(given: Any, argument: str, variable: str) -> int | None:
    value = os.environ.get(variable) or None if given is None else given
    if value is None:
        return None
    if isinstance(value, bool) or not str(value).strip().isdecimal():
        source = variable if given is None else argument
        raise ValueError(f"{source} must be a whole number, but is {value!r}.")
    return int(value)


def parse_timeout(given: Any = None) -> float:
    value = os.environ.get(TIMEOUT) or DEFAULT_TIMEOUT if given is None else given
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"The timeout ({TIMEOUT}) must be a number of seconds, but is {value!r}.")
    return seconds


def parse_device_ids(given: Any) -> tuple[int, ...] | None:
    if given is None and (listed := os.environ.get("JAX_LOCAL_DEVICE_IDS")):
        given = [int(part) if part.strip().isdecimal() else part for part in listed.split(",")]
    if given is None:
        return None
    ids = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(each, Integral) and not isinstance(each, bool) for each in ids):
        raise TypeError(f"local_device_ids must be a list of GPU numbers, but is {given!r}.")
    if not ids or min(ids) < 0 or len(set(ids)) < len(ids):
        raise ValueError(f"local_device_ids must be different numbers from 0, but is {given!r}.")
    return tuple(map(int, ids))


def with_scheduled_task(job: Job) -> Job:
    """Fills in what the user has left out from `srun`'s, `mpirun`'s or `torchrun`'s variables."""
    task = scheduled_task(os.environ)
    if task is None or task.processes == 1 or job.processes not in (None, task.processes):
        return job
    return Job(
        job.addresses or tuple(filter(None, [task.address])),
        task.processes,
        task.process if job.process is None else job.process,
        job.timeout,
        job.local_device_ids
        or share_of_gpus(len(visible_gpus()), task.local_count, task.local_index, task.gpus),
    )


def parse_job(job_addresses: Any, num_processes: Any, process_id: Any, timeout: Any) -> Job:
    given = os.environ.get(ADDRESSES, "") if job_addresses is None else job_addresses
    if not isinstance(given, str | Sequence):
        raise TypeError(f"job_addresses must be a string of host:port pairs, but is {given!r}.")
    parts = given.split(",") if isinstance(given, str) else given
    addresses = tuple(filter(None, (str(part).strip() for part in parts)))
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise ValueError(f"The job address {address!r} is not of the form host:port.")
    count = integer_setting(num_processes, "num_processes", COUNT)
    index = integer_setting(process_id, "process_id", INDEX)
    if len(addresses) > 1 and count not in (None, len(addresses)):
        raise ValueError(
            f"There are {len(addresses)} job addresses for {count} processes. Give every process's "
            "address, or only the first one's."
        )
    count = len(addresses) if len(addresses) > 1 else count
    if count is not None and (index or 0) >= count:
        raise ValueError(f"With {count} process(es), the process id cannot be {index or 0}.")
    return Job(addresses, count, index, parse_timeout(timeout))
