"""Looking rows up in a sharded table, so that neither it nor its gradient is ever whole."""

import math
from dataclasses import dataclass

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, used_axes
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import VariableInfo, active_policy, policy_of
from keras_dist.model.records import variable_record
from keras_dist.parallel import overrides
from keras_dist.parallel.attention.shards import SCOPE
from keras_dist.parallel.lora_gradients import is_tuned
from keras_dist.parallel.manual.local_tensors import on_shard
from keras_dist.sharding.tensor_layout import constrain, constrain_gradient

FEWEST_ELEMENTS = 2**24
"""A smaller table costs little to gather, unless few of its rows are asked for."""
_ROWS_WORTH_A_TRACE = 4096


def is_large_table(info: VariableInfo) -> bool:
    is_table = isinstance(info.layer, keras.layers.Embedding) and info.variable.name == "embeddings"
    return is_table and info.shape[0] >= info.shape[1] and math.prod(info.shape) >= FEWEST_ELEMENTS


def embed(original: Function, layer: keras.Layer, /, inputs: Tensor) -> Tensor:
    arrays, is_plain = backend().arrays, not layer.quantization_mode and not on_shard()
    if not (
        is_plain and policy_of(layer) and arrays.is_tensor(inputs) and arrays.is_traced(inputs)
    ):
        return original(layer, inputs)
    cause = overrides.obstacle(layer, keras.layers.Embedding, "call", is_running=True)
    overrides.note_plain(layer, "a lookup in the whole table", cause)
    if cause:
        return original(layer, inputs)
    table = compat.base_table(layer)
    ids = inputs if ops.dtype(inputs) in ("int32", "int64") else ops.cast(inputs, "int32")
    rows = _from_shards(table, ids, layer.compute_dtype)
    if not layer.lora_enabled:
        return original(layer, inputs) if rows is None else rows
    if not is_tuned(layer, table):
        return original(layer, inputs)
    # Keras would merge the factors into a table, and take their gradients through one.
    narrow = ops.take(layer.lora_embeddings_a * (layer.lora_alpha / layer.lora_rank), ids, axis=0)
    rows = ops.take(table, ids, axis=0) if rows is None else rows
    return ops.cast(rows + ops.matmul(narrow, layer.lora_embeddings_b), layer.compute_dtype)


def _from_shards(table: keras.Variable, ids: Tensor, dtype: str) -> Tensor | None:
    """None where the partitioner does as well by itself."""
    policy, record, kernels = active_policy(), variable_record(table), backend().kernels
    if policy is None or policy.plans or not record or not record.decision:
        return None
    mesh, roles, shape = policy.abstract_mesh, policy.roles, tuple(ids.shape)
    is_local = kernels and kernels.in_manual_region()
    if record.policy is not policy or compat.in_symbolic_scope() or is_local:
        return None
    by_rows, by_columns = mesh.without_unit_axes(record.decision.spec)
    travel, rows = tuple(name for name in by_rows if name in roles.tokens), table.shape[0]
    if not travel or by_columns:
        return None
    if not all(isinstance(size, int) for size in shape):
        if rows >= _ROWS_WORTH_A_TRACE:
            backend().origins.require_sizes(True)
        return None
    spec = mesh.without_unit_axes(mesh.fit(shape, roles.batch_spec(shape)))
    asked = math.prod(mesh.shard_shape(shape, spec)) * mesh.count(travel)
    most = 4 * rows if math.prod(table.shape) >= FEWEST_ELEMENTS else rows // 4
    if asked > most or not set(travel) <= set(used_axes(spec)):
        return None
    if not kernels:
        return ops.cast(_by_layouts(table, ids, mesh, spec, travel), dtype)
    function = _OnShards(mesh, by_rows, travel, rows, dtype)
    stored = backend().arrays.read(table.value)
    if extra := -rows % mesh.count(by_rows):  # As it is stored, so nothing moves.
        stored = ops.pad(
            constrain(stored, mesh, (by_rows, ())), ((0, extra), (0, 0)), constant_values=-0.0
        )
    operands = stored, ids
    with backend().tracer.labelled(SCOPE):
        return backend().manual.map_shards(
            function, mesh, operands, [(by_rows, ()), spec], (*spec, ())
        )


def _by_layouts(table: keras.Variable, ids: Tensor, mesh: Mesh, spec: Spec, travel: Axes) -> Tensor:
    """TensorFlow's gradient must stay sparse, so there the lookup stays Keras's own op."""
    gathered = tuple(tuple(name for name in axes if name not in travel) for axes in spec)
    rows = ops.take(table, constrain(ids, mesh, gathered), axis=0)
    return constrain_gradient(constrain(rows, mesh, (*spec, ())), mesh, (*gathered, ()))


@dataclass(frozen=True)
class _OnShards:
    mesh: Mesh
    by_rows: Axes
    travel: Axes
    """Those of the table's axes along which the ids differ too."""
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
        return ops.where((ids >= 0) & (ids < self.size), rows, float("nan"))  # As JAX's own gives.
