"""What each axis of a mesh is for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import Axes, Spec, pad, replicated
from keras_dist.core.types import Size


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
    sequence: Axes = ()
    """Context parallelism: they split the second dimension of a batch's tensors."""
    experts: Axes = ()
    """Expert parallelism: they split the experts, and are among `batch` and `weights` too."""

    @property
    def batch_shards(self) -> int:
        return self.mesh.count(self.batch)

    @property
    def tokens(self) -> Axes:
        """The axes along which devices have other tokens."""
        return self.batch + self.sequence

    @property
    def outside_batch(self) -> Axes:
        """The axes along which devices have the same tokens."""
        return tuple(name for name in self.mesh.axis_names if name not in self.tokens)

    def batch_spec(self, shape: Sequence[Size]) -> Spec:
        """The layout of one of a batch's tensors. Its shards may be uneven."""
        is_short = len(shape) > 1 and isinstance(shape[1], int)
        is_short = is_short and (shape[1] or 0) < self.mesh.count(self.sequence)
        return pad((self.batch, () if is_short else self.sequence), len(shape) + 2)[: len(shape)]

    def activation_spec(self, shape: Sequence[Size]) -> Spec:
        """As `batch_spec`, but the last dimension holds features and is never a sequence.

        A matrix may have a row for each token, so its rows take the sequence's axes too.
        """
        if len(shape) == 2 and (shape[0] or math.inf) >= self.mesh.count(self.tokens):
            return self.tokens, ()
        return (*self.batch_spec(shape[:-1]), ()) if len(shape) > 1 else self.batch_spec(shape)

    def batch_placement(self, shape: Sequence[int], stacked: int = 0) -> Placement:
        """Where such a tensor is stored, behind `stacked` dimensions that count batches."""
        spec = replicated(stacked) + self.batch_spec(shape[stacked:])
        return Placement(self.mesh, self.mesh.fit(shape, spec))

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """The axes that split attention's batch, and those that split its heads."""
        for_heads = self.mesh.dividing_axes(heads, self.outside_batch)
        rest = tuple(name for name in self.outside_batch if name not in for_heads)
        each = -(-examples // self.batch_shards)
        return self.batch + self.mesh.dividing_axes(each, rest), for_heads
