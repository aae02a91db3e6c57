"""Computes a weight's quantized values on the host, a slice at a time, by Keras's quantizers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.core.types import Function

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


def quantized(
    layer: keras.Layer, name: str, array: np.ndarray, dtype: str, config: Any
) -> dict[str, np.ndarray]:
    """Returns, by attribute, the values that stand for the float weight `name` of this dtype."""
    is_einsum, is_table = isinstance(layer, _layers.EinsumDense), name == compat.STORED_TABLE
    summed = compat.reduced_axes(layer) if is_einsum else (int(is_table),)
    if config.mode == "int8":
        quantizer = functools.partial(keras.quantizers.abs_max_quantize, axis=summed, to_numpy=True)
        free = [dim for dim in range(array.ndim) if dim not in summed]
        along = max(free, key=array.shape.__getitem__, default=None)
        values, scale = _in_slices(quantizer, array, dtype, along)
        scale = compat.as_output_scale(layer, scale) if is_einsum else np.squeeze(scale, summed)
        return {name: values, f"{name.lstrip('_')}_scale": np.asarray(scale)}
    rows = math.prod(array.shape[dim] for dim in summed)
    matrix = array.T if is_table else array.reshape(rows, -1)
    packs = int(name == compat.STORED_KERNEL)  # A table's pairs of nibbles lie along its width.
    parts = _in_slices(functools.partial(_int4, config.block_size, packs), matrix, dtype, 1)
    if len(parts) == 2:
        parts[1] = parts[1][0]
    names = name, f"{name.lstrip('_')}_scale", f"{name.lstrip('_')}_zero"
    return {key: x.T if is_table else x for key, x in zip(names, parts, strict=False)}


def _int4(block_size: int | None, packs: int, matrix: np.ndarray) -> Sequence[Any]:
    if block_size in (None, -1):
        values, *rest = keras.quantizers.abs_max_quantize(matrix, 0, (-8, 7), to_numpy=True)
    else:
        grouped = keras.quantizers.abs_max_quantize_grouped_with_zero_point
        values, *rest = grouped(matrix, block_size, to_numpy=True)
    return keras.quantizers.pack_int4(values, axis=packs)[0], *rest


def _in_slices(function: Function, array: np.ndarray, dtype: str, dim: int | None) -> list[Any]:
    dtype = np.dtype(dtype)  # type: ignore[assignment]
    if dim is None or array.size <= _SLICE_ELEMENTS:
        return list(map(np.array, function(array.astype(dtype, copy=False))))
    step = 2 * max(_SLICE_ELEMENTS * array.shape[dim] // array.size // 2, 1)  # Pairs stay together.
    slices = np.split(array, range(step, array.shape[dim], step), dim)
    parts = (list(map(np.array, function(x.astype(dtype, copy=False)))) for x in slices)
    return [np.concatenate(own, dim) for own in zip(*parts, strict=True)]
