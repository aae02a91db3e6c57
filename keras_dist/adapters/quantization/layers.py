"""Quantizes sharded layers, and sends their weights between devices as they are stored."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

import keras
import numpy as np

from keras_dist import compat
from keras_dist.adapters.quantization.values import (
    ShardedValues,
    float_weights,
    quantized,
    quantized_by_shards,
)
from keras_dist.backends import backend
from keras_dist.backends.scopes import is_dry_run, is_stand_in, using
from keras_dist.core.mesh import Placement
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import policy_of, stored_spec
from keras_dist.ops.manual.local_tensors import on_shard
from keras_dist.runtime import signals
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding.tensor_layout import constrain, placement_of

MODES = ("int8", "int4")


def quantize(
    original: Function,
    layer: keras.Layer,
    /,
    mode: str | None = None,
    type_check: bool = True,
    config: Any = None,
) -> None:
    names = float_weights(layer)
    if not names or mode not in MODES or config is None or config.weight_quantizer is not None:
        return original(layer, mode, type_check, config)
    values: dict[str, Any] = {}
    for name in names:
        weight = getattr(layer, name)
        if is_stand_in(weight):
            continue
        if (placement := placement_of(weight)) and placement.mesh.splits(placement.spec):
            values |= quantized_by_shards(layer, name, placement, config)
        else:
            values |= quantized(layer, name, weight.numpy(), weight.dtype, config)
    return install(layer, config, values)


def install(
    layer: keras.Layer, config: Any, values: Mapping[str, np.ndarray | ShardedValues]
) -> None:
    """Gives a layer its quantized variables, and those these values."""
    policy = policy_of(layer)
    with signals.held(), using(policy) if policy else contextlib.nullcontext():
        if not layer.quantization_mode:
            compat.rebuild_quantized(layer, float_weights(layer), config.mode, config)
        for name, value in values.items():
            variable = getattr(layer, name)
            if isinstance(value, ShardedValues):
                placement = cast(Placement, placement_of(variable))
                backend().arrays.store(variable, value.laid_out(placement))
            else:
                variable.assign(value)


def with_own_policy(original: Function, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    if layer.quantization_mode:
        compat.resolve_dtype_policy(layer)


def shape_only(
    original: Function, /, packed: Tensor, orig_len: int, axis: int = 0, **kw: Any
) -> Tensor:
    """`enable_lora` unpacks a whole int4 weight to read its shape."""
    is_outside_a_step = not compat.in_stateless_scope() and not compat.open_scope_owners()
    if not is_dry_run() or not is_outside_a_step or not isinstance(packed, keras.Variable):
        return original(packed, orig_len, axis, **kw)
    shape = [orig_len if dim == axis % packed.ndim else n for dim, n in enumerate(packed.shape)]
    return keras.KerasTensor(shape, packed.dtype)


def gather_quantized(
    original: Function, layer: keras.Layer, /, *args: Nested, **kwargs: Nested
) -> Nested:
    """All-gathers a kernel and its scales. A compiler would dequantize the shards first."""
    policy, kernel = policy_of(layer), getattr(layer, compat.STORED_KERNEL, None)
    is_known = float_weights(layer) and layer.quantization_mode in MODES
    is_traced = args and backend().arrays.is_traced(args[0]) and not compat.in_symbolic_scope()
    is_step = is_traced and not on_shard() and not current_trace().generation
    if not (policy and is_known and is_step and isinstance(kernel, keras.Variable)):
        return original(layer, *args, **kwargs)
    mesh, tokens, gathered = policy.abstract_mesh, policy.roles.tokens, {}
    for name in (compat.STORED_KERNEL, "kernel_scale", "kernel_zero"):
        variable: Any = getattr(layer, name, None)
        stored = stored_spec(variable, policy) if isinstance(variable, keras.Variable) else None
        spec = tuple(tuple(axis for axis in axes if axis not in tokens) for axes in stored or ())
        if stored and spec != stored:
            value = constrain(backend().arrays.read(variable.value), mesh, stored)
            gathered[name] = constrain(value, mesh, spec)
    return original(compat.twin_of(layer, **gathered) if gathered else layer, *args, **kwargs)
