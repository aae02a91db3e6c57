"""Several processes, with `jax.distributed`."""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import cloud_tpu_init, clusters, distributed, xla_bridge

from keras_dist.backends.jax.shardings import can_run
from keras_dist.core.errors import ProcessError
from keras_dist.core.job import START_FACTOR, Job, check_complete
from keras_dist.core.types import Device, Function
from keras_dist.runtime.activation import patches

_PREFIX = "keras_dist/"


def _is_in_cluster() -> bool:
    """Whether this is a cluster that only JAX detects, without asking a metadata server."""
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    has_slices = os.environ.get("MEGASCALE_NUM_SLICES", "") not in ("", "1")
    if cloud_tpu_init.running_in_cloud_tpu_vm and ("," in hosts or has_slices):
        return True
    # Any pod would pass for a Kubernetes cluster, but only a job's has an index.
    names = ("ompi", "k8s") if "JOB_COMPLETION_INDEX" in os.environ else ("ompi",)
    kinds = (kind for kind in clusters.ClusterEnv._cluster_types if kind.name in names)
    return any(kind.is_env_present() and kind.get_process_count() > 1 for kind in kinds)


def _is_on_a_pod() -> bool:
    """Whether this TPU VM is part of a pod, which only its runtime can tell."""
    may_ask = cloud_tpu_init.running_in_cloud_tpu_vm and "TPU_SKIP_MDS_QUERY" not in os.environ
    return may_ask and "TPU_WORKER_HOSTNAMES" not in os.environ and jax.process_count() > 1


def _take_gpus(ids: tuple[int, ...]) -> None:
    listed = ",".join(map(str, ids))
    if xla_bridge.CUDA_VISIBLE_DEVICES.value != listed:
        _check_is_early()
        jax.config.update("jax_cuda_visible_devices", listed)
        jax.config.update("jax_rocm_visible_devices", listed)


def _check_is_early() -> None:
    if xla_bridge.backends_are_initialized():
        raise ValueError(
            "keras_dist.initialize() came too late: JAX has already started. Call it first, "
            "before any tensor, model or mesh is made and before KerasHub is imported."
        )


class JaxProcesses:
    around_gather: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext
    is_loopback = False

    def start(self, job: Job) -> None:
        if jax.distributed.is_initialized():
            return
        if job.local_device_ids:
            _take_gpus(job.local_device_ids)
        is_complete = bool(job.addresses) and None not in (job.processes, job.process)
        if job.processes == 1:
            return
        if not is_complete and not _is_in_cluster() and not _is_on_a_pod():
            if job.addresses or job.processes is not None:
                check_complete(job)
            return
        if not (xla_bridge.backends_are_initialized() and jax.default_backend() == "tpu"):
            _check_is_early()  # A TPU's runtime finds the other hosts without the store.
        self.is_loopback = job.is_loopback
        patches.install()
        on_termination = signal.getsignal(signal.SIGTERM)
        distributed.global_state.initialize(
            job.addresses[0] if job.addresses else None,
            job.processes,
            job.process,
            job.local_device_ids,
            cluster_detection_method="deactivate" if is_complete else None,
            initialization_timeout=math.ceil(START_FACTOR * job.timeout),
            heartbeat_timeout_seconds=max(math.ceil(job.timeout / 2), 5),
            coordinator_bind_address=job.addresses[0] if job.is_loopback else None,
        )
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination or signal.SIG_DFL)  # JAX would swallow it.

    def are_unjoined(self, device: Device) -> bool:
        return distributed.global_state.client is None and can_run(device)

    def stop(self) -> None:
        """Does nothing, since JAX's own exit handler disconnects."""

    def count(self) -> int:
        return distributed.global_state.num_processes or 1

    def index(self) -> int:
        return jax.process_index() if self.count() > 1 else 0

    def owner_of(self, device: Device) -> int:
        return device.process_index

    @property
    def _client(self) -> Any:
        if distributed.global_state.client is None:
            raise ProcessError("jax.distributed has been shut down.")
        return distributed.global_state.client

    def put(self, key: str, text: str) -> None:
        self._client.key_value_set(_PREFIX + key, text, allow_overwrite=True)

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return self._client.blocking_key_value_get(_PREFIX + key, math.ceil(seconds * 1e3))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise ProcessError(f"The first process cannot be reached: {error}") from None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(_PREFIX + key)

    def fault(self) -> str | None:
        return None  # JAX itself ends a process whose peer's heartbeat has stopped.


PROCESSES = JaxProcesses()


def gloo_on_loopback(original: Function, /, *args: object, **kwargs: object) -> object:
    return original(*args, **{"hostname": "127.0.0.1", **kwargs})
