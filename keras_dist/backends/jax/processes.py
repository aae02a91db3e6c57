"""Several processes, with `jax.distributed`."""

import functools
import math
import os
import signal
import threading
from typing import Any

import jax
import numpy as np
from jax._src import array, clusters, distributed, xla_bridge
from jax._src.lib import _jax
from jax.sharding import NamedSharding, PartitionSpec

from keras_dist.backends import cluster
from keras_dist.backends.jax.shardings import placement_of
from keras_dist.specs.job import START_FACTOR, Job, check_complete

_PREFIX = "keras_dist/"


def _is_in_cluster() -> bool:
    """Any pod would pass for a Kubernetes cluster, but only a job's has an index."""
    kinds = [kind for kind in clusters.ClusterEnv._cluster_types if not kind.opt_in_only_method]
    kinds = [k for k in kinds if k.name != "k8s" or "JOB_COMPLETION_INDEX" in os.environ]
    found = next((kind for kind in kinds if kind.is_env_present()), None)
    return found is not None and found.get_process_count() > 1


class JaxProcesses:
    def start(self, job: Job) -> None:
        if jax.distributed.is_initialized() or job.processes == 1:
            return
        if not _is_in_cluster():
            if not job.addresses and job.processes is None:
                return
            check_complete(job)
        if xla_bridge.backends_are_initialized():
            raise ValueError(
                "keras_dist.initialize() came too late: JAX has already started. Call it first, "
                "before any tensor, model or mesh is made and before KerasHub is imported."
            )
        if job.is_loopback:  # Otherwise CPUs would talk over the host's outer interface.
            make = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
            _jax.make_gloo_tcp_collectives = make
        on_termination = signal.getsignal(signal.SIGTERM)
        jax.distributed.initialize(
            job.addresses[0] if job.addresses else None,
            job.processes,
            job.process,
            initialization_timeout=math.ceil(START_FACTOR * job.timeout),
            heartbeat_timeout_seconds=max(math.ceil(job.timeout / 2), 5),
            coordinator_bind_address=job.addresses[0] if job.is_loopback else None,
        )
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination or signal.SIG_DFL)  # JAX would swallow it.

    def stop(self) -> None:
        """JAX's own exit handler does it."""

    def count(self) -> int:
        return distributed.global_state.num_processes or 1

    def index(self) -> int:
        return jax.process_index() if self.count() > 1 else 0

    def owner_of(self, device: Any) -> int:
        return device.process_index

    @property
    def _client(self) -> Any:
        if distributed.global_state.client is None:
            raise cluster.ProcessError("jax.distributed has been shut down.")
        return distributed.global_state.client

    def put(self, key: str, text: str) -> None:
        self._client.key_value_set(_PREFIX + key, text, allow_overwrite=True)

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return self._client.blocking_key_value_get(_PREFIX + key, math.ceil(seconds * 1e3))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise cluster.ProcessError(f"The first process cannot be reached: {error}") from None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(_PREFIX + key)

    def fault(self) -> str | None:
        return None  # JAX itself ends a process whose peer's heartbeat has stopped.


def to_host(x: Any) -> np.ndarray:
    """JAX keeps a host copy with every array that it converts, so a temporary one is converted."""
    if not x.is_fully_addressable and cluster.is_spread(placement_of(x)):
        cluster.exchange(f"a gather of an array of shape {x.shape}")
        with cluster.joint_call():
            x = _replicator(NamedSharding(x.sharding.mesh, PartitionSpec()))(x)
            return np.array(x.addressable_data(0))
    result = np.empty(x.shape, x.dtype)
    for shard in {repr(shard.index): shard for shard in x.addressable_shards}.values():
        is_view = shard.device.platform == "cpu"
        result[shard.index] = shard.data if is_view else jax.device_put(shard.data, may_alias=False)
    return result


@functools.cache
def _replicator(target: NamedSharding) -> Any:
    return jax.jit(lambda x: x, out_shardings=target)


@functools.cache
def gather_on_conversion() -> None:
    """Keras, KerasHub and users convert results with NumPy, which JAX refuses across processes."""
    original, reduce = array.ArrayImpl.__array__, array.ArrayImpl.__reduce__

    def convert(x: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if x.is_fully_addressable or x.is_fully_replicated or not hasattr(x.sharding, "mesh"):
            return original(x, dtype, *args, **kwargs)
        return np.asarray(to_host(x), dtype)

    def pickle(x: Any) -> Any:
        if x.is_fully_addressable or not hasattr(x.sharding, "mesh"):
            return reduce(x)
        return jax.numpy.asarray, (np.asarray(x),)

    array.ArrayImpl.__array__ = convert  # type: ignore[assignment]
    array.ArrayImpl.__reduce__ = pickle  # type: ignore[assignment]
