"""Gives a microbatch its rows of the random bits that the whole batch would draw."""

import jax
import jax.numpy as jnp

from keras_dist.backends.jax.flops import Equation, Jaxpr, all_equations
from keras_dist.backends.jax.origins import DRAWN_ROWS, RandomBits, is_drawn_by_place
from keras_dist.backends.origins import along
from keras_dist.core.types import Tensor


def with_rows(whole: Jaxpr, part: Jaxpr) -> dict[int, Equation] | None:
    """Returns the whole batch's draws that have rows, by the ids of the microbatch's.

    None if one cannot be replaced, because it is inside another op.
    """
    wholes, parts = (list(filter(_is_draw, all_equations(x))) for x in (whole, part))
    pairs = zip(wholes, parts, strict=False)
    found = {id(b): a for a, b in pairs if a.outvars[0].aval.shape != b.outvars[0].aval.shape}
    return found if len(wholes) == len(parts) and found.keys() <= set(map(id, part.eqns)) else None


def _is_draw(equation: Equation) -> bool:
    name = equation.primitive.name
    return name == "random_bits" or DRAWN_ROWS in str(equation.source_info.name_stack)


def of_rows(draw: Equation, dim: int, rows: Tensor, key: Tensor) -> list[Tensor]:
    like = draw.outvars[0].aval
    if draw.primitive.name != "random_bits":  # Attention computes the bits from the rows' numbers.
        return [rows.astype(like.dtype)]
    if not is_drawn_by_place(key, like):
        return [jnp.take(draw.primitive.bind(key, **draw.params), rows, dim, mode="clip")]
    places = [rows if n == dim else jnp.arange(size) for n, size in enumerate(like.shape)]
    index = (own.reshape(along(n, list(map(len, places)))) for n, own in enumerate(places))
    return [RandomBits(like.shape, like.dtype)(*jax.random.key_data(key), *index)]
