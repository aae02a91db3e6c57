"""The cost model of `search` for `generate`: its peak memory, and its time for each token."""

import math

from keras_dist.planner.estimates import Estimate, Estimator

_COPIES_OF_THE_CACHE = 3
"""KerasHub's models stack their layers' caches anew for every token."""
_ACTIVATIONS_IN_PREFILL = 4
_TENSOR_PARALLEL_SHARE = 2 / 7
"""Of a block's seven matmuls, a tensor axis needs a collective after two, and FSDP after all."""


class DecodingEstimator(Estimator):
    def estimate(self) -> Estimate:
        job, chip, sizes = self._job, self._chip, self._sizes
        matrices = [weight for weight in job.weights if len(weight.shape) > 1]
        rows, shards = math.ceil(job.rows / sizes.data), self._storing * sizes.tensor
        read = sum(x.state_bytes for x in matrices) / shards + self._cache_bytes(job.rows)
        flops = 2 * rows * sum(math.prod(x.shape) for x in matrices if not x.experts) / shards
        share = 1 if self._storing > 1 else _TENSOR_PARALLEL_SHARE
        axes = "fsdp", "expert", "tensor"
        moving = (self._gather(2 * rows * math.sqrt(math.prod(x.shape)), axes) for x in matrices)
        parts = {
            "compute": flops / chip.flops,
            "memory": read / chip.memory_bandwidth,
            "network": 2 * share * sum(moving),
        }
        seconds = max(parts["compute"], parts["memory"]) + parts["network"]
        return Estimate(self.peak_bytes(job.rows), seconds, max(parts, key=parts.__getitem__))

    def peak_bytes(self, rows: int) -> int:
        job, shards = self._job, self._storing * self._sizes.tensor
        weights = sum(x.state_bytes / (shards if len(x.shape) > 1 else 1) for x in job.weights)
        widest = max((max(x.shape) for x in job.weights if x.block is not None), default=0)
        tokens = rows * job.prompt_length / math.prod(self._sizes)
        prefill = _ACTIVATIONS_IN_PREFILL * 2 * tokens * widest
        return math.ceil(weights + prefill + self._cache_bytes(rows))

    def logit_bytes(self) -> int:
        return 0

    def _cache_bytes(self, rows: int) -> float:
        each = self._job.cache_bytes / self._job.rows / math.prod(self._sizes)
        return _COPIES_OF_THE_CACHE * rows * each
