"""What each axis of a mesh is for."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import Axes, Spec, pad, replicated


@dataclass(frozen=True)
class AxisRoles:
    """Whatever needs the layout of a batch or an activation asks this. Axes are major first."""

    mesh: Mesh
    batch: Axes
    """Data parallelism: they split the rows of a batch."""
    weights: Axes = ()
    """FSDP: they split the stored weights, which are all-gathered for each use."""
    features: Axes = ()
    """Tensor parallelism: they split heads, widths and vocabularies."""

    @property
    def batch_shards(self) -> int:
        return self.mesh.count(self.batch)

    @property
    def outside_batch(self) -> Axes:
        return tuple(name for name in self.mesh.axis_names if name not in self.batch)

    def batch_spec(self, rank: int) -> Spec:
        """The layout of one of a batch's tensors. Its shards may be uneven."""
        return pad((self.batch,), rank)[:rank]

    def batch_placement(self, shape: Sequence[int], stacked: int = 0) -> Placement:
        """Where such a tensor is stored, behind `stacked` dimensions that count batches."""
        spec = replicated(stacked) + self.batch_spec(len(shape) - stacked)
        return Placement(self.mesh, self.mesh.fit(shape, spec))

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """The axes that split attention's batch, and those that split its heads."""
        for_heads = self.mesh.dividing_axes(heads, self.outside_batch)
        rest = tuple(name for name in self.outside_batch if name not in for_heads)
        each = -(-examples // self.batch_shards)
        return self.batch + self.mesh.dividing_axes(each, rest), for_heads
