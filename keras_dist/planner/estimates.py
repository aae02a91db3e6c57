"""The cost model of `search`: a step's peak memory and time on a mesh, without compiling."""

import math
from typing import NamedTuple

import numpy as np

from keras_dist.core.chips import is_cpu
from keras_dist.core.hardware import Hardware
from keras_dist.planner.costs import NEVER_HIDDEN
from keras_dist.planner.demands import Share
from keras_dist.planner.workload import Arrangement, Weight, Workload

_STORING = ("fsdp", "expert", "context")
_WITH_OTHER_TOKENS = ("data", *_STORING)
_PASSES_OVER_A_COPY = 5
"""Memory passes per all-gathered weight: a write, two reads, and its gradient's write and read."""

# These were fitted to what XLA's GPU compiler makes of the models of `benchmarks.search`.
_ACTIVATIONS = np.array([1.5, 0.8, 0])
"""The ratio of compiled to graph activation bytes, by `Share`."""
_HEAD_GRADIENTS, _EXPERT_GRADIENTS, _KEY_GRADIENTS = 2.1, 1.4, 1.6
"""How many copies of each of these gradients one layer's backward pass holds."""
_WHOLE_SEQUENCE = 0.7
"""Under a context axis, the part of one block's activations that is held for all tokens."""


class Estimate(NamedTuple):
    """A step's predicted cost on one device."""

    peak_bytes: int
    seconds: float
    limited_by: str


