"""Maxima and minima across devices that keep a NaN, as they do on one device.

XLA's all-reduce on CPUs compares with `<`, and so drops it. Here the floats are compared as
integers of the same order, in which NaN is the extreme.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src import sharding_impls
from jax._src.interpreters import mlir

_INTEGERS = {"bfloat16": "int16", "float16": "int16", "float32": "int32", "float64": "int64"}


def keeping_nan(reduce: Callable[..., Any], reduction: str, *operands: Any) -> Any:
    """`reduce(*operands)`, which takes a "max" or "min" over operands of one dtype."""
    dtype = operands[0].dtype
    if dtype.name not in _INTEGERS:
        return reduce(*operands)
    limits = jnp.iinfo(_INTEGERS[dtype.name])

    def flip_negatives(bits: Any) -> Any:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    def ordered(x: Any) -> Any:
        bits = flip_negatives(lax.bitcast_convert_type(x, limits.dtype))
        return jnp.where(jnp.isnan(x), limits.max if reduction == "max" else limits.min, bits)

    return lax.bitcast_convert_type(flip_negatives(reduce(*map(ordered, operands))), dtype)


def _reduce(primitive: Any, reduction: str, x: Any, **params: Any) -> Any:
    return keeping_nan(functools.partial(primitive.bind, **params), reduction, x)


def _scatter(_: Any, reduction: str, x: Any, indices: Any, updates: Any, **params: Any) -> Any:
    scatter = lax.scatter_max if reduction == "max" else lax.scatter_min
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def reduce(x: Any, updates: Any) -> Any:
        return scatter(x, indices, updates, params["dimension_numbers"], **options)

    return keeping_nan(reduce, reduction, x, updates)


def _lower_on_cpus(primitive: Any, reduction: str, function: Callable[..., Any]) -> None:
    stock = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]
    ours = mlir.lower_fun(functools.partial(function, primitive, reduction), multiple_results=False)

    def rule(context: Any, *args: Any, **params: Any) -> Any:
        axes, operand = context.module_context.axis_context, context.avals_in[0]
        is_partitioned = isinstance(axes, sharding_impls.ShardingContext) and axes.num_devices > 1
        may_lose_nan = is_partitioned and operand.dtype.name in _INTEGERS and operand.size
        return (ours if may_lose_nan else stock.rule)(context, *args, **params)

    mlir.register_lowering(primitive, rule, platform="cpu")


@functools.cache
def install() -> None:
    _lower_on_cpus(lax.reduce_max_p, "max", _reduce)
    _lower_on_cpus(lax.reduce_min_p, "min", _reduce)
    _lower_on_cpus(lax.scatter_max_p, "max", _scatter)
    _lower_on_cpus(lax.scatter_min_p, "min", _scatter)
