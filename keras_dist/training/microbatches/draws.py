"""Gives each microbatch its rows of the random numbers that the whole batch would draw.

Every microbatch starts from the step's seeds. A draw with rows first skips the earlier rows, and
one with no rows is the same for all. Any other gets its own seed, so that no noise is repeated.
"""

import inspect
from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.ops.manual.local_tensors import on_shard
from keras_dist.runtime.trace import current_trace, tracing

_LARGE_PRIME = 32452843
"""Not that of manual regions, or a device would repeat another microbatch's noise."""


def seeds_of(model: keras.Model) -> list[int]:
    """Returns the places of the model's seed generators in a step's state."""
    own = enumerate(model.non_trainable_variables, len(model.trainable_variables))
    return [place for place, v in own if v.name == "seed_generator_state"]


def draw(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Intercepts the functions of `keras.random` whose numbers depend only on their places."""
    part = current_trace().microbatch
    if part is None or on_shard():
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    shape = _shape_of(given)
    has_rows = [size is None or size % part.rows == 0 for size in shape]
    if any(has_rows) and not (has_rows[0] and shape[0]):
        return original(*args, **kwargs)
    with tracing(microbatch=None):
        if not any(has_rows) or given.get("rate") in (0, 1):
            return original(*args, **kwargs)
        first, seed = part.first * ((shape[0] or 0) // part.rows), given.get("seed")
        return backend().autodiff.from_row(first, lambda x: original(**given | {"seed": x}), seed)


def _shape_of(given: dict[str, Any]) -> tuple[int | None, ...]:
    """Returns the draw's shape, with None for a size that is known only when it runs."""
    shape = given.get("noise_shape") if "inputs" in given else given["shape"]
    whole = tuple(getattr(given.get("inputs"), "shape", ()))
    if shape is None:
        return whole
    known = backend().arrays.known_value
    if not isinstance(shape := known(shape) if ops.is_tensor(shape) else shape, Iterable):
        return (None,)
    sizes = (
        whole[dim] if size is None and whole else known(size) for dim, size in enumerate(shape)
    )
    return tuple(None if size is None else int(size) for size in sizes)


def next_seed(original: Function, generator: Any, /, *args: object, **kwargs: object) -> Nested:
    seed, first = original(generator, *args, **kwargs), current_trace().microbatch.first
    return seed + ops.cast(ops.stack([first * _LARGE_PRIME, first * 0]), seed.dtype)
