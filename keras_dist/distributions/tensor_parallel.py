"""Which dimension of a weight tensor parallelism splits, from its layer's type and shapes.

Of two projections in a row, the first is column-parallel, so its output is sharded. The second is
row-parallel: it takes that output as it is, and one all-reduce completes its own.
"""

from collections import deque
from dataclasses import dataclass

import keras

from keras_dist import compat
from keras_dist.distributions.derived_variables import equation_terms
from keras_dist.model.policy import VariableInfo
from keras_dist.model.records import layer_record

_layers = keras.layers
_CONVOLUTIONS = (_layers.Conv1D, _layers.Conv2D, _layers.Conv3D)
_TRANSPOSED = (_layers.Conv1DTranspose, _layers.Conv2DTranspose, _layers.Conv3DTranspose)
_DEPTHWISE = (_layers.DepthwiseConv1D, _layers.DepthwiseConv2D)
_PROJECTIONS = (_layers.Dense, _layers.EinsumDense, *_CONVOLUTIONS, *_TRANSPOSED)


@dataclass(frozen=True)
class Role:
    name: str
    dims: tuple[int, ...]
    """The weight's dimensions that the tensor axis may shard, best first."""
    output_dim: int | None = None
    """The dimension of the layer's output that is sharded when `dims[0]` is."""


def main_weight(layer: keras.Layer) -> keras.Variable:
    """Returns the kernel or table of a dense, convolution or embedding layer, or else None."""
    if not isinstance(layer, (*_PROJECTIONS, *_DEPTHWISE, _layers.Embedding)):
        return None
    named = [v for v in compat.own_variables(layer) if v.name in ("kernel", "embeddings")]
    return named[-1] if named else None


def role_of(info: VariableInfo) -> Role:
    layer, name, shape = info.layer, info.variable.name, info.shape
    if isinstance(layer, _layers.Embedding) and name in ("embeddings", "reverse_embeddings"):
        return Role("vocabulary", (int(name == "reverse_embeddings"),))
    if name == "kernel" and isinstance(layer, (*_PROJECTIONS, *_DEPTHWISE)):
        return kernel_role(layer, info.variable)
    if name == "bias" and isinstance(layer, _layers.EinsumDense):
        role = kernel_role(layer, main_weight(layer))
        splits_output = role.output_dim is not None and -role.output_dim <= len(shape)
        return Role(role.name, (len(shape) + (role.output_dim or 0),) if splits_output else ())
    if len(shape) == 3 and not hasattr(layer, "kernel_size"):
        return Role("experts", (0,))
    return Role("", ())


def kernel_role(layer: keras.Layer, kernel: keras.Variable) -> Role:
    rank = len(kernel.shape)
    if isinstance(layer, _layers.EinsumDense):
        return _einsum_role(layer, kernel)
    channels = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
    if isinstance(layer, _DEPTHWISE):
        return Role("channels", (rank - 2,), channels)
    rows, columns = rank - 2, rank - 1
    if isinstance(layer, _TRANSPOSED) or kernel.dtype == "uint8":
        rows, columns = columns, rows
    width = getattr(layer, "units", kernel.shape[columns])
    if getattr(layer, "groups", 1) == 1 and _is_row_parallel(layer, kernel.shape[rows], width):
        return Role("row", (rows,))
    return Role("column", (columns,), channels)


def _einsum_role(layer: keras.Layer, kernel: keras.Variable) -> Role:
    inputs, letters, output = equation_terms(layer)
    made = [c for c in letters if c not in inputs]
    summed = [c for c in letters if c not in output]
    shared = [c for c in letters if c in inputs and c in output]
    if len(kernel.shape) == len(letters):
        dim_of = {letter: dim for dim, letter in enumerate(letters)}
    else:  # Packed into a matrix by quantization.
        transposed = kernel.dtype == "uint8"
        dim_of = {letter: int((letter in made) != transposed) for letter in letters}

    def role(name: str, chosen: list[str]) -> Role:
        dims = tuple(dim_of[letter] for letter in chosen)
        if not chosen or chosen[0] not in output:
            return Role(name, dims)
        position = output.index(chosen[0])
        return Role(name, dims, position if "..." in output[position:] else position - len(output))

    if shared:
        return role("experts", shared + made)
    if len(made) > 1 or len(summed) > 1:
        return role("heads", made if len(made) > 1 else summed)
    if not made or not summed:
        return role("column", made)
    rows, columns = kernel.shape[dim_of[summed[0]]], kernel.shape[dim_of[made[0]]]
    return role("row", summed) if _is_row_parallel(layer, rows, columns) else role("column", made)


def _is_row_parallel(layer: keras.Layer, width_in: int, width_out: int) -> bool:
    """Whether a projection is the second of a pair, judged by the graph or else by its shape."""
    record = layer_record(layer)
    if record.completes_pair is None:
        feeder = _feeding_layer(layer)
        if feeder is not None:
            kernel = None if isinstance(feeder, _layers.Embedding) else main_weight(feeder)
            role = None if kernel is None else kernel_role(feeder, kernel)
            record.completes_pair = role is not None and role.output_dim is not None
        elif width_in != width_out and not _graph_inputs(layer):
            record.completes_pair = width_out < width_in and not _is_early_in_attention(layer)
        else:
            siblings = _sibling_projections(layer)
            record.completes_pair = len(siblings) > 1 and layer is siblings[-1]
    return record.completes_pair


def _graph_inputs(layer: keras.Layer) -> list[keras.KerasTensor]:
    building = layer_record(layer).first_input
    return [building] if building is not None else compat.first_symbolic_inputs(layer)


def _feeding_layer(layer: keras.Layer) -> keras.Layer:
    """The nearest layer with matrices before this one, in a Functional model."""
    pending, seen = deque(_graph_inputs(layer)), set()
    while pending:
        found = compat.producer_of(pending.popleft())
        if found is None or id(found[0]) in seen:
            continue
        operation, inputs = found
        seen.add(id(operation))
        if any(len(weight.shape) > 1 for weight in getattr(operation, "weights", ())):
            return operation
        pending += inputs
    return None


def _sibling_projections(layer: keras.Layer) -> list[keras.Layer]:
    reference = layer_record(layer).parent
    parent = reference and reference()
    if parent is None or isinstance(parent, compat.Functional | keras.Sequential):
        return []
    return [other for other in compat.sublayers(parent) if isinstance(other, _PROJECTIONS)]


def _is_early_in_attention(layer: keras.Layer) -> bool:
    """Whether it looks like a grouped key or value projection, which narrows but comes first."""
    width = getattr(layer, "units", None)
    siblings = _sibling_projections(layer)
    twins = [other for other in siblings if width and getattr(other, "units", None) == width]
    return len(siblings) >= 3 and len(twins) == 2 and all(x is not siblings[-1] for x in twins)
