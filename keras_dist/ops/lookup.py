"""Embedding lookup in a sharded table, without all-gathering the table or its gradient."""

from dataclasses import dataclass

from keras import ops

from keras_dist.backends import backend
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, used_axes
from keras_dist.core.types import Tensor
from keras_dist.ops.attention.shards import SCOPE
from keras_dist.sharding.tensor_layout import constrain, constrain_gradient


def lookup(table: Tensor, ids: Tensor, dtype: str, mesh: Mesh, by_rows: Axes, spec: Spec) -> Tensor:
    """Returns `table[ids]` in `dtype`. `by_rows` shard the table, and `spec` is the ids' layout.

    The ids are all-gathered, each device picks the rows that it has, and they are reduce-scattered.
    """
    travel = tuple(name for name in by_rows if name in used_axes(spec))
    if backend().traits.has_sparse_gradients:  # Only Keras's own op keeps the gradient sparse.
        gathered = tuple(tuple(name for name in axes if name not in travel) for axes in spec)
        rows = constrain(ops.take(table, constrain(ids, mesh, gathered), axis=0), mesh, (*spec, ()))
        return ops.cast(constrain_gradient(rows, mesh, (*gathered, ())), dtype)
    function = _OnShards(mesh, by_rows, travel, table.shape[0], dtype)
    table, specs = ops.convert_to_tensor(table), [(by_rows, ()), spec]
    if extra := -table.shape[0] % mesh.count(by_rows):  # Stored padded, so no data moves.
        table = constrain(table, mesh, specs[0])
        table = ops.pad(table, ((0, extra), (0, 0)), constant_values=-0.0)
    with backend().tracer.labelled(SCOPE):
        return backend().manual.map_shards(function, mesh, (table, ids), specs, (*spec, ()))


@dataclass(frozen=True)
class _OnShards:
    mesh: Mesh
    by_rows: Axes
    travel: Axes
    """The mesh axes that shard both the table and the ids."""
    size: int
    dtype: str

    def __call__(self, table: Tensor, ids: Tensor) -> Tensor:
        def exchange(x: Tensor, collective: Exchange) -> Tensor:
            return backend().manual.exchange(x, self.mesh, collective) if collective.axes else x

        ids = ops.expand_dims(ops.where(ids < 0, ids + self.size, ids), -1)
        asked = exchange(ops.ravel(ids), Exchange("all_gather", self.travel, concat_dim=0))
        own = asked - exchange(None, Exchange("axis_index", self.by_rows)) * table.shape[0]
        rows = ops.take(table, ops.clip(own, 0, table.shape[0] - 1), axis=0)
        # All but one of a row's terms are zero, so half precision sums them exactly.
        rows = ops.where(((own >= 0) & (own < table.shape[0]))[:, None], rows, 0)
        rows = ops.cast(rows, self.dtype)
        rows = exchange(rows, Exchange("reduce_scatter", self.travel, split_dim=0))
        others = tuple(name for name in self.by_rows if name not in self.travel)
        rows = ops.reshape(exchange(rows, Exchange("all_reduce", others)), (*ids.shape[:-1], -1))
        return ops.where((ids >= 0) & (ids < self.size), rows, float("nan"))  # Matches `jnp.take`.
