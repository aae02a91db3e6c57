"""Finding the op that made a JAX tracer, from its equation."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.random import threefry2x32_p

from keras_dist import compat
from keras_dist.backends.jax.jaxprs import one_result, with_arguments, without_dead_code
from keras_dist.backends.jax.op_rules import ELEMENTWISE
from keras_dist.backends.origins import (
    Concatenated,
    Elementwise,
    Lookup,
    Opaque,
    Origin,
    Reshaped,
    View,
    along,
    same_as,
)
from keras_dist.core.types import Tensor
from keras_dist.runtime.trace import current_trace

_KINDS: dict[str, Any] = {
    "convert_element_type": "cast",
    "mul": "multiply",
    "div": "divide",
    "select_n": "select",
    "sub": "subtract",
    "add": "add",
    "tanh": "tanh",
}
DRAWN_ROWS = "rows_of_a_draw"
"""Names the op that numbers a draw's rows, which a pipeline renumbers for each microbatch."""
_COPIES = ("name", "copy", "copy_p", "sharding_constraint", "reshard")


@dataclass(frozen=True)
class _Primitive:
    primitive: core.Primitive
    params: tuple[tuple[str, object], ...]

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.primitive.bind(*jnp.broadcast_arrays(*operands), **dict(self.params))


@dataclass(frozen=True)
class RandomBits:
    """Recomputes partitionable Threefry's bits, a hash of each element's 64-bit flat index."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, first_key: Tensor, second_key: Tensor, *index: Tensor) -> Tensor:
        *leading, column = (x.astype(jnp.uint32) for x in index)
        row = jnp.uint32(0)
        for size, own in zip(self.shape, leading, strict=False):
            row = row * size + own
        (a, b), (c, d) = divmod(row, 2**16), divmod(self.shape[-1], 2**16)
        middle = a * d + (b * d >> 16)
        high = a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)
        low = row * self.shape[-1] + column
        words = jnp.broadcast_arrays(first_key, second_key, high + (low < column), low)
        return jnp.bitwise_xor(*threefry2x32_p.bind(*words)).astype(self.dtype)


def origin_of(x: Tensor) -> Origin | None:
    if (recipe := compat.recipe_of(x)) is not None:
        return same_as(recipe())
    equation = getattr(x, "parent", None)
    if equation is None:
        outer = x.get_const() if hasattr(x, "parent") else None
        return same_as(outer) if isinstance(outer, jax.core.Tracer) else None
    name, params, operands = equation.primitive.name, equation.params, equation.in_tracers
    if name in _COPIES:
        return same_as(operands[0])
    if name in (*ELEMENTWISE, "add", "sub", "stop_gradient"):
        own = {key: None if key == "sharding" else value for key, value in params.items()}
        function = _Primitive(equation.primitive, tuple(own.items()))
        return Elementwise(function, operands, _KINDS.get(name))
    if name == "jit" and not equation.effects:
        results = core.jaxpr_as_fun(params["jaxpr"])(*operands)
        return same_as(results[equation.outvars.index(x.val)])
    return _rearranged(name, params, operands, x) or _made(name, params, operands, x)


def _rearranged(name: str, params: Any, operands: list[Tensor], x: Tensor) -> Origin | None:
    if name == "broadcast_in_dim":
        return View(operands[0], params["broadcast_dimensions"])
    if name == "transpose":
        return View(operands[0], np.argsort(params["permutation"]).tolist())
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return Reshaped(operands[0])
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        return View(operands[0], range(x.ndim), params["start_indices"])
    if name == "dynamic_slice":
        sizes = zip(operands[1:], operands[0].shape, x.shape, strict=True)
        starts = [whole - own and jnp.clip(start, 0, whole - own) for start, whole, own in sizes]
        return View(operands[0], range(x.ndim), starts)
    if name == "concatenate":
        return Concatenated(operands, params["dimension"])
    return _lookup(params, operands[0], operands[1], x) if name == "gather" else None


def _made(name: str, params: Any, operands: list[Tensor], x: Tensor) -> Origin:
    if name == "iota" and x.ndim > 1:  # A 1-D iota would be its own origin.
        dim = params["dimension"]
        return View(jnp.arange(x.shape[dim], dtype=x.dtype), [dim])
    is_forward_sum = name == "cumsum" and not params["reverse"]
    if is_forward_sum and (step := constant_of(operands[0])) is not None:
        counts = jnp.arange(1, x.shape[params["axis"]] + 1, dtype=x.dtype)
        return View(counts * jnp.asarray(step, x.dtype), [params["axis"]])
    if name == "random_bits" and is_drawn_by_place(operands[0], x):
        places = list(map(jnp.arange, x.shape))
        if places and current_trace().pipeline:
            with jax.named_scope(DRAWN_ROWS):
                places[0] = jax.lax.optimization_barrier(places[0])
        keys = jax.random.key_data(operands[0])
        if len(keys) > 2:  # A microbatch's key, with its first row.
            places[0] += keys[2].astype("int32")
        index = (own.reshape(along(dim, x.shape)) for dim, own in enumerate(places))
        return Elementwise(RandomBits(x.shape, x.dtype), [keys[0], keys[1], *index])
    return Opaque(name)


def is_drawn_by_place(key: Tensor, bits: Tensor) -> bool:
    is_threefry = not key.ndim and "threefry2x32" in str(jax.random.key_impl(key))
    is_narrow = bits.dtype.itemsize <= 4 and math.prod(bits.shape[:-1]) < 2**32
    return is_threefry and is_narrow and jax.config.values["jax_threefry_partitionable"]


def _lookup(params: Any, table: Tensor, indices: Tensor, x: Tensor) -> Lookup | None:
    window, dropped, looked_up, *pairs = params["dimension_numbers"]
    batch_dims = [dim for dim in range(x.ndim) if dim not in window]
    index: dict[int, Any] = {own: batch_dims[dim] for own, dim in zip(*pairs, strict=True)}
    for place, dim in enumerate(looked_up):
        chosen = jax.lax.index_in_dim(indices, place, -1, keepdims=False)
        index[dim] = jnp.expand_dims(chosen, window)
    whole = dict(zip((d for d in range(table.ndim) if d not in index), window, strict=False))
    if set(looked_up) != set(dropped) or any(x.shape[whole[d]] != table.shape[d] for d in whole):
        return None
    return Lookup(table, [(index | whole)[dim] for dim in range(table.ndim)])


def constant_of(x: Tensor) -> float | None:
    """Returns the value that fills `x`, if it is a broadcast or cast scalar constant."""
    outer = x.get_const() if hasattr(x, "parent") else x
    if outer is not None and not isinstance(outer, jax.core.Tracer):
        return np.asarray(outer).astype(x.dtype).item() if not x.ndim else None
    origin = origin_of(x)
    if isinstance(origin, View):
        return constant_of(origin.operand)
    if isinstance(origin, Elementwise) and origin.kind == "cast":
        value = constant_of(origin.operands[0])
        return value if value is None else np.asarray(value).astype(x.dtype).item()
    return None


def readable(function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    closed = without_dead_code(jax.make_jaxpr(with_arguments(function, tensors))())
    return with_recipes(core.jaxpr_as_fun(closed)(), closed)


def with_recipes(results: list[Tensor], closed: core.ClosedJaxpr) -> list[Tensor]:
    """Notes how to retrace 4-D results, such as a shared bias, whose origin autodiff hides."""
    for index, x in enumerate(results):
        is_like_scores = getattr(x, "ndim", 0) == 4 and isinstance(x, jax.core.Tracer)
        if is_like_scores and not any(x is given for given in closed.consts):
            compat.set_recipe(x, functools.partial(one_result, closed, index))
    return results


def can_read() -> bool:
    return True


def require_sizes(is_long: bool) -> None:
    """Does nothing, since JAX always traces with static shapes."""
