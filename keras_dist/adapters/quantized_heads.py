"""A straight-through gradient for a quantized `ReversibleEmbedding`, which rounds its input."""

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import policy_of


def past_rounding(
    original: Function, layer: keras.Layer, /, inputs: Tensor, reverse: bool = False, **kw: object
) -> Tensor:
    """Returns Keras's own logits, with the gradient that they would have without the rounding."""
    is_rounded = reverse and getattr(layer, "inputs_quantizer", None)
    if not is_rounded or not backend().arrays.is_tensor(inputs) or policy_of(layer) is None:
        return original(layer, inputs, reverse=reverse, **kw)
    rounded = ops.stop_gradient(original(layer, inputs, reverse=True, **kw))
    smooth = original(compat.twin_of(layer, inputs_quantizer=None), inputs, reverse=True, **kw)

    @ops.custom_gradient
    def straight_through(value: Tensor, surrogate: Tensor) -> tuple[Tensor, Function]:
        return value, lambda upstream: (None, upstream)

    return straight_through(rounded, ops.cast(smooth, rounded.dtype))
