"""Catching the ops and layers that are given local tensors, and local tensors that escape."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.compat.patching import Hooks
from keras_dist.parallel.manual.local_tensors import LEAK_REMEDY, Region, current_region, on_shard, region_of
from keras_dist.parallel.manual.local_ops import apply, exchange_on_shard
from keras_dist.core.collectives import Exchange

_OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le gt ge and or xor".split()
_LARGE_PRIME = 15485863


@functools.cache
def install() -> None:
    hooks = Hooks()
    hooks.wrap(compat.Operation, "symbolic_call", _symbolic_call)
    hooks.wrap(keras.layers.Layer, "__call__", _layer_call)
    hooks.wrap(keras.layers.Layer, "stateless_call", _stateless_call)
    hooks.wrap(compat.backend_module, "compute_output_spec", _compute_output_spec)
    hooks.wrap(compat.Function, "__init__", _function_init)
    hooks.wrap(keras.random.SeedGenerator, "next", _next_seed)
    for name in _OPERATORS:
        hooks.wrap(keras.Variable, f"__{name}__", _variable_operator)
    hooks.apply()


def _any_local(structure: Any) -> bool:
    return Region.ever_opened and any(map(region_of, keras.tree.flatten(structure)))


def _symbolic_call(original: Callable[..., Any], operation: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(operation, "is_end_of_region") or not _any_local((args, kwargs)):
        return original(operation, *args, **kwargs)
    return apply(operation, functools.partial(original, operation), operation.call, (args, kwargs))


def _layer_call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _any_local((args, kwargs)):
        return _keeping_locals_in(layer.name, lambda: original(layer, *args, **kwargs))
    call = functools.partial(original, layer)
    if hasattr(layer, "is_end_of_region"):
        return layer.call_in_region(call, *args)
    return apply(layer, call, call, (args, kwargs))


def _keeping_locals_in(name: str, call: Callable[[], Any]) -> Any:
    outer = current_region()
    try:
        outputs = call()
    finally:
        if (inner := current_region()) and inner is not outer:
            inner.is_closed = True
    _check_none_local(name, outputs)
    return outputs


def _check_none_local(name: str, outputs: Any) -> None:
    if not on_shard() and _any_local(outputs):
        raise ValueError(
            f"{name!r} returns a tensor that is local to a manual region. {LEAK_REMEDY}"
        )


def _stateless_call(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    return _keeping_locals_in(layer.name, lambda: original(layer, *args, **kwargs))


def _compute_output_spec(original: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any) -> Any:
    name = getattr(getattr(fn, "__self__", fn), "name", "The function")
    return original(
        lambda *given, **named: _keeping_locals_in(name, lambda: fn(*given, **named)),
        *args,
        **kwargs,
    )


def _function_init(
    original: Callable[..., None], model: Any, inputs: Any, outputs: Any, *args: Any, **kwargs: Any
) -> None:
    _check_none_local(kwargs.get("name") or "The model", outputs)
    original(model, inputs, outputs, *args, **kwargs)


def _next_seed(original: Callable[..., Any], generator: Any, *args: Any, **kwargs: Any) -> Any:
    """Devices with different data draw different numbers, and those with equal data equal ones."""
    seed, state = original(generator, *args, **kwargs), on_shard()
    if state is None or not state.varying:
        return seed
    index = exchange_on_shard(None, Exchange("axis_index", tuple(sorted(state.varying))))
    return seed + keras.ops.cast(keras.ops.stack([index * _LARGE_PRIME, index * 0]), seed.dtype)


def _variable_operator(original: Callable[..., Any], variable: Any, other: Any) -> Any:
    return NotImplemented if region_of(other) else original(variable, other)
