"""Intercepts ops and layers that get local tensors, and refuses those that leave their region."""

import functools
import operator
from typing import Any

import keras

from keras_dist import compat
from keras_dist.core.collectives import Exchange
from keras_dist.core.types import Function, Nested
from keras_dist.ops.manual.local_ops import apply, exchange_on_shard
from keras_dist.ops.manual.local_tensors import LEAK_REMEDY, Region, on_shard, region_of

_LARGE_PRIME = 15485863


def _any_local(structure: Nested) -> bool:
    return Region.ever_opened and any(map(region_of, keras.tree.flatten(structure)))


def symbolic_call(
    original: Function, operation: compat.Operation, /, *args: object, **kwargs: object
) -> Nested:
    if hasattr(operation, "is_end_of_region") or not _any_local((args, kwargs)):
        return original(operation, *args, **kwargs)
    return apply(operation, functools.partial(original, operation), operation.call, (args, kwargs))


def layer_call(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> Nested:
    if not _any_local((args, kwargs)):
        return keep_locals_in(original, layer, *args, **kwargs)
    call = functools.partial(original, layer)
    if hasattr(layer, "is_end_of_region"):
        return layer.call_in_region(call, *args)
    return apply(layer, call, call, (args, kwargs))


def keep_locals_in(original: Function, owner: Any, /, *args: object, **kwargs: object) -> Nested:
    """Closes any region that the call leaves open, and refuses a result that is local to one."""
    outer = Region.current()
    try:
        outputs = original(owner, *args, **kwargs)
    finally:
        if (inner := Region.current()) and inner is not outer:
            inner.is_closed = True
    _check_none_local(getattr(getattr(owner, "__self__", owner), "name", "The function"), outputs)
    return outputs


def _check_none_local(name: str, outputs: Nested) -> None:
    if not on_shard() and _any_local(outputs):
        raise ValueError(
            f"{name!r} returns a tensor that is local to a manual region. {LEAK_REMEDY}"
        )


def compute_output_spec(original: Function, /, fn: Any, *args: object, **kwargs: object) -> Nested:
    return original(lambda *x, **kw: keep_locals_in(operator.call, fn, *x, **kw), *args, **kwargs)


def function_init(
    original: Function,
    model: keras.Model,
    /,
    inputs: Nested,
    outputs: Nested,
    *args: object,
    **kwargs: object,
) -> None:
    _check_none_local(str(kwargs.get("name") or "The model"), outputs)
    original(model, inputs, outputs, *args, **kwargs)


def next_seed(original: Function, generator: Any, /, *args: object, **kwargs: object) -> Nested:
    """Offsets the seed by device, so that only devices with equal data draw equal numbers."""
    seed, state = original(generator, *args, **kwargs), on_shard()
    if state is None or not state.varying:
        return seed
    index = exchange_on_shard(None, Exchange("axis_index", tuple(sorted(state.varying))))
    return seed + keras.ops.cast(keras.ops.stack([index * _LARGE_PRIME, index * 0]), seed.dtype)


def variable_operator(original: Function, variable: keras.Variable, other: Any) -> Nested:
    return NotImplemented if region_of(other) else original(variable, other)
