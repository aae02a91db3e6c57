"""An accelerator's memory, speed and bandwidths, and the time of a collective."""

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from keras_dist.core.export import export

GIB = 2**30
HOP_SECONDS = 1e-6
DCN_LATENCY_SECONDS = 2e-5
LINK_SHARE = 0.6
"""The fraction of a link's speed that a large collective reaches on an H100, by XLA's tables."""
SUBLANES, LANES = 8, 128
"""The shape of the tiles in which a TPU stores a tensor."""

_SLOWEST_LINK = 1e6
"""Any smaller number has surely lost its unit."""
_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_bytes(size: Any, subject: str) -> int:
    """Parses a number of bytes, or a string such as "14GiB"."""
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


def parse_bandwidth(rate: Any, subject: str) -> float:
    """Parses bytes per second, or a string such as "100Gbps" (bits) or "12.5GB/s" (bytes)."""
    number = rate
    if isinstance(rate, str):
        unit = r"(?i:([kmgt]i?)?)(b|B|(?i:bits?|bytes?))(?i:/s|ps)?"
        match = re.fullmatch(rf"\s*((?:\d+\.?\d*|\.\d+)(?:[eE]\+?\d+)?)\s*(?:{unit})?\s*", rate)
        number = float(match[1]) * _UNITS[f"{match[2] or ''}b".lower()] if match else 0
        number /= 8 if match and (match[3] == "b" or "bit" in (match[3] or "").lower()) else 1
    elif isinstance(rate, bool) or not isinstance(rate, Real):
        raise TypeError(f"{subject} must be a number or a string, but is {rate!r}.")
    if not _SLOWEST_LINK <= number < math.inf:
        raise ValueError(
            f"{subject} must be a speed such as '100Gbps' or '12.5GB/s', or a million or more "
            f"bytes per second, but is {rate!r}."
        )
    return float(number)


def check_rate(rate: Any, subject: str) -> None:
    if isinstance(rate, bool) or not isinstance(rate, Real):
        raise TypeError(f"{subject} must be a number, but is {rate!r}.")
    if not 0 < float(rate) < math.inf:
        raise ValueError(f"{subject} must be positive and finite, but is {rate!r}.")


@export
@dataclass(frozen=True)
class Hardware:
    """One chip's memory, speed and bandwidths. Use it for a chip that keras-dist does not know.

    Args:
        memory: Bytes, or a size such as `"80GiB"`.
        memory_bandwidth: Bytes per second.
        flops: The peak FLOPs per second of matmuls.
        link_bandwidth: Bytes per second, one way, to a neighbour in the same slice (ICI).
        dcn_bandwidth: Bytes per second to another slice.
        name: For reports.
        host_bandwidth: Bytes per second, one way, to the host's memory.

    ```python
    chip = keras_dist.Hardware("48GiB", memory_bandwidth=9e11, flops=3e14, link_bandwidth=2e10)
    ```
    """

    memory: int
    memory_bandwidth: float
    flops: float
    link_bandwidth: float
    dcn_bandwidth: float = 6.25e9
    name: str = "custom"
    host_bandwidth: float = 2.5e10

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory", parse_bytes(self.memory, "The hardware's memory"))
        for name in (
            "memory_bandwidth",
            "flops",
            "link_bandwidth",
            "dcn_bandwidth",
            "host_bandwidth",
        ):
            check_rate(getattr(self, name), f"The hardware's {name}")

    def gather_seconds(self, nbytes: Any, inside: int, across: int = 1) -> Any:
        """Returns the time to all-gather or reduce-scatter `nbytes` in all, on two-way rings.

        `inside` devices of each of `across` slices take part. An all-reduce takes twice as long.
        """
        seconds = nbytes * (1 - 1 / inside) / (2 * self.link_bandwidth)
        seconds += nbytes / inside * (1 - 1 / across) / self.dcn_bandwidth
        return seconds + (inside // 2) * HOP_SECONDS + (across > 1) * DCN_LATENCY_SECONDS

    def send_seconds(self, nbytes: float, crosses: bool) -> float:
        """Returns the time for each device to send `nbytes` to one other."""
        if crosses:
            return nbytes / self.dcn_bandwidth + DCN_LATENCY_SECONDS
        return nbytes / (2 * self.link_bandwidth) + HOP_SECONDS
