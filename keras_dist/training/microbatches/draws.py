"""Gives each microbatch its rows of the random numbers that the whole batch would draw.

Every microbatch starts from the step's seeds. A draw with rows first skips the earlier rows, and
one with no rows is the same for all. Any other gets its own seed, so that no noise is repeated.
"""

import inspect
from typing import Any

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.ops.manual.local_tensors import on_shard
from keras_dist.runtime.trace import current_trace, tracing

_LARGE_PRIME = 32452843


def seeds_of(model: keras.Model) -> dict[int, keras.Variable]:
    """Returns the states of the model's seed generators, by their places in a step's state."""
    own = enumerate(model.non_trainable_variables, len(model.trainable_variables))
    return {place: v for place, v in own if v.name == "seed_generator_state"}


def draw(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Intercepts the functions of `keras.random` whose numbers depend only on their places."""
    part = current_trace().microbatch
    if part is None or on_shard():
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    shape = _shape_of(given)
    has_rows = [not isinstance(size, int) or size % part.rows == 0 for size in shape]
    if any(has_rows) and not (has_rows[0] and isinstance(shape[0], int)):
        return original(*args, **kwargs)
    with tracing(microbatch=None):
        if not any(has_rows) or given.get("rate") in (0, 1):
            return original(*args, **kwargs)
        first, seed = part.first * (shape[0] // part.rows), given.get("seed")
        return backend().autodiff.from_row(first, lambda x: original(**given | {"seed": x}), seed)


def _shape_of(given: dict[str, Any]) -> tuple[Any, ...]:
    if "inputs" not in given:
        shape = given["shape"]
        return tuple(shape) if isinstance(shape, tuple | list) else (None,)
    whole, noise = tuple(given["inputs"].shape), given.get("noise_shape")
    if not isinstance(noise, tuple | list):
        return whole if noise is None else (None,)
    if noise and noise[0] == 1:  # The rows share it.
        return ()
    return tuple(whole[n] if size is None else size for n, size in enumerate(noise))


def next_seed(original: Function, generator: Any, /, *args: object, **kwargs: object) -> Nested:
    seed, first = original(generator, *args, **kwargs), current_trace().microbatch.first
    return seed + ops.cast(ops.stack([first * _LARGE_PRIME, first * 0]), seed.dtype)
