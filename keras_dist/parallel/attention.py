"""Sending attention, also that of layers which would compute it themselves, to the sharded op."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.protocol import Attention, AttentionOptions
from keras_dist.cluster.topology import platform_of
from keras_dist.core.errors import report
from keras_dist.core.formatting import format_bytes
from keras_dist.core.scoped import Scoped
from keras_dist.core.types import Function, Tensor
from keras_dist.model.policy import active_policy, policy_of
from keras_dist.model.records import layer_record

_KERAS_LAYERS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
# Their fused and unfused branches compute the same. Qwen-MoE's differ in the sliding window.
_SAME_EITHER_WAY = ("keras_hub.src.models.gemma", "keras_hub.src.models.mixtral")
PROBES = {"running_on_tpu": "tpu", "running_on_gpu": "gpu"}


@dataclass
class _Call:
    """A known attention layer that is being called."""

    platform: str
    is_long: bool
    may_be_redirected: bool
    used_op: bool = False
    redirected: bool = False
    """On one of these devices the layer would have computed attention itself."""


_call: Scoped[_Call | None] = Scoped(None)


def dot_product_attention(original: Function, *args: object, **kwargs: object) -> Tensor:
    policy, call = active_policy(), _call.get()
    if policy is None:
        return original(*args, **kwargs)
    if call is not None:
        call.used_op = True
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    operands = [given[name] for name in ("query", "key", "value", "bias", "mask")]
    if any(isinstance(x, keras.KerasTensor) for x in operands):
        return compat.symbolic_attention(**given)
    query, key, value = map(keras.ops.convert_to_tensor, operands[:3])
    bias, mask = (x if x is None else keras.ops.convert_to_tensor(x) for x in operands[3:])
    flash, soft_cap = given["flash_attention"], given["attn_logits_soft_cap"]
    platform = platform_of(policy.abstract_mesh)
    # On an accelerator, Keras would call a kernel whatever the layouts are.
    is_stock_right = platform == "cpu" and soft_cap is None and not (call and call.redirected)
    if query.ndim != 4 or key.ndim != 4:
        return original(*args, **kwargs)
    if is_stock_right and not _attention().is_long(query.shape[1], key.shape[1]):
        return original(*args, **kwargs)
    use_kernels = keras.config.is_flash_attention_enabled() is not False if flash is None else flash
    # Shapes alone are wanted in a symbolic scope, and some sizes may be unknown there.
    if compat.in_symbolic_scope():
        dtype = keras.backend.result_type(*(x.dtype for x in (query, key, value)))
        return keras.ops.zeros((*query.shape[:3], value.shape[3]), dtype)
    options = AttentionOptions(bool(given["is_causal"]), soft_cap, use_kernels=bool(use_kernels))
    axes = policy.attention_axes(query.shape[0], query.shape[2])
    operands = [query, key, value, bias, mask, given["scale"]]
    result = _attention().dot_product_attention(operands, options, policy.abstract_mesh, axes)
    if call and call.redirected and mask is not None:
        # The layer's own softmax gives zeros for a row that may see no key.
        sees = keras.ops.any(mask.reshape((1,) * (4 - mask.ndim) + mask.shape), -1, keepdims=True)
        return keras.ops.where(sees.swapaxes(1, 2), result, 0)
    return result


def _is_known(layer: keras.Layer) -> bool:
    return isinstance(layer, _KERAS_LAYERS) or any(
        owner.__module__.startswith("keras_hub.") and compat.computes_attention(owner)
        for owner in type(layer).__mro__
    )


def layer_call(original: Function, layer: keras.Layer, *args: object, **kwargs: object) -> Tensor:
    policy = policy_of(layer)
    if policy is None or policy is not active_policy() or not _is_known(layer):
        return original(layer, *args, **kwargs)
    sequences = [
        x.shape[1]
        for x in keras.tree.flatten((args, list(kwargs.values())))
        if backend().arrays.is_tensor(x) and x.ndim == 3 and x.dtype.kind not in "biu"
    ]
    if not sequences or compat.in_symbolic_scope():
        return original(layer, *args, **kwargs)
    rows, columns = sequences[0], sequences[:2][-1]
    modules = (owner.__module__ for owner in type(layer).__mro__)
    may_be_redirected = any(name.startswith(_SAME_EITHER_WAY) for name in modules)
    call = _Call(
        platform_of(policy.abstract_mesh), _attention().is_long(rows, columns), may_be_redirected
    )
    with _call.set(call):
        result = original(layer, *args, **kwargs)
    if call.is_long and not call.used_op and not layer_record(layer).warned_of_scores:
        report(
            f"The attention layer {layer.path or layer.name!r} does not use "
            f"dot_product_attention, so it holds {rows} x {columns} scores "
            f"({format_bytes(4 * rows * columns)}) for every head and example. Attention dropout "
            "and return_attention_scores do that; set the layer's dropout to 0 if you can.",
            strict=policy.strict,
        )
        layer_record(layer).warned_of_scores = True
    return result


def answer_probe(original: Callable[[], bool]) -> bool:
    """KerasHub's layers ask which devices the process has, which in a dry run are CPUs."""
    call, asked = _call.get(), PROBES[original.__name__]
    if call is None:
        return original()
    # On a TPU these layers use the op for everything, and ours can do as much on any device.
    if call.may_be_redirected and call.is_long and call.platform != "tpu":
        call.redirected = True
        return asked == "tpu"
    return asked == call.platform


def _attention() -> Attention:
    return cast(Attention, backend().attention)  # Without one, nothing here is patched in.
