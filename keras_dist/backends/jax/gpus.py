"""NVIDIA GPUs under JAX: devices that only compile, their memory, and the compiler's options."""

import functools
import operator
import os
from importlib import metadata
from typing import NamedTuple

import jax
from jax._src import hardware_utils, xla_bridge
from jax._src.lib import cuda_versions
from jax.experimental import topologies

from keras_dist.backends.jax.shardings import can_run
from keras_dist.core.chips import Chip, chip_named
from keras_dist.core.types import Function
from keras_dist.runtime.trace import current_trace

_SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_RESERVED_SHARED_MEMORY = 1024
_CUDNN_OF_DRY_RUNS = 91200
_MIB = 2**20

_OPTIONS: dict[str, bool | int | str] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_reduce_combine_threshold_bytes": 128 * _MIB,
    "xla_gpu_all_gather_combine_threshold_bytes": 64 * _MIB,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    # We choose and report what is rematerialized. XLA's own pass would do it silently.
    "xla_disable_hlo_passes": "rematerialization",
}
_GRADIENTS_TOGETHER = 64 * _MIB
_FLOAT8_SINCE = (8, 9)
_SCHEDULERS_SHARE, _SCHEDULERS_PERCENT = 0.8, 95
"""XLA schedules for 80% of the card less a 5% margin, however much JAX has allocated."""


class Gpu(NamedTuple):
    capability: tuple[int, ...]
    cudnn_version: int


@functools.cache
def with_cudnn(device: jax.Device) -> Gpu | None:
    """Describes an NVIDIA GPU that has cuDNN. Returns None for any other device."""
    if not is_nvidia(device):
        return None
    if not can_run(device):
        return Gpu(capability_of(device), _CUDNN_OF_DRY_RUNS)
    return Gpu(capability_of(device), cuda_versions.cudnn_get_version()) if cuda_versions else None


def capability_of(device: jax.Device) -> tuple[int, ...]:
    return tuple(map(int, device.compute_capability.split(".")))


def answer_check(original: Function, *wanted: str) -> object:
    """Answers JAX's cuDNN version and capability checks for the GPU being traced for."""
    if (gpu := current_trace().gpu) is None:
        return original(*wanted)
    if not wanted:
        return gpu.cudnn_version
    compare = operator.eq if original.__name__.endswith("_equal") else operator.ge
    return compare(gpu.capability, tuple(map(int, wanted[0].split("."))))


def is_nvidia(device: jax.Device) -> bool:
    """Whether it is an NVIDIA GPU. Others have no compute capability, or one like "gfx942"."""
    return getattr(device, "compute_capability", "").replace(".", "").isdecimal()


def compiler_options(
    device: jax.Device,
    shards: int,
    has_float8: bool = False,
    held: int = 0,
    memory_limit: int | None = None,
) -> dict[str, bool | int | str]:
    """Returns our XLA options, less those in `XLA_FLAGS`. `held` is state bytes per device."""
    # XLA measures a reduce-scatter by its result. Too large a limit merges all of a block's, and
    # then nothing is left to overlap them with.
    options: dict[str, bool | int | str] = {
        "xla_gpu_reduce_scatter_combine_threshold_bytes": _GRADIENTS_TOGETHER // shards,
        **_OPTIONS,
    }
    if has_float8 and capability_of(device) >= _FLOAT8_SINCE:
        options["xla_gpu_enable_triton_gemm"] = False  # Triton's matmuls would be in bfloat16.
    if (chip := chip_named(device.device_kind)) is not None:
        room = min(memory_limit or chip.memory, memory_share() * chip.memory) - held
        share = room / max(_SCHEDULERS_SHARE * chip.memory - held, 1)
        options["xla_gpu_memory_limit_slop_factor"] = max(int(_SCHEDULERS_PERCENT * share), 1)
    users_own = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in users_own}


def memory_share() -> float:
    """Returns the fraction of a GPU's memory that JAX's allocator takes."""
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        return 1
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            try:
                share = float(text)
            except ValueError:
                share = 0
            if not share > 0:
                raise ValueError(f"{name} must be a fraction such as 0.9, but is {text!r}.")
            return min(share, 1)
    return 0.75


def compile_only_devices(chip: Chip, per_node: int, nodes: int) -> list[jax.Device]:
    _register_plugin()
    options = {"target_config": _target_config(chip), "topology": f"{nodes}x1x{per_node}"}
    return list(topologies.get_topology_desc(platform="cuda", **options).devices)


def _register_plugin() -> None:
    """Loads JAX's CUDA plugin, skipping its driver check on a machine with no GPU."""
    plugins = [x for x in metadata.entry_points(group="jax_plugins") if "cuda" in x.name]
    if not plugins:
        raise ImportError(
            "GPU devices need XLA's GPU compiler, though no GPU. Install keras-dist's `cuda` "
            'extra: pip install "keras-dist[cuda]".'
        )
    if not hardware_utils.has_visible_nvidia_gpu():
        os.environ.setdefault(_SKIP_CHECK, "1")
    xla_bridge._discover_and_register_pjrt_plugins()
    if "cuda" not in xla_bridge._topology_factories:  # JAX had tried it before, and given up.
        plugins[-1].load().initialize()


def _target_config(chip: Chip) -> str:
    """Returns the chip's `GpuTargetConfigProto` as text."""
    cores, hardware = chip.cores, chip.hardware
    if cores is None:
        raise ValueError(f"{hardware.name} is not a GPU.")
    major, minor = cores.capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
        gpu_device_info {{
            threads_per_warp: 32 threads_per_block_limit: 1024
            threads_per_core_limit: {cores.threads}
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            shared_memory_per_block: 49152 shared_memory_per_core: {cores.shared_memory}
            shared_memory_per_block_optin: {cores.shared_memory - _RESERVED_SHARED_MEMORY}
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: {cores.multiprocessors} fpus_per_core: {cores.fpus}
            clock_rate_ghz: {cores.clock_ghz} l2_cache_size: {cores.l2_cache}
            memory_bandwidth: {int(hardware.memory_bandwidth)}
            device_memory_size: {hardware.memory}
            cuda_compute_capability {{
                major: {major} minor: {minor} feature_extension: {features}
            }}
            dnn_version: "9.12.0" runtime_version: "13.0.0" driver_version: "13.0.0"
        }}
        platform_name: "CUDA"
        device_description_str: "{cores.device_name}"
        dnn_version_info {{ major: 9 minor: 12 }}
    """
