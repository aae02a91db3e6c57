"""Which mesh axes shard the batch, the weights, the features, the sequence and the experts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import Axes, Spec, pad, replicated, used_axes, without
from keras_dist.core.types import Size


@dataclass(frozen=True)
class AxisRoles:
    """The mesh axes of each kind of parallelism, major first, and the layouts they imply."""

    mesh: Mesh
    batch: Axes
    """Data-parallel axes, which shard a batch's rows."""
    weights: Axes = ()
    """FSDP axes, which shard the stored weights. Those are all-gathered for each use."""
    features: Axes = ()
    """Tensor-parallel axes, which shard heads, widths and vocabularies."""
    sequence: Axes = ()
    """Context-parallel axes, which shard a batch's second dimension."""
    experts: Axes = ()
    """Expert-parallel axes. They are also in `batch` and `weights`."""
    stages: Axes = ()
    """The pipeline axis. It is also the minor axis of `batch` and of `weights`."""
    lanes: Axes = ()
    """Inside a stage: the axes along which devices run other blocks or other microbatches."""

    @property
    def batch_shards(self) -> int:
        return self.mesh.count(self.batch)

    @property
    def tokens(self) -> Axes:
        """The axes along which devices hold different tokens."""
        return self.batch + self.sequence

    @property
    def outside_batch(self) -> Axes:
        """The axes along which devices hold the same tokens."""
        return without(self.mesh.axis_names, self.tokens + self.lanes)

    def plain_axes(self, weights: Iterable[Spec]) -> Axes:
        """Returns the batch's axes along which weights in these layouts are only replicated."""
        taken = {*self.weights, *(name for spec in weights for name in used_axes(spec))}
        return tuple(name for name in self.batch if name not in taken and self.mesh.sizes[name] > 1)

    def in_stage(self) -> "AxisRoles":
        """Returns the roles inside a stage. Each data-parallel replica has its own pipeline."""
        lanes = without(self.batch, self.weights) + self.stages
        batch, weights = without(self.batch, lanes), without(self.weights, lanes)
        return replace(self, batch=batch, weights=weights, stages=(), lanes=lanes)

    def batch_spec(self, shape: Sequence[Size]) -> Spec:
        """Returns the layout of a batch's tensor. Its shards may be uneven."""
        is_short = len(shape) > 1 and isinstance(shape[1], int)
        is_short = is_short and (shape[1] or 0) < self.mesh.count(self.sequence)
        return pad((self.batch, () if is_short else self.sequence), len(shape) + 2)[: len(shape)]

    def activation_spec(self, shape: Sequence[Size]) -> Spec:
        """Returns the layout of an activation: a batch's, but with the features replicated.

        A matrix may have a row for each token, so its rows take the sequence's axes too.
        """
        if len(shape) == 2 and (shape[0] or math.inf) >= self.mesh.count(self.tokens):
            return self.tokens, ()
        return (*self.batch_spec(shape[:-1]), ()) if len(shape) > 1 else self.batch_spec(shape)

    def batch_placement(self, shape: Sequence[int], stacked: int = 0) -> Placement:
        """Returns the even placement of a batch's tensor, after `stacked` dimensions of steps."""
        spec = replicated(stacked) + self.batch_spec(shape[stacked:])
        return Placement(self.mesh, self.mesh.fit(shape, spec))

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """Returns the axes that shard attention's batch, and those that shard its heads."""
        for_heads = self.mesh.dividing_axes(heads, self.outside_batch)
        rest = tuple(name for name in self.outside_batch if name not in for_heads)
        each = -(-examples // self.batch_shards)
        return self.batch + self.mesh.dividing_axes(each, rest), for_heads
