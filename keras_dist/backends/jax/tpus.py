"""TPUs under JAX: devices that only compile, and the compiler's options."""

import importlib.util
import os
from typing import Any

import jax
from jax._src import hardware_utils
from jax.experimental import topologies

from keras_dist.backends.machine import NO_TPU
from keras_dist.core.tpus import Topology
from keras_dist.core.types import Device

_WEIGHTS_OF_A_DEEP_MODEL = 64
_NEVER_MIB = 2**20


def compile_only_devices(topology: Topology, slices: int) -> list[Device]:
    if importlib.util.find_spec("libtpu") is None:
        raise ImportError("TPU devices need the TPU compiler. Install keras-dist's `tpu` extra.")
    attached_chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    if not attached_chips:
        _keep_libtpu_local(topology)
    options: dict[str, Any] = {}
    if topology.chip in ("v4", "v5p"):
        options = {"chip_config_name": "megacore", "chips_per_host_bounds": (2, 2, 1)}
    elif topology.sizes == (1, 1):
        options = {"chips_per_host_bounds": (1, 1, 1)}
    name = f"{topology.chip}:{'x'.join(map(str, topology.sizes))}"
    return list(topologies.get_topology_desc(name, "tpu", num_slices=slices, **options).devices)


def _keep_libtpu_local(topology: Topology) -> None:
    """Keeps libtpu from asking a cloud metadata server which TPU this machine is."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault(NO_TPU, "1")  # Or child processes would take this for a TPU VM.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "true")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", topology.name)
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    has_gpu_plugin = importlib.util.find_spec("jax_plugins") is not None
    if not jax.config.jax_platforms and not has_gpu_plugin:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", "cpu")


def compiler_options(weight_count: int, memory_limit: int | None) -> dict[str, Any]:
    # Otherwise a large matmul may become a loop over a weight's shards, which takes much more
    # memory and rounds its partial sums to bfloat16.
    defaults: dict[str, Any] = {"xla_jf_spmd_threshold_for_windowed_einsum_mib": _NEVER_MIB}
    if weight_count >= _WEIGHTS_OF_A_DEEP_MODEL:
        # Identical layers then share their code, which halves compile time and host memory.
        defaults["xla_tpu_enable_deduplicated_calls"] = "ENABLED"
    users_own = os.environ.get("LIBTPU_INIT_ARGS", "")
    options = {name: value for name, value in defaults.items() if name not in users_own}
    if memory_limit:
        # The compiler's own count of the peak is about 1% lower than the one that it reports.
        options["xla_tpu_max_hbm_size_mib"] = int(0.98 * memory_limit / 2**20) or 1
    return options
