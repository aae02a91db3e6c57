"""Computes LoRA's gradients without materializing a gradient as large as the frozen kernel."""

import re
import string

import keras
from keras import ops

from keras_dist import compat
from keras_dist.adapters import overrides, plain_paths
from keras_dist.backends import backend
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import policy_of
from keras_dist.runtime.trace import current_trace


def is_tuned(layer: keras.Layer, base: keras.Variable) -> bool:
    """Whether a LoRA layer is unquantized, has `base` frozen and is under our distribution."""
    return not layer.quantization_mode and policy_of(layer) is not None and not base.trainable


def _is_stock(layer: keras.Layer, base: type) -> bool:
    if policy_of(layer) is None:
        return False
    cause = overrides.obstacle(layer, base, "call", is_running=True)
    plain_paths.note(layer, "LoRA's gradients through the whole kernel", cause)
    return cause is None


def project_to_words(
    original: Function, layer: keras.Layer, /, inputs: Tensor, reverse: bool = False
) -> Tensor:
    """Computes a tied `ReversibleEmbedding`'s logits, with low-rank gradients for LoRA."""
    is_wanted = reverse and layer.lora_enabled and layer.tie_weights
    is_wanted = is_wanted and _is_stock(layer, keras.layers.ReversibleEmbedding)
    is_wanted = is_wanted and is_tuned(layer, compat.base_table(layer))
    arrays = backend().arrays
    if not (is_wanted and arrays.is_tensor(inputs) and arrays.is_traced(inputs)):
        return original(layer, inputs, reverse)
    table = compat.base_table(layer) if _is_decoding() else ops.stop_gradient(layer.embeddings)
    logits = original(compat.with_table(layer, table), inputs, True)
    operands = ops.stop_gradient(inputs), layer.lora_embeddings_a, layer.lora_embeddings_b
    x, first, second = (ops.cast(each, logits.dtype) for each in operands)
    narrow = ops.matmul(x, ops.transpose(second)) * (layer.lora_alpha / layer.lora_rank)
    update = ops.matmul(narrow, ops.transpose(first))
    logits, cap = logits + _unless_merged(update), layer.logit_soft_cap
    return logits if cap is None else ops.tanh(logits / cap) * cap


def project(
    original: Function, layer: keras.Layer, /, inputs: Tensor, *args: object, **kw: object
) -> Tensor:
    """Runs a dense layer on its merged kernel, and adds a zero that carries LoRA's gradients."""
    base = keras.layers.Dense if isinstance(layer, keras.layers.Dense) else keras.layers.EinsumDense
    is_wanted = layer.lora_enabled and _is_stock(layer, base)
    is_wanted = is_wanted and is_tuned(layer, compat.base_kernel(layer))
    equations = is_wanted and backend().arrays.is_traced(inputs) and _factored(layer)
    if not equations or not backend().arrays.is_tensor(inputs):
        return original(layer, inputs, *args, **kw)

    def activation(product: Tensor) -> Tensor:
        first = ops.cast(layer.lora_kernel_a, product.dtype)
        second = ops.cast(layer.lora_kernel_b, product.dtype)
        narrow = ops.einsum(equations[0], ops.cast(ops.stop_gradient(inputs), product.dtype), first)
        update = ops.einsum(equations[1], narrow, second) * (layer.lora_alpha / layer.lora_rank)
        product += _unless_merged(update)
        return layer.activation(product) if layer.activation else product

    kernel = compat.base_kernel(layer) if _is_decoding() else ops.stop_gradient(layer.kernel)
    twin = compat.with_kernel(layer, kernel, activation)
    return original(twin, inputs, *args, **kw)


def _is_decoding() -> bool:
    """Merging the factors for every token would cost far more than applying them."""
    return current_trace().generation is not None


def _unless_merged(update: Tensor) -> Tensor:
    return update if _is_decoding() else update - ops.stop_gradient(update)


def _factored(layer: keras.Layer) -> tuple[str, str] | None:
    """Returns the einsums for LoRA's two factors, if the kernel's last axis is output-only."""
    equation = getattr(layer, "equation", "...a,ab->...b")
    inputs, kernel, output = re.split(",|->", equation)
    last, rank = kernel[-1], next(x for x in string.ascii_letters if x not in equation)
    if last in inputs or last not in output:
        return None
    return equation.replace(last, rank), f"{output.replace(last, rank)},{rank}{last}->{output}"
