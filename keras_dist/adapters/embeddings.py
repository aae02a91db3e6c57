"""Routes `Embedding` lookups to `ops.lookup`, without merging LoRA's factors into the table."""

import math

import keras
from keras import ops

from keras_dist import compat
from keras_dist.adapters import overrides, plain_paths
from keras_dist.adapters.lora_gradients import is_tuned
from keras_dist.backends import backend
from keras_dist.core.spec import used_axes
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import VariableInfo, active_policy, policy_of, stored_spec
from keras_dist.ops.lookup import lookup
from keras_dist.ops.manual.local_tensors import is_local, on_shard
from keras_dist.runtime.trace import current_trace

FEWEST_ELEMENTS = 2**24
"""The size from which a table counts as large. A smaller one is cheap to all-gather."""
_ROWS_WORTH_A_TRACE = 4096


def is_large_table(info: VariableInfo) -> bool:
    is_table = isinstance(info.layer, keras.layers.Embedding) and info.variable.name == "embeddings"
    return is_table and info.shape[0] >= info.shape[1] and math.prod(info.shape) >= FEWEST_ELEMENTS


def embed(original: Function, layer: keras.Layer, /, inputs: Tensor) -> Tensor:
    is_traced = backend().arrays.is_tensor(inputs) and backend().arrays.is_traced(inputs)
    if layer.quantization_mode or on_shard() or not policy_of(layer) or not is_traced:
        return original(layer, inputs)
    cause = overrides.obstacle(layer, keras.layers.Embedding, "call", is_running=True)
    plain_paths.note(layer, "a lookup in the whole table", cause)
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
    """Looks `ids` up in the table's shards. Returns None if the partitioner does as well alone."""
    policy, shape = active_policy(), tuple(ids.shape)
    stored = policy and stored_spec(table, policy)
    if not policy or not stored or compat.in_symbolic_scope() or is_local():
        return None
    mesh, roles = policy.abstract_mesh, policy.roles
    by_rows, by_columns = mesh.without_unit_axes(stored)
    travel, rows = tuple(name for name in by_rows if name in roles.tokens), table.shape[0]
    if not travel or by_columns or current_trace().generation:
        return None
    if not all(isinstance(size, int) for size in shape):
        if rows >= _ROWS_WORTH_A_TRACE:
            backend().origins.require_sizes(True)
        return None
    spec = mesh.without_unit_axes(mesh.fit(shape, roles.batch_spec(shape)))
    asked = math.prod(mesh.shard_shape(shape, spec)) * mesh.count(travel)
    most = 4 * rows if math.prod(table.shape) >= FEWEST_ELEMENTS else rows // 4
    is_worth_it = asked <= most and set(travel) <= set(used_axes(spec))
    return lookup(table, ids, dtype, mesh, by_rows, spec) if is_worth_it else None
