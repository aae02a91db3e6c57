"""A training job as `search` sees it, and the mesh shapes to try for it."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from keras_dist.core.padding import LITTLE_PADDING
from keras_dist.planner.demands import Demands

_MOST_WEIGHTS = 0.8


class Weight(NamedTuple):
    shape: tuple[int, ...]
    state_bytes: int
    """The bytes of the weight and its optimizer slots."""
    copy_bytes: int
    """The bytes of the copy that matmuls read. 0 for a table that is only looked up."""
    gradient_bytes: int
    features: int
    """The size of the dimension that a tensor axis would split."""
    experts: int
    classes: int
    """The number of classes if it is a fused loss's output projection, and otherwise 0."""
    block: int | None


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int
    length: int
    """The sequence length, or 1 if there is no sequence that a context axis could shard."""
    weights: list[Weight]
    blocks: int
    demands: Demands
    step: str = "train"
    cache_bytes: int = 0
    prompt_length: int = 0
    """These two are for `generate`, and the first is for all devices together."""
    period: int = 0
    """After how many blocks their kinds repeat. 0 if they cannot be pipeline stages."""

    @functools.cached_property
    def alike_weights(self) -> Counter[Weight]:
        return Counter(weight._replace(block=weight.block is not None) for weight in self.weights)

    @functools.cached_property
    def in_and_outside_blocks(self) -> tuple["Workload", "Workload"]:
        """Splits the job in two. Its memory accesses are taken to follow its FLOPs."""
        own, share = self.demands, self.demands.block_flops / (self.demands.flops or 1)
        inside = replace(own, flops=own.block_flops, touched=share * own.touched)
        outside = Demands(own.flops - own.block_flops, touched=(1 - share) * own.touched)
        return (
            replace(self, weights=[x for x in self.weights if x.block is not None], demands=inside),
            replace(self, weights=[x for x in self.weights if x.block is None], demands=outside),
        )


class Sizes(NamedTuple):
    """The sizes of a mesh's axes, in mesh order, which is from the least traffic to the most."""

    data: int = 1
    pipeline: int = 1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1


class Arrangement(NamedTuple):
    inside: Sizes
    """The sizes within a node or slice."""
    across: Sizes

    @property
    def sizes(self) -> Sizes:
        return Sizes(*(a * b for a, b in zip(self.inside, self.across, strict=True)))


def arrangements(job: Workload, per_node: int, nodes: int) -> Iterator[Arrangement]:
    """Yields the meshes whose axes divide what they shard, the busiest on the fast links."""
    matrices = [weight for weight in job.weights if len(weight.shape) > 1]
    total = sum(weight.state_bytes for weight in matrices)
    counts = [weight.experts for weight in matrices if weight.experts]

    def splits_most(count: int) -> bool:
        nearly = (w for w in matrices if -w.features % count < LITTLE_PADDING * w.features)
        return sum(weight.state_bytes for weight in nearly) >= _MOST_WEIGHTS * total > 0

    tensor_sizes = {1, *filter(splits_most, divisors(per_node * nodes))}
    for inside, across in itertools.product(_factors(per_node), _factors(nodes)):
        if any(math.gcd(math.prod(inside[:n]), size) > 1 for n, size in enumerate(across)):
            continue
        each = Arrangement(inside, across)
        sizes = each.sizes
        divides = job.length % sizes.context == 0 and math.gcd(*counts or [1]) % sizes.expert == 0
        has_stages = sizes.pipeline == 1 or 0 < sizes.pipeline * job.period <= job.blocks
        if divides and has_stages and sizes.tensor in tensor_sizes:
            yield each


@functools.cache
def divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _factors(count: int, first: tuple[int, ...] = ()) -> Iterator[Sizes]:
    if len(first) == len(Sizes._fields) - 1:
        yield Sizes._make((*first, count))
        return
    for size in reversed(divisors(count)):
        yield from _factors(count // size, (*first, size))
