"""A random key whose draws are the later rows of larger ones, for a microbatch."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from keras_dist import compat
from keras_dist.backends.jax.origins import RandomBits
from keras_dist.backends.origins import along
from keras_dist.core.types import Function, Shape, Tensor


def _bits(key: Tensor, width: int, shape: Shape) -> Tensor:
    index = [jnp.arange(n, dtype="uint32").reshape(along(d, shape)) for d, n in enumerate(shape)]
    return RandomBits(shape, np.dtype(f"uint{width}"))(
        key[0], key[1], index[0] + key[2], *index[1:]
    )


def _only_draws(*_: object) -> NoReturn:
    raise TypeError("A microbatch's key gives bits, and no further keys.")


_FROM_A_ROW = define_prng_impl(
    key_shape=(3,),
    random_bits=_bits,
    name="threefry2x32_from_a_row",
    tag="threefry2x32_from_a_row",
    **dict.fromkeys(("seed", "split", "fold_in"), _only_draws),
)


def from_row(first: Tensor, draw: Function, seed: Tensor) -> Tensor:
    seed = seed if isinstance(seed, jax.Array) else compat.draw_seed(seed)
    settings = jax.config.values
    is_by_place = settings["jax_threefry_partitionable"] and not settings["jax_enable_x64"]
    if not is_by_place or seed.shape != (2,) or seed.dtype != "uint32":
        return draw(jax.random.fold_in(seed, first))
    words = jnp.append(seed, jnp.asarray(first, "uint32"))
    return draw(jax.random.wrap_key_data(words, impl=_FROM_A_ROW))
