"""Computes a weight's quantized values by Keras's quantizers, on the host and a slice at a time.

Their NumPy code gives the same bits on every machine. Each column of a weight's matrix is quantized
by itself, so a sharded one is resharded by columns, and no process reads it whole.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import used_axes
from keras_dist.core.types import Shape, Tensor

_SLICE_ELEMENTS = 2**21
"""Keras's quantizers make several copies of their input, so they get this much at a time."""
_layers = keras.layers
_CLASSES = _layers.Dense, _layers.EinsumDense, _layers.Embedding, _layers.ReversibleEmbedding


def float_weights(layer: keras.Layer) -> list[str]:
    """Returns the attributes that `quantize` replaces, or none if we do not know the class."""
    if type(layer) not in _CLASSES:
        return []
    if not isinstance(layer, _layers.Embedding):
        return [compat.STORED_KERNEL]
    return [
        compat.STORED_TABLE,
        *["reverse_embeddings"] * (not getattr(layer, "tie_weights", True)),
    ]


@dataclass(frozen=True)
class Columns:
    """How a weight is quantized. The methods that take `library` work in NumPy and `keras.ops`."""

    name: str
    shape: Shape
    summed: tuple[int, ...]
    dtype: str
    mode: str
    block_size: int | None

    @classmethod
    def of(cls, layer: keras.Layer, name: str, shape: Shape, dtype: str, config: Any) -> "Columns":
        is_einsum, is_table = isinstance(layer, _layers.EinsumDense), name == compat.STORED_TABLE
        summed = compat.reduced_axes(layer) if is_einsum else (int(is_table),)
        block_size = getattr(config, "block_size", None)
        return cls(name, tuple(shape), summed, dtype, config.mode, block_size)

    @property
    def count(self) -> int:
        return math.prod(size for dim, size in enumerate(self.shape) if dim not in self.summed)

    @property
    def order(self) -> list[int]:
        """The weight's dimensions, the rows' first. Keras flattens an int4 kernel as it lies."""
        dims = range(len(self.shape))
        is_flat = self.mode == "int4" and self.name != compat.STORED_TABLE
        return list(dims) if is_flat else sorted(dims, key=lambda dim: dim not in self.summed)

    def matrix(self, weight: Tensor, library: Any) -> Tensor:
        return library.reshape(library.transpose(weight, self.order), (-1, self.count))

    def quantize(self, matrix: np.ndarray) -> list[np.ndarray]:
        """Returns matrices of the values, the scales and any zero points."""
        step = 2 * max(_SLICE_ELEMENTS // len(matrix) // 2, 1)  # Pairs stay together.
        slices = np.split(matrix, range(step, matrix.shape[1], step), 1)
        parts = (
            list(map(np.array, self._quantize(x.astype(self.dtype, copy=False)))) for x in slices
        )
        return [np.concatenate(own, 1) for own in zip(*parts, strict=True)]

    def _quantize(self, matrix: np.ndarray) -> Sequence[Any]:
        quantizers = keras.quantizers
        if self.mode == "int8":
            return quantizers.abs_max_quantize(matrix, 0, to_numpy=True)
        if self.block_size in (None, -1):
            values, *rest = quantizers.abs_max_quantize(matrix, 0, (-8, 7), to_numpy=True)
        else:
            grouped = quantizers.abs_max_quantize_grouped_with_zero_point
            values, *rest = grouped(matrix, self.block_size, to_numpy=True)
        return quantizers.pack_int4(values, axis=int(self._packs_columns))[0], *rest

    @property
    def _packs_columns(self) -> bool:
        return self.mode == "int4" and self.name == compat.STORED_KERNEL

    def stored(self, values: Tensor, library: Any) -> Tensor:
        """Returns the values as Keras stores them, less any columns of padding."""
        values = values[:, : -(-self.count // 2) if self._packs_columns else self.count]
        if self._packs_columns and self.count % 2:  # The last byte's high half is padding too.
            kept = np.append(np.full(self.count // 2, -1), 15).astype("int8")
            values = library.bitwise_and(values, kept)
        if self.mode == "int8":
            values = library.reshape(values, [self.shape[dim] for dim in self.order])
            return library.transpose(values, np.argsort(self.order).tolist())
        return library.transpose(values) if self.name == compat.STORED_TABLE else values

    def scales(self, layer: keras.Layer, parts: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the scales and any zero points, by attribute."""
        parts = [x[:, : self.count] for x in parts]
        if self.mode == "int8" and isinstance(layer, _layers.EinsumDense):
            kept = [1 if dim in self.summed else size for dim, size in enumerate(self.shape)]
            parts = [np.asarray(compat.as_output_scale(layer, parts[0].reshape(kept)))]
        elif len(parts) == 1:
            parts = [parts[0][0]]
        elif self.name == compat.STORED_TABLE:
            parts = [x.T for x in parts]
        names = (f"{self.name.lstrip('_')}_{kind}" for kind in ("scale", "zero"))
        return dict(zip(names, parts, strict=False))


def quantized(
    layer: keras.Layer, name: str, array: np.ndarray, dtype: str, config: Any
) -> dict[str, np.ndarray]:
    """Returns, by attribute, the values that stand for the float weight `name` of this dtype."""
    columns = Columns.of(layer, name, array.shape, dtype, config)
    values, *rest = columns.quantize(columns.matrix(array, np))
    return {name: columns.stored(values, np), **columns.scales(layer, rest)}


@dataclass(frozen=True)
class ShardedValues:
    """A weight's quantized values, by columns on the devices until their variable exists."""

    columns: Columns
    matrix: Tensor

    def laid_out(self, placement: Placement) -> Tensor:
        return backend().arrays.compute(_from_columns(self.columns), self.matrix, placement)


def quantized_by_shards(
    layer: keras.Layer, name: str, placement: Placement, config: Any
) -> dict[str, Any]:
    """As `quantized`, for a sharded variable. Only the scales are all-gathered."""
    arrays, weight, mesh = backend().arrays, getattr(layer, name), placement.mesh
    columns = Columns.of(layer, name, weight.shape, weight.dtype, config)
    axes = used_axes(tuple(placement.spec[dim] for dim in reversed(columns.order)))
    to_columns = _to_columns(columns, 2 * mesh.count(axes))
    matrix = arrays.compute(to_columns, weight.value, Placement(mesh, ((), axes)))
    values, *rest = arrays.map_on_host(columns.quantize, matrix)
    scales = columns.scales(layer, list(map(arrays.to_host, rest)))
    return {name: ShardedValues(columns, values), **scales}


@functools.cache  # Like weights then share a compiled program.
def _to_columns(columns: Columns, unit: int) -> Any:
    return lambda x: ops.pad(columns.matrix(x, ops), ((0, 0), (0, -columns.count % unit)))


@functools.cache
def _from_columns(columns: Columns) -> Any:
    return lambda x: columns.stored(x, ops)
