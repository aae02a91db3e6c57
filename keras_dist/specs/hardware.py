"""Figures of accelerators, and what a collective costs on them."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from keras_dist.specs.export import export

GIB = 2**30
HOP_SECONDS = 1e-6
DCN_LATENCY_SECONDS = 2e-5
SUBLANES, LANES = 8, 128
"""A TPU stores a tensor in tiles of this shape."""

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_bytes(size: Any, subject: str) -> int:
    """Reads a number of bytes, or a string such as "14GiB"."""
    expected = f"{subject} must be a positive number of bytes or a size such as '14GiB'"
    count = size
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        count = float(match[1]) * _UNITS.get(match[2], 0) if match else 0
    elif isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"{expected}, but is {size!r}.")
    if not 1 <= count < math.inf:
        raise ValueError(f"{expected}, but is {size!r}.")
    return int(count)


def check_rate(rate: Any, subject: str) -> None:
    if isinstance(rate, bool) or not isinstance(rate, Real):
        raise TypeError(f"{subject} must be a number, but is {rate!r}.")
    if not 0 < float(rate) < math.inf:
        raise ValueError(f"{subject} must be positive and finite, but is {rate!r}.")


@export
@dataclass(frozen=True)
class Hardware:
    """One chip's figures, for a chip that keras-dist does not know by name.

    Args:
        memory: Bytes, or a size such as `"80GiB"`.
        memory_bandwidth: Bytes per second.
        flops: The peak FLOPs per second of matrix products.
        link_bandwidth: Bytes per second, one way, to a neighbour in the same slice (ICI).
        dcn_bandwidth: Bytes per second to another slice.
        name: For reports.
    """

    memory: int
    memory_bandwidth: float
    flops: float
    link_bandwidth: float
    dcn_bandwidth: float = 6.25e9
    name: str = "custom"

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory", parse_bytes(self.memory, "The hardware's memory"))
        for name in ("memory_bandwidth", "flops", "link_bandwidth", "dcn_bandwidth"):
            check_rate(getattr(self, name), f"The hardware's {name}")

    def gather_seconds(self, nbytes: Any, inside: int, across: int = 1) -> Any:
        """An all-gather or reduce-scatter of `nbytes` in all, on rings that run both ways.

        `inside` devices of each of `across` slices take part. An all-reduce takes twice as long.
        """
        seconds = nbytes * (1 - 1 / inside) / (2 * self.link_bandwidth)
        seconds += nbytes / inside * (1 - 1 / across) / self.dcn_bandwidth
        return seconds + (inside // 2) * HOP_SECONDS + (across > 1) * DCN_LATENCY_SECONDS


# From "How to Scale Your Model". It gives no DCN figure for the A100.
CHIPS = {
    chip.name: chip
    for chip in (
        Hardware(32 * GIB, 1.2e12, 2.75e14, 4.5e10, 6.25e9, "v4"),
        Hardware(16 * GIB, 8.1e11, 1.97e14, 4.5e10, 3.125e9, "v5e"),
        Hardware(96 * GIB, 2.8e12, 4.59e14, 9e10, 6.25e9, "v5p"),
        Hardware(32 * GIB, 1.6e12, 9.2e14, 9e10, 1.25e10, "v6e"),
        Hardware(80 * GIB, 2.0e12, 3.12e14, 3e11, 2.5e10, "a100"),
        Hardware(80 * GIB, 3.35e12, 9.9e14, 4.5e11, 5e10, "h100"),
    )
}
_OTHER_NAMES = {"v5lite": "v5e", "v5litepod": "v5e", "v5": "v5p", "v6lite": "v6e"}


def is_cpu(hardware: Hardware) -> bool:
    return hardware.name.lower() == "cpu"


def is_tpu(hardware: Hardware) -> bool:
    return hardware.name in ("v4", "v5e", "v5p", "v6e")


def chip_named(name: str) -> Hardware | None:
    """Also knows the names that devices give themselves, such as "TPU v5 lite"."""
    text = re.sub(r"tpu|nvidia|[\s_-]", "", name.lower())
    return CHIPS.get(_OTHER_NAMES.get(text, text)) or CHIPS.get(text[:4])


def rough_figures(name: str, memory: int) -> Hardware:
    """For a device that is not in the table: a CPU core's proportions, or else an A100's."""
    if name.lower() == "cpu":
        return Hardware(memory, 1e10, 5e10, 2.5e9, 1e9, name)
    return dataclasses.replace(CHIPS["a100"], memory=memory, name=name)


def parse_hardware(hardware: Any) -> Hardware:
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
    chip = chip_named(hardware)
    if chip is None:
        raise ValueError(
            f"The chip {hardware!r} is not one of {list(CHIPS)}. For another, give its figures as "
            "a keras_dist.Hardware."
        )
    return chip
