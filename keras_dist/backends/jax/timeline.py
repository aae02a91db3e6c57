"""A GPU step's time, from the timeline by which XLA's latency-hiding scheduler ordered it.

That timeline has gaps, so the final program is replayed with its durations where it has them:

- A loop counts nothing in its parent, and a conditional's branches are missing.
- A library's kernel has a placeholder, and so has an asynchronous copy.
- Before Hopper, XLA has no durations at all, and orders ops by rough classes.

Whatever is missing is priced from its bytes and FLOPs, and from the chip's figures.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from keras_dist.backends.jax.hlo import Instruction, Program
from keras_dist.backends.step_protocol import Timing
from keras_dist.core.hardware import LINK_SHARE, Hardware

_KERNEL_SHARE = 0.5
"""A kernel's share of peak FLOPs. cuDNN gets 400 to 600 TFLOPs on an H100 (FlashAttention-3)."""
# Fractions of the data sheet's figures that large ops reach on an H100, by XLA's measured tables.
_MATMUL_SHARE, _MEMORY_SHARE = 0.75, 0.9
_WORST_TUNED = 2
"""Caps a matmul's time over our estimate. Untuned, XLA prices some at 50 times their roofline."""
_LAUNCH_SECONDS, _HOST_TRIP_SECONDS = 1e-6, 1e-5
_SMALLEST_GAP = 1.5
"""The microseconds between two ops beyond which the gap counts as waiting."""
_FREE = "parameter constant bitcast tuple get-tuple-element after-all opt-barrier".split()
_FIELD = re.compile(
    r'^ {4,6}(name|id|start_timestamp_cycles|end_timestamp_cycles): "?([^"\n]*)', re.M
)


class Span(NamedTuple):
    start: float
    end: float
    idle: float
    """The computation's total idle time before this span."""


def dump_options(folder: str) -> dict[str, str | bool]:
    return {"xla_dump_to": folder, "xla_dump_latency_hiding_schedule": True}


def read_spans(folder: str) -> dict[str, Span]:
    """Returns each instruction's span in seconds, or {} if the dump has no durations."""
    file = max(Path(folder).glob("*.schedule.txt"), key=lambda x: x.stat().st_size, default=None)
    if file is None:
        return {}
    module, _, schedules = file.read_text().partition("\ncomputation_schedules {")
    names, name = {}, ""
    for field, text in _FIELD.findall(module):
        name = text if field == "name" else name
        names[text] = name
    spans, is_timed = {}, False
    for schedule in schedules.split("\ncomputation_schedules {"):
        previous = idle = 0.0
        for entry in schedule.split("  instructions {")[1:]:
            fields = dict(_FIELD.findall(entry))
            start, end = (float(fields.get(f"{x}_timestamp_cycles", 0)) for x in ("start", "end"))
            is_timed |= end - start > 1.5 and round(end - start, 4) % 1 > 0
            idle, previous = idle + max(start - previous - _SMALLEST_GAP, 0), end
            spans[names[fields.get("id", "0")]] = Span(start / 1e6, end / 1e6, idle / 1e6)
    return spans if is_timed else {}


class Replay:
    """Simulates a program on two streams: one computes, and one runs collectives in order."""

    def __init__(
        self,
        program: Program,
        spans: dict[str, Span],
        chip: Hardware,
        link_seconds: Callable[[Instruction], tuple[float, bool]],
    ) -> None:
        """`link_seconds` gives a collective's time at full speed, and whether it crosses nodes."""
        self._program, self._spans, self._chip = program, spans, chip
        self._link_seconds = link_seconds

    def timing(self, computation: str | None = None) -> Timing:
        instructions = self._program.instructions_of(computation)
        now = exposed = link_free = 0.0
        ends: dict[str, float] = {}
        finishes = {x.operands[0]: x for x in instructions if x.opcode.endswith("-done")}
        for each in instructions:
            if (collective := self._program.collective_in(each)) is not None:
                seconds = self._collective_seconds(each, collective, finishes.get(each.name))
                link_free = ends[each.name] = max(now, link_free) + seconds
            is_blocking = each.name not in finishes or each.is_synchronous
            is_waiting = collective is not None and is_blocking
            if is_waiting or each.opcode.endswith("-done"):
                wait = max(ends.get(each.name if is_waiting else each.operands[0], 0) - now, 0)
                now, exposed = now + wait, exposed + wait
            elif collective is None:
                own = self._timing_of(each)
                now, exposed = now + own.seconds, exposed + own.exposed_seconds
        return Timing(now, exposed)

    def _timing_of(self, each: Instruction) -> Timing:
        if each.opcode in ("while", "conditional", "call"):
            bodies = [(self.timing(name), runs) for name, runs in self._program.bodies_of(each)]
            seconds, exposed = (sum(own[n] * runs for own, runs in bodies) for n in range(2))
            # The host has to read a branch's index from the device.
            return Timing(seconds + _HOST_TRIP_SECONDS * (each.opcode == "conditional"), exposed)
        if each.opcode in _FREE:
            return Timing(0, 0)
        if each.kernel_scope:
            return Timing(self._program.kernel_flops(each) / (_KERNEL_SHARE * self._chip.flops), 0)
        is_float8 = "f8e" in self._program.operand_types(each)
        flops = self._program.flops_of(each) / (2 if is_float8 else 1)
        span = self._spans.get(each.scheduling_name)
        is_library_call = each.opcode == "custom-call" and not flops
        is_placeholder = each.opcode.endswith("-start") or is_library_call
        moving = self._program.bytes_moved(each) / (_MEMORY_SHARE * self._chip.memory_bandwidth)
        ours = max(moving, flops / (_MATMUL_SHARE * self._chip.flops)) + _LAUNCH_SECONDS
        if not span or is_placeholder or span.end - span.start < flops / self._chip.flops:
            return Timing(ours, 0)
        return Timing(min(span.end - span.start, _WORST_TUNED * ours if flops else math.inf), 0)

    def _collective_seconds(
        self, start: Instruction, collective: Instruction, done: Instruction | None
    ) -> float:
        """Estimates a collective's duration. XLA's timeline shows it only if an op waits for it."""
        seconds, crosses = self._link_seconds(collective)
        ours = seconds / LINK_SHARE
        if crosses:  # XLA knows nothing of the links between nodes.
            return ours
        name = start.scheduling_name
        begun = self._spans.get(name)
        ended = self._spans.get(done.scheduling_name if done else name.replace("-start", "-done"))
        if not begun or not ended or ended.start < begun.end:
            return ours
        window = ended.start - begun.end
        return window if ended.idle > begun.idle else min(window, ours)
