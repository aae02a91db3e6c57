"""The private parts of Keras's quantized layers, and of variables that have no storage yet."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_dist.core.types import Tensor

STORED_KERNEL, STORED_TABLE = "_kernel", "_embeddings"
"""The attributes that hold a layer's weight as it is stored, quantized or not."""


def reduced_axes(layer: keras.Layer) -> tuple[int, ...]:
    """Returns the axes of an `EinsumDense`'s kernel that its equation sums over."""
    layer._set_quantization_info()
    return tuple(layer._kernel_reduced_axes)


def as_output_scale(layer: keras.Layer, scale: Tensor) -> Tensor:
    """Turns the scale of an `EinsumDense`'s kernel into the shape that Keras stores."""
    return layer._adjust_scale_for_quant(scale, "kernel")


def rebuild_quantized(layer: keras.Layer, names: list[str], mode: str, config: Any) -> None:
    """Replaces these float weights by quantized ones with no values, as `quantize` would."""
    shape, was_locked = tuple(getattr(layer, names[0]).shape), layer._tracker.locked
    layer.quantization_config = config
    for name in names:  # Keras's own `del` would run the garbage collector for each.
        layer._untrack_variable(getattr(layer, name))
        super(keras.Layer, layer).__delattr__(name)
    layer._tracker.unlock()
    layer.quantized_build(shape, mode, config)
    if was_locked:
        layer._tracker.lock()
    if layer.dtype_policy.quantization_mode is None:
        name = f"int4/{getattr(config, 'block_size', None) or -1}" if mode == "int4" else mode
        layer.dtype_policy = keras.dtype_policies.get(f"{name}_from_{layer.dtype_policy.name}")


def resolve_dtype_policy(layer: keras.Layer) -> None:
    """Gives a built layer its own entry, where it has a whole model's map of policies."""
    if isinstance(layer._dtype_policy, keras.dtype_policies.DTypePolicyMap) and layer.path:
        layer._dtype_policy = layer._dtype_policy[layer.path]


@functools.cache
def without_value(
    base: type,
    read: Callable[[keras.Variable], Tensor],
    write: Callable[[keras.Variable, Tensor], None],
) -> type:
    """Returns a variable class with no storage, whose reads and assignments are these functions."""

    class Deferred(base):
        @property
        def value(self) -> Tensor:
            return self._maybe_autocast(read(self))

        def assign(self, value: Tensor) -> None:
            write(self, value)

        def numpy(self) -> Tensor:
            return keras.ops.convert_to_numpy(read(self))

        def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Tensor:
            return keras.ops.convert_to_tensor(self.value, dtype)

    Deferred.__name__ = base.__name__
    return Deferred
