"""Starting a job of several processes, and checking that they have the same model."""

import functools
import os
import random
import zlib
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend, cluster, lifetime
from keras_dist.specs import job as settings
from keras_dist.specs.export import export


@export
def initialize(
    job_addresses: Any = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout: float | None = None,
) -> None:
    """Joins this process to the job's others. In a single plain process it does nothing.

    Call it first. Afterwards `list_devices()` has every process's devices, and all processes have
    the same random seed. What is left out comes from the `KERAS_DISTRIBUTION_*` variables, or from
    what the backend detects.

    Args:
        job_addresses: Comma-separated `host:port` pairs: every process's, or only the first's.
        num_processes: How many there are.
        process_id: This one's number, from 0.
        timeout: The seconds to wait for a process that has died or does not join a gather. By
            default `KERAS_DIST_TIMEOUT`, or 60.
    """
    job = settings.parse_job(job_addresses, num_processes, process_id, timeout)
    cluster.state.timeout = job.timeout if timeout is not None else cluster.state.timeout
    virtual = settings.integer_setting(None, "", settings.VIRTUAL_DEVICES)
    if virtual and cluster.process_count() == 1:
        backend().use_virtual_devices(virtual)
    backend().processes.start(job)
    if cluster.process_count() > 1:
        _join()


@functools.cache
def _join() -> None:
    lifetime.watch()
    own = compat.global_seed()
    patience = cluster.long_timeout()
    seeds = cluster.exchange("initialize()", [own, random.SystemRandom().getrandbits(30)], patience)
    if own is None or any(seed != own for seed, _ in seeds):
        keras.utils.set_random_seed(seeds[0][1] if seeds[0][0] is None else seeds[0][0])


def join_if_launched() -> None:
    """A script that forgot `initialize` would otherwise train once in each process."""
    is_launched = settings.COUNT in os.environ or settings.VIRTUAL_DEVICES in os.environ
    if (is_launched or cluster.process_count() > 1) and not _join.cache_info().currsize:
        initialize()


@export
def process_id() -> int:
    """This process's number in the job, from 0."""
    return cluster.process_index()


@export
def num_processes() -> int:
    """How many processes the job has."""
    return cluster.process_count()


def checksum(*parts: Any) -> int:
    return zlib.crc32(b"".join(p if isinstance(p, bytes) else repr(p).encode() for p in parts))
