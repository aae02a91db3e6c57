"""Gradients for LoRA's factors that do not pass through one of the size of the frozen kernel."""

import re
import string

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import policy_of


def project(
    original: Function, layer: keras.Layer, inputs: Tensor, *args: object, **kw: object
) -> Tensor:
    """Keras multiplies by the merged kernel. So do we, and add a zero that has the gradients."""
    is_tuned = layer.lora_enabled and not layer.quantization_mode and policy_of(layer)
    is_tuned = is_tuned and not compat.base_kernel(layer).trainable
    equations = is_tuned and backend().arrays.is_traced(inputs) and _factored(layer)
    if not equations or not backend().arrays.is_tensor(inputs):
        return original(layer, inputs, *args, **kw)

    def activation(product: Tensor) -> Tensor:
        first, second = (
            ops.cast(x, product.dtype) for x in (layer.lora_kernel_a, layer.lora_kernel_b)
        )
        narrow = ops.einsum(equations[0], ops.cast(ops.stop_gradient(inputs), product.dtype), first)
        update = ops.einsum(equations[1], narrow, second) * (layer.lora_alpha / layer.lora_rank)
        product += update - ops.stop_gradient(update)
        return layer.activation(product) if layer.activation else product

    twin = compat.with_kernel(layer, ops.stop_gradient(layer.kernel), activation)
    return original(twin, inputs, *args, **kw)


def _factored(layer: keras.Layer) -> tuple[str, str] | None:
    """The einsums with the two factors, if the kernel's last dimension is only the output's."""
    equation = getattr(layer, "equation", "...a,ab->...b")
    inputs, kernel, output = re.split(",|->", equation)
    last, rank = kernel[-1], next(x for x in string.ascii_letters if x not in equation)
    if last in inputs or last not in output:
        return None
    return equation.replace(last, rank), f"{output.replace(last, rank)},{rank}{last}->{output}"