class Estimator:
    def __init__(
        self,
        job: Workload,
        arrangement: Arrangement,
        hardware: Hardware,
        remat: bool,
        microbatches: int = 1,
        offload: str | None = None,
    ) -> None:
        self._microbatches, self._offload = microbatches, offload
        self._job, self._arrangement, self._chip = job, arrangement, hardware
        self._sizes, self._remat = arrangement.sizes, remat
        self._weights = job.alike_weights
        self._storing = self._count(_STORING)
        self.batch_shards = self._count(("data", "fsdp", "expert"))

    def estimate(self) -> Estimate:
        return Estimate(self.peak_bytes(self._job.rows), *self.seconds())

    def seconds(self) -> tuple[float, str]:
        """Returns a step's time, and what takes the most of it."""
        job, chip = self._job, self._chip
        demands, shares = job.demands, self._shares(job.rows)
        more = 1 + self._remat * demands.repeated_flops / (demands.flops or 1)
        computing = more * demands.flops * shares[Share.FEATURES] / chip.flops
        touched = more * float(demands.touched @ shares)
        for weight, count in self._weights.items():
            whole = 1 / self._count(self._kept_axes(weight, job.rows)) - shares[Share.WEIGHTS]
            touched += count * _PASSES_OVER_A_COPY * weight.copy_bytes * whole
        reading = touched / chip.memory_bandwidth
        working = max(computing, reading)
        of_weights = sum(n * self._weight_seconds(weight) for weight, n in self._weights.items())
        of_activations = self._activation_seconds(more)
        # As in a plan, weights and gradients travel while the device works, and activations do not.
        hidden = 0 if is_cpu(chip) else min(working, (1 - NEVER_HIDDEN) * of_weights)
        parts = {"compute": computing, "memory": reading, "network": of_weights + of_activations}
        seconds = (working + parts["network"] - hidden) * self._microbatches
        slots = sum(n * self._offloaded(weight) for weight, n in self._weights.items())
        parts["the host link"] = 2 * slots * shares[Share.WEIGHTS] / chip.host_bandwidth
        seconds += parts["the host link"]
        return float(seconds), max(parts, key=parts.__getitem__)

    def peak_bytes(self, rows: int) -> int:
        job, sizes, shares = self._job, self._sizes, self._shares(rows)
        held = job.demands.held_with_remat if self._remat else job.demands.held
        blocks, shards = job.blocks or 1, self._storing * sizes.tensor
        state = copies = 0.0
        # The graph has a fused head's gradient several times, where the compiler has one sum.
        is_fused = any(weight.classes for weight in self._weights)
        gradients = 0 if is_fused else held[Share.WEIGHTS].max() / shards
        for weight, count in self._weights.items():
            stored = weight.state_bytes - self._offloaded(weight)
            state += count * stored / (shards if len(weight.shape) > 1 else 1)
            state += count * weight.gradient_bytes / shards * (self._microbatches > 1)  # Their sum.
            kept = self._count(self._kept_axes(weight, rows))
            copy, gradient = weight.copy_bytes / kept, weight.gradient_bytes / kept
            if kept == shards and weight.copy_bytes in (weight.gradient_bytes, weight.state_bytes):
                copy = 0  # It is used as it is stored.
            if weight.experts:  # One layer's are held at a time.
                copy = (copy + _EXPERT_GRADIENTS * gradient) / (blocks if weight.block else 1)
            elif weight.block and self._remat:
                copy *= 2 / blocks  # The next block's weights are prefetched.
            copies += count * copy
            gradients = max(gradients, gradient * (_HEAD_GRADIENTS if weight.classes else 1))
        keys = job.demands.attended * shares[Share.FEATURES] * sizes.context * (sizes.context > 1)
        keys *= (not self._remat) + _KEY_GRADIENTS / blocks
        of_block = job.demands.held[Share.TOKENS].max() * shares[Share.TOKENS] / blocks
        of_others = keys + _WHOLE_SEQUENCE * of_block * (sizes.context - 1)
        activations = (shares * _ACTIVATIONS @ held).max()
        if self._offload == "all":  # What is left is one block's.
            activations = min(
                activations, (shares * _ACTIVATIONS @ job.demands.held).max() / blocks
            )
        return math.ceil(state + copies + gradients + of_others + activations)

    def _offloaded(self, weight: Weight) -> int:
        is_offloaded = self._offload and weight.gradient_bytes
        return weight.state_bytes - weight.gradient_bytes if is_offloaded else 0

    def logit_bytes(self) -> int:
        """Returns the bytes that an unfused loss adds to `peak_bytes`."""
        job = self._job
        heads = (x for x in self._weights if x.classes and len(x.shape) > 1)
        each = sum(x.classes * x.copy_bytes / math.prod(x.shape) for x in heads)
        return math.ceil(each * job.rows * job.length * self._shares(job.rows)[Share.FEATURES])

    def _shares(self, rows: int) -> np.ndarray:
        """Returns a device's fraction of each `Share` of tensor, in one microbatch of `rows`."""
        sizes = self._sizes
        tokens = (
            math.ceil(rows / self._microbatches / self.batch_shards)
            / self._job.rows
            / sizes.context
        )
        return np.array([tokens, tokens / sizes.tensor, 1 / (self._storing * sizes.tensor)])

    def _kept_axes(self, weight: Weight, rows: int) -> tuple[str, ...]:
        """Returns the axes along which a weight stays sharded while it is used."""
        if len(weight.shape) < 2:
            return ()
        if weight.experts:
            return ("expert", "tensor")
        tokens_travel = (
            rows / self._microbatches * self._job.length < weight.classes * self._sizes.data
        )
        is_table = not weight.copy_bytes and weight.shape[0] > weight.shape[1]
        return (*_STORING, "tensor") if tokens_travel or is_table else ("tensor",)

    def _weight_seconds(self, weight: Weight) -> float:
        kept = self._kept_axes(weight, self._job.rows)
        gathered = tuple(name for name in _STORING if name not in kept and len(weight.shape) > 1)
        summed = tuple(name for name in _WITH_OTHER_TOKENS if name not in (*kept, *gathered))
        passes = 1 + bool(weight.block and (self._remat or weight.experts))
        gradient = weight.gradient_bytes and (weight.copy_bytes or weight.gradient_bytes)
        seconds = passes * self._gather(weight.copy_bytes / self._count(kept), gathered)
        seconds += self._gather(gradient / self._count(kept), gathered)
        once = 2 * self._gather(gradient / self._count(kept + gathered), summed)
        return seconds + once / self._microbatches

    def _activation_seconds(self, more: float) -> float:
        demands, sizes = self._job.demands, self._sizes
        tokens = self._shares(self._job.rows)[Share.TOKENS] * more
        seconds = 2 * self._gather(demands.summed * tokens, ("tensor",))
        keys = demands.attended * tokens * sizes.context / sizes.tensor
        seconds += 3 * self._gather(keys, ("context",))
        return seconds + 4 * self._gather(demands.routed * tokens * sizes.expert, ("expert",))

    def _count(self, axes: tuple[str, ...]) -> int:
        return math.prod(getattr(self._sizes, name) for name in axes)

    def _gather(self, nbytes: float, axes: tuple[str, ...]) -> float:
        inside, across = (math.prod(getattr(x, name) for name in axes) for x in self._arrangement)
        return self._chip.gather_seconds(nbytes, inside, across) if nbytes else 0
