"""The cost model of `search` for a pipeline: its stages, and all else under FSDP."""

import math
from typing import Any

from keras_dist.core.hardware import Hardware
from keras_dist.core.schedule import schedule_for
from keras_dist.planner.demands import Share
from keras_dist.planner.estimates import Estimate, Estimator
from keras_dist.planner.workload import Arrangement, Workload

_WAITING = 3
"""A stage holds all microbatches as they enter, as they leave, and their gradients."""


class PipelineEstimator(Estimator):
    def __init__(
        self, job: Workload, arrangement: Arrangement, hardware: Hardware, *savings: Any
    ) -> None:
        super().__init__(job, arrangement, hardware, *savings)
        remat, microbatches, offload = self._remat, self._microbatches, self._offload
        self._stages, (inside, outside) = self._sizes.pipeline, job.in_and_outside_blocks
        self._schedule = schedule_for(self._stages, microbatches, job.blocks, job.period)
        one_stage = Arrangement(*(x._replace(pipeline=1) for x in arrangement))
        all_fsdp = Arrangement(
            *(x._replace(pipeline=1, fsdp=x.fsdp * x.pipeline) for x in arrangement)
        )
        self._inside = Estimator(inside, one_stage, hardware, remat, microbatches, offload)
        self._outside = Estimator(outside, all_fsdp, hardware, False, 1, offload)
        self._shards = self._storing * self._sizes.tensor * self._stages
        self._blocks = [(x, count) for x, count in self._weights.items() if x.block]

    def estimate(self) -> Estimate:
        schedule, rows = self._schedule, self._job.rows
        (inside, limited_by), (outside, _) = self._inside.seconds(), self._outside.seconds()
        working = inside / self._stages
        passes, passed = 1 + (self._job.step == "train"), self._passed(rows)
        crosses = self._arrangement.across.pipeline > 1
        sending = passes * schedule.ticks * self._chip.send_seconds(passed, crosses)
        sending += 2 * passes * self._gather(passed * schedule.microbatches, ("pipeline",))
        weights = sum(
            count * x.copy_bytes * (1 + bool(x.gradient_bytes)) for x, count in self._blocks
        )
        sending += self._gather(weights / self._shards, ("pipeline",))
        parts = {limited_by: working, "the bubble": working * (schedule.slowdown - 1)}
        parts["network"] = parts.get("network", 0) + sending
        seconds = sum(parts.values()) + outside
        return Estimate(self.peak_bytes(rows), seconds, max(parts, key=parts.__getitem__))

    def _passed(self, rows: int) -> float:
        return float(self._job.demands.passed * self._shares(rows)[Share.FEATURES])

    def peak_bytes(self, rows: int) -> int:
        job, schedule, shares = self._job, self._schedule, self._shares(rows)
        state = stacks = gradients = copies = 0.0
        for weight, count in self._blocks:
            shards = self._shards if len(weight.shape) > 1 else 1
            state += count * (weight.state_bytes - self._offloaded(weight)) / shards
            stacks += count * weight.copy_bytes / shards
            gradients += count * weight.gradient_bytes / shards
            kept = self._count(self._kept_axes(weight, rows))
            copies += count * (weight.copy_bytes + weight.gradient_bytes) / kept / job.blocks
        saved = (
            self._passed(rows)
            + (not self._remat) * job.demands.products * shares[Share.FEATURES] / job.blocks
        )
        saved *= schedule.turns * job.period * (1 if self._offload == "all" else schedule.ticks)
        one_block = (shares[:2] @ job.demands.held[:2]).max() / job.blocks
        in_loop = saved * (job.step == "train") + job.period * (copies + one_block)
        in_loop += _WAITING * schedule.microbatches * self._passed(rows)
        return math.ceil(state + gradients + stacks + in_loop) + self._outside.peak_bytes(rows)

    def logit_bytes(self) -> int:
        return 0
