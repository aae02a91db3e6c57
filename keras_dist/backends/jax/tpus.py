"""TPU devices that can be compiled for, on a machine with no TPU."""

import importlib.util
import os
from typing import Any

import jax
from jax._src import hardware_utils
from jax.experimental import topologies

from keras_dist.backends.machine import NO_TPU
from keras_dist.core.tpus import Topology


def compile_only_devices(topology: Topology, num_slices: int) -> list[Any]:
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
    return list(topologies.get_topology_desc(name, "tpu", num_slices=num_slices, **options).devices)


def _keep_libtpu_local(topology: Topology) -> None:
    """Otherwise libtpu asks a cloud metadata server which TPU this machine is."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault(NO_TPU, "1")  # Or child processes would believe the rest.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "true")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", topology.name)
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    has_gpu_plugin = importlib.util.find_spec("jax_plugins") is not None
    if not jax.config.jax_platforms and not has_gpu_plugin:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", "cpu")
