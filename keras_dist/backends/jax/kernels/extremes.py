"""Maxima and minima across devices that keep a NaN, as they do on one device.

XLA's all-reduce on CPUs compares with `<`, and so drops it. Here the floats are compared as
integers of the same order, in which NaN is the extreme.
"""

import dataclasses
import functools
from collections import defaultdict
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from keras_dist.core.types import Function, Tensor

_INTEGERS = {"bfloat16": "int16", "float16": "int16", "float32": "int32", "float64": "int64"}


def keeping_nan(reduce: Function, reduction: str, *operands: Tensor) -> Tensor:
    """Returns `reduce(*operands)`, a "max" or "min" over one dtype, with NaN propagated."""
    dtype = operands[0].dtype
    if dtype.name not in _INTEGERS:
        return reduce(*operands)
    limits = jnp.iinfo(_INTEGERS[dtype.name])

    def flip_negatives(bits: Tensor) -> Tensor:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    def ordered(x: Tensor) -> Tensor:
        bits = flip_negatives(lax.bitcast_convert_type(x, limits.dtype))
        return jnp.where(jnp.isnan(x), limits.max if reduction == "max" else limits.min, bits)

    return lax.bitcast_convert_type(flip_negatives(reduce(*map(ordered, operands))), dtype)


def _reduce(primitive: core.Primitive, reduction: str, x: Tensor, **params: Any) -> Tensor:
    return keeping_nan(functools.partial(primitive.bind, **params), reduction, x)


def _scatter(
    _: object, reduction: str, x: Tensor, indices: Tensor, updates: Tensor, **params: Any
) -> Tensor:
    scatter = lax.scatter_max if reduction == "max" else lax.scatter_min
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def reduce(x: Tensor, updates: Tensor) -> Tensor:
        return scatter(x, indices, updates, params["dimension_numbers"], **options)

    return keeping_nan(reduce, reduction, x, updates)


def _lowering(primitive: core.Primitive, reduction: str, function: Function) -> object:
    from jax._src.interpreters import mlir  # noqa: PLC0415  It may fail: the patch is optional.

    stock = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]
    stock_rule = stock.rule
    ours = mlir.lower_fun(functools.partial(function, primitive, reduction), multiple_results=False)

    def rule(context: Any, *args: object, **params: Any) -> Tensor:
        axes, operand = getattr(context.module_context, "axis_context", None), context.avals_in[0]
        is_partitioned = getattr(axes, "num_devices", 1) > 1  # A manual region's has no count.
        may_lose_nan = is_partitioned and operand.dtype.name in _INTEGERS and operand.size
        return (ours if may_lose_nan else stock_rule)(context, *args, **params)

    # Copies the `inline` setting of `add`, whose type differs between JAX versions.
    return dataclasses.replace(mlir._lowerings[lax.add_p], rule=rule)


def with_rules_for_cpus(by_platform: dict[str, Any]) -> dict[str, Any]:
    """Returns JAX's table of lowering rules, with ours added for CPUs."""
    ours = {
        lax.reduce_max_p: _lowering(lax.reduce_max_p, "max", _reduce),
        lax.reduce_min_p: _lowering(lax.reduce_min_p, "min", _reduce),
        lax.scatter_max_p: _lowering(lax.scatter_max_p, "max", _scatter),
        lax.scatter_min_p: _lowering(lax.scatter_min_p, "min", _scatter),
    }
    return defaultdict(dict, by_platform, cpu=by_platform["cpu"] | ours)
