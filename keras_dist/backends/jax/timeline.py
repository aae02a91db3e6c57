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

from keras_dist.backends.jax import hlo
from keras_dist.backends.jax.hlo import Instruction, Program
from keras_dist.backends.step_protocol import Timing
from keras_dist.core.hardware import Hardware

_KERNEL_SHARE = 0.5
"""Of the peak FLOPs. In the FlashAttention-3 paper, cuDNN gets 400 to 600 TFLOPs from an H100."""
# What XLA's measured tables give large ops on an H100, as shares of the data sheet's figures.
_MATMUL_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.75, 0.9, 0.6
_WORST_TUNED = 2
"""Without a GPU, XLA cannot tune a matmul's tiles, and prices some at 50 times their roofline."""
_LAUNCH_SECONDS, _HOST_TRIP_SECONDS = 1e-6, 1e-5
_SMALLEST_GAP = 1.5
"""In microseconds. A longer one between two ops is spent waiting."""
_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "after-all",
    "opt-barrier",
}
_FIELD = re.compile(
    r'^ {4,6}(name|id|start_timestamp_cycles|end_timestamp_cycles): "?([^"\n]*)', re.M
)


class Span(NamedTuple):
    start: float
    end: float
    idle: float
    """How long its computation has stood still by its start."""


def dump_options(folder: str) -> dict[str, str | bool]:
    return {"xla_dump_to": folder, "xla_dump_latency_hiding_schedule": True}


def read_spans(folder: str) -> dict[str, Span]:
    """In seconds, by the instructions' names. Empty if the timeline has no durations."""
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
    """One stream computes, and another runs the collectives, one after another."""

    def __init__(
        self,
        program: Program,
        spans: dict[str, Span],
        chip: Hardware,
        link_seconds: Callable[[Instruction], float],
    ) -> None:
        """`link_seconds` is what a collective takes at the links' full speed."""
        self._program, self._spans, self._chip, self._link_seconds = (
            program,
            spans,
            chip,
            link_seconds,
        )

    def timing(self, computation: str | None = None) -> Timing:
        instructions = self._program.instructions_of(computation)
        now = exposed = link_free = 0.0
        ends: dict[str, float] = {}
        finishes = {x.operands[0]: x for x in instructions if x.opcode.endswith("-done")}
        for each in instructions:
            if (collective := self._program.collective_in(each)) is not None:
                seconds = self._collective_seconds(each, collective, finishes.get(each.name))
                link_free = ends[each.name] = max(now, link_free) + seconds
            is_waiting = collective is not None and (
                each.name not in finishes or each.is_synchronous
            )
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
        flops = self._program.flops_of(each) / (
            2 if "f8e" in self._program.operand_types(each) else 1
        )
        span = self._spans.get(each.scheduling_name)
        is_placeholder = each.opcode.endswith("-start") or (
            each.opcode == "custom-call" and not flops
        )
        moving = self._program.bytes_moved(each) / (_MEMORY_SHARE * self._chip.memory_bandwidth)
        ours = max(moving, flops / (_MATMUL_SHARE * self._chip.flops)) + _LAUNCH_SECONDS
        if not span or is_placeholder or span.end - span.start < flops / self._chip.flops:
            return Timing(ours, 0)
        return Timing(min(span.end - span.start, _WORST_TUNED * ours if flops else math.inf), 0)

    def _collective_seconds(
        self, start: Instruction, collective: Instruction, done: Instruction | None
    ) -> float:
        """XLA's timeline shows a collective's duration only where something waits for it."""
        ours = self._link_seconds(collective) / _LINK_SHARE
        begun = self._spans.get(start.scheduling_name)
        ended = self._spans.get(
            done.scheduling_name if done else hlo.done_name(start.scheduling_name)
        )
        if not begun or not ended or ended.start < begun.end:
            return ours
        window = ended.start - begun.end
        return window if ended.idle > begun.idle else min(window, ours)
