"""Sending attention, also that of layers which would compute it themselves, to the sharded op."""

import contextvars
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.jax import gpus
from keras_dist.compat.patching import Hooks, wrapped
from keras_dist.cluster.topology import platform_of
from keras_dist.model.policy import active_policy
from keras_dist.model.records import layer_record, policy_of
from keras_dist.backends.jax.kernels.attention import attend, is_long
from keras_dist.backends.jax.kernels.local_attention import Options
from keras_dist.core.errors import format_bytes, report

_KERAS_LAYERS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
# Their fused and unfused branches compute the same. Qwen-MoE's differ in the sliding window.
_SAME_EITHER_WAY = ("keras_hub.src.models.gemma", "keras_hub.src.models.mixtral")
_PROBES = {"running_on_tpu": "tpu", "running_on_gpu": "gpu"}


@dataclass
class _Call:
    """A known attention layer that is being called."""

    platform: str
    is_long: bool
    may_be_redirected: bool
    used_op: bool = False
    redirected: bool = False
    """On one of these devices the layer would have computed attention itself."""


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("attention", default=None)
_probed_modules: set[str] = set()


def register(hooks: Hooks) -> None:
    for module in (keras.ops, keras.ops.nn, *compat.attention_modules()):
        hooks.wrap(module, "dot_product_attention", _dot_product_attention)
    hooks.wrap(compat.Operation, "__call__", _layer_call)


def _dot_product_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
    platform = platform_of(policy.grid)
    # On an accelerator, Keras would call a kernel whatever the layouts are.
    is_stock_right = platform == "cpu" and soft_cap is None and not (call and call.redirected)
    if query.ndim != 4 or key.ndim != 4:
        return original(*args, **kwargs)
    if is_stock_right and not is_long(query.shape[1], key.shape[1]):
        return original(*args, **kwargs)
    use_kernels = keras.config.is_flash_attention_enabled() is not False if flash is None else flash
    # Shapes alone are wanted in a symbolic scope, and some sizes may be unknown there.
    if compat.in_symbolic_scope():
        return jnp.zeros((*query.shape[:3], value.shape[3]), jnp.result_type(query, key, value))
    gpu = gpus.with_cudnn(policy.grid.devices[0])
    how = Options(bool(given["is_causal"]), soft_cap, platform, bool(use_kernels), gpu=gpu)
    axes = policy.attention_axes(query.shape[0], query.shape[2])
    result = attend(query, key, value, bias, mask, given["scale"], how, policy.grid, axes)
    if call and call.redirected and mask is not None:
        # The layer's own softmax gives zeros for a row that may see no key.
        sees = jnp.any(mask.reshape((1,) * (4 - mask.ndim) + mask.shape), -1, keepdims=True)
        return jnp.where(sees.swapaxes(1, 2), result, 0)
    return result


def _is_known(layer: Any) -> bool:
    return isinstance(layer, _KERAS_LAYERS) or any(
        owner.__module__.startswith("keras_hub.") and hasattr(owner, "_compute_attention")
        for owner in type(layer).__mro__
    )


def _layer_call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    policy = policy_of(layer)
    if policy is None or policy is not active_policy() or not _is_known(layer):
        return original(layer, *args, **kwargs)
    sequences = [
        x.shape[1]
        for x in keras.tree.flatten((args, list(kwargs.values())))
        if backend().is_tensor(x) and x.ndim == 3 and x.dtype.kind not in "biu"
    ]
    if not sequences or compat.in_symbolic_scope():
        return original(layer, *args, **kwargs)
    rows, columns = sequences[0], sequences[:2][-1]
    _answer_probes_from_the_mesh(type(layer))
    modules = (owner.__module__ for owner in type(layer).__mro__)
    may_be_redirected = any(name.startswith(_SAME_EITHER_WAY) for name in modules)
    call = _Call(platform_of(policy.grid), is_long(rows, columns), may_be_redirected)
    token = _call.set(call)
    try:
        result = original(layer, *args, **kwargs)
    finally:
        _call.reset(token)
    if call.is_long and not call.used_op and not layer_record(layer).holds_scores:
        report(
            f"The attention layer {layer.path or layer.name!r} does not use "
            f"dot_product_attention, so it holds {rows} x {columns} scores "
            f"({format_bytes(4 * rows * columns)}) for every head and example. Attention dropout "
            "and return_attention_scores do that; set the layer's dropout to 0 if you can.",
            strict=policy.strict,
        )
        layer_record(layer).holds_scores = True
    return result


def _answer_probes_from_the_mesh(layer_class: type) -> None:
    """KerasHub's layers ask which devices the process has, which in a dry run are CPUs."""
    for name in {owner.__module__ for owner in layer_class.__mro__} - _probed_modules:
        _probed_modules.add(name)
        names = vars(sys.modules[name]) if name.startswith("keras_hub.") else {}
        for probe in _PROBES.keys() & names.keys():
            names[probe] = wrapped(names[probe], _probe)


def _probe(original: Callable[[], bool]) -> bool:
    call, asked = _call.get(), _PROBES[original.__name__]
    if call is None:
        return original()
    # On a TPU these layers use the op for everything, and ours can do as much on any device.
    if call.may_be_redirected and call.is_long and call.platform != "tpu":
        call.redirected = True
        return asked == "tpu"
    return asked == call.platform
