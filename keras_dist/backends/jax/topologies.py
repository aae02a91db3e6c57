"""TPU devices that can be compiled for, on a machine with no TPU."""

import glob
import importlib.util
import os
from typing import Any

import jax
from jax.experimental import topologies

from keras_dist.specs.tpus import Topology

_GOOGLE_PCI_VENDOR = "0x1ae0"
_NOT_NETWORK_OR_DISK = ("0x12", "0xff")


def compile_only_devices(topology: Topology, num_slices: int) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise ImportError("TPU devices need the TPU compiler. Install keras-dist's `tpu` extra.")
    if not _is_tpu_host():
        _keep_libtpu_local(topology)
    options: dict[str, Any] = {}
    if topology.chip in ("v4", "v5p"):
        options = {"chip_config_name": "megacore", "chips_per_host_bounds": (2, 2, 1)}
    elif topology.sizes == (1, 1):
        options = {"chips_per_host_bounds": (1, 1, 1)}
    name = f"{topology.chip}:{'x'.join(map(str, topology.sizes))}"
    return list(topologies.get_topology_desc(name, "tpu", num_slices=num_slices, **options).devices)


def _is_tpu_host() -> bool:
    for folder in glob.glob("/sys/bus/pci/devices/*"):
        with open(f"{folder}/vendor") as vendor, open(f"{folder}/class") as kind:
            if (
                vendor.read().strip() == _GOOGLE_PCI_VENDOR
                and kind.read()[:4] in _NOT_NETWORK_OR_DISK
            ):
                return True
    return False


def _keep_libtpu_local(topology: Topology) -> None:
    """Otherwise libtpu asks a cloud metadata server which TPU this machine is."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "true")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", topology.name)
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    has_gpu_plugin = importlib.util.find_spec("jax_plugins") is not None
    if not jax.config.jax_platforms and not has_gpu_plugin:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", "cpu")
