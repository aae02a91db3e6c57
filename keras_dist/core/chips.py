"""The table of known GPUs and TPUs, and the parsers of their names."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from keras_dist.core.hardware import GIB, Hardware


class GpuCores(NamedTuple):
    """What XLA's GPU compiler must know to compile without the device."""

    device_name: str
    capability: tuple[int, int]
    multiprocessors: int
    fpus: int
    threads: int
    shared_memory: int
    clock_ghz: float
    l2_cache: int


class Chip(NamedTuple):
    hardware: Hardware
    names: str
    """A regex for its names, in lower case and without maker, spaces and dashes."""
    source: str
    cores: GpuCores | None = None


_BOOK = 'Every figure: "How to Scale Your Model".'
_XLA = "Memory, its bandwidth and the cores: XLA's target_config specs."
_DGX = (
    f"{_XLA} FLOPs and NVLink: NVIDIA's datasheet. Network: one adapter for each GPU, as in a DGX."
)
_PCIE = (
    "Cores, FLOPs, bandwidth and PCIe: NVIDIA's datasheet. Memory: what the driver gives with ECC. "
    "Network: assumed, 100 Gbit/s for four GPUs."
)
_GEFORCE = (
    "Cores, FLOPs with float32 sums, and bandwidth: NVIDIA's whitepapers. These cards cannot reach "
    "each other's memory, so data crosses PCIe twice. Network: assumed, 10 Gbit/s."
)
_AMPERE = GpuCores("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 2048, 167936, 1.41, 41943040)
_HOPPER = GpuCores("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 233472, 1.98, 52428800)

# FLOPs are dense bfloat16, or float16 on the T4. A ring uses two links, so a GPU's link has half
# of what the GPU can send.
_TABLE = [
    Chip(Hardware(32 * GIB, 1.2e12, 2.75e14, 4.5e10, 6.25e9, "v4"), "v4", _BOOK),
    Chip(Hardware(16 * GIB, 8.1e11, 1.97e14, 4.5e10, 3.125e9, "v5e"), "v5(e|lite|litepod)", _BOOK),
    Chip(Hardware(96 * GIB, 2.8e12, 4.59e14, 9e10, 6.25e9, "v5p"), "v5p?", _BOOK),
    Chip(Hardware(32 * GIB, 1.6e12, 9.2e14, 9e10, 1.25e10, "v6e"), "v6(e|lite)", _BOOK),
    Chip(
        Hardware(96 * GIB, 3.7e12, 1.155e15, 4.5e10, 6.25e9, "tpu7x"),
        "v?7x",
        "A device is one of the chip's two cores, and gets half of each figure. Memory, its "
        'bandwidth and FLOPs: JAX\'s tpu_info. Links and network: "How to Scale Your Model".',
    ),
    Chip(
        Hardware(85100068864, 2.039e12, 3.12e14, 1.5e11, 2.5e10, "a100"),
        "a100(sxm4?|pcie)?(80gb(pcie)?)?",
        _DGX,
        _AMPERE,
    ),
    Chip(
        Hardware(42298834944, 1.555e12, 3.12e14, 1.5e11, 2.5e10, "a100-40gb"),
        "a100(sxm4?|pcie)?40gb",
        _DGX,
        _AMPERE._replace(device_name="NVIDIA A100-SXM4-40GB"),
    ),
    Chip(
        Hardware(84942979072, 3.352e12, 9.89e14, 2.25e11, 5e10, "h100", 5e10),
        "h100(sxm5?)?(80gb)?(hbm3)?",
        _DGX,
        _HOPPER,
    ),
    Chip(
        Hardware(151397597184, 4.8e12, 9.89e14, 2.25e11, 5e10, "h200", 5e10),
        "h200(141gb)?(hbm3e)?",
        _DGX,
        _HOPPER._replace(device_name="NVIDIA H200"),
    ),
    Chip(
        Hardware(191502876672, 7.672e12, 2.25e15, 4.5e11, 5e10, "b200", 5e10),
        "b200",
        _DGX,
        GpuCores("NVIDIA B200", (10, 0), 148, 128, 2048, 233472, 1.965, 132644864),
    ),
    Chip(
        Hardware(22 * GIB, 3e11, 1.21e14, 1.6e10, 3.125e9, "l4"),
        "l4",
        _PCIE,
        GpuCores("NVIDIA L4", (8, 9), 58, 128, 1536, 102400, 2.04, 50331648),
    ),
    Chip(
        Hardware("14.75GiB", 3.2e11, 6.5e13, 8e9, 3.125e9, "t4", 1.2e10),  # type: ignore[arg-type]
        "t4",
        _PCIE,
        GpuCores("Tesla T4", (7, 5), 40, 64, 1024, 65536, 1.59, 4194304),
    ),
    Chip(
        Hardware(int(22.1 * GIB), 6e11, 7e13, 1.6e10, 3.125e9, "a10g"),
        "a10g",
        _PCIE,
        GpuCores("NVIDIA A10G", (8, 6), 80, 128, 1536, 102400, 1.71, 6 * 2**20),
    ),
    Chip(
        Hardware(int(44.4 * GIB), 8.64e11, 3.62e14, 1.6e10, 3.125e9, "l40s"),
        "l40s",
        _PCIE,
        GpuCores("NVIDIA L40S", (8, 9), 142, 128, 1536, 102400, 2.52, 96 * 2**20),
    ),
    Chip(
        Hardware(int(95 * GIB), 1.792e12, 5.04e14, 3.2e10, 3.125e9, "rtxpro6000", 5e10),
        "rtxpro6000(blackwell.*)?",
        _PCIE,
        GpuCores(
            "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 128, 1536, 102400, 2.617, 128 * 2**20
        ),
    ),
    Chip(
        Hardware(int(23.6 * GIB), 9.36e11, 7.1e13, 8e9, 1.25e9, "rtx3090"),
        "(geforce)?rtx3090",
        _GEFORCE,
        GpuCores("NVIDIA GeForce RTX 3090", (8, 6), 82, 128, 1536, 102400, 1.695, 6 * 2**20),
    ),
    Chip(
        Hardware(int(23.6 * GIB), 1.008e12, 1.65e14, 8e9, 1.25e9, "rtx4090"),
        "(geforce)?rtx4090",
        _GEFORCE,
        GpuCores("NVIDIA GeForce RTX 4090", (8, 9), 128, 128, 1536, 102400, 2.52, 72 * 2**20),
    ),
    Chip(
        Hardware(int(31.4 * GIB), 1.792e12, 2.095e14, 1.6e10, 1.25e9, "rtx5090", 5e10),
        "(geforce)?rtx5090",
        _GEFORCE,
        GpuCores("NVIDIA GeForce RTX 5090", (12, 0), 170, 128, 1536, 102400, 2.41, 96 * 2**20),
    ),
]
CHIPS = {chip.hardware.name: chip for chip in _TABLE}
GPUS = {name: chip for name, chip in CHIPS.items() if chip.cores}


def is_cpu(hardware: Hardware) -> bool:
    return hardware.name.lower() == "cpu"


def is_tpu(hardware: Hardware) -> bool:
    return hardware.name in CHIPS and hardware.name not in GPUS


def chip_named(name: str) -> Hardware | None:
    """Returns the chip of a name such as "h100" or "TPU v5 lite", or None."""
    text = re.sub(r"tpu|nvidia|tesla|[\s_-]", "", name.lower())
    return next((chip.hardware for chip in _TABLE if re.fullmatch(chip.names, text)), None)


def rough_figures(name: str, memory: int) -> Hardware:
    """Returns guessed figures for an unknown device: a CPU core's, or else an A100's."""
    if name.lower() == "cpu":
        return Hardware(memory, 1e10, 5e10, 2.5e9, 1e9, name)
    return dataclasses.replace(CHIPS["a100"].hardware, memory=memory, name=name)


_MOST_GPUS_IN_A_BOX = 16


def parse_gpu_topology(name: object) -> tuple[Chip, int]:
    """Returns the chip and the GPUs per node of a name such as "h100-8"."""
    kind, _, count = name.strip().lower().rpartition("-") if isinstance(name, str) else ("",) * 3
    hardware = chip_named(kind)
    if not hardware or hardware.name not in GPUS or not re.fullmatch("[1-9][0-9]{0,3}", count):
        raise ValueError(
            f"{name!r} is not a GPU topology. Name one of {list(GPUS)} and how many a node has, "
            "as in 'h100-8'."
        )
    cards = (chip.hardware for key, chip in GPUS.items() if key.split("-")[0] == kind)
    meant = next((x for x in cards if abs(int(count) * GIB / x.memory - 1) < 0.1), None)
    if meant and int(count) > _MOST_GPUS_IN_A_BOX:
        raise ValueError(
            f"{name!r} would be a node of {count} GPUs. Did you mean the {meant.name} with {count} "
            f"GB? Name it and how many a node has, as in '{meant.name}-8'."
        )
    return GPUS[hardware.name], int(count)


def parse_hardware(hardware: object) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    fields = [field.name for field in dataclasses.fields(Hardware)]
    if isinstance(hardware, Mapping):
        if not set(fields[:4]) <= set(hardware) <= set(fields):
            raise ValueError(
                f"The hardware's figures must have the keys {fields[:4]} and may have "
                f"{fields[4:]}, but have {list(hardware)}."
            )
        return Hardware(**hardware)
    if not isinstance(hardware, str):
        raise TypeError(
            f"hardware must be a chip's name, a keras_dist.Hardware or a dict, but is {hardware!r}."
        )
    if (chip := chip_named(hardware)) is None:
        raise ValueError(
            f"The chip {hardware!r} is not one of {list(CHIPS)}. For another, give its figures as "
            "a keras_dist.Hardware."
        )
    return chip
