"""Working around XLA's partitioner, which aborts if it has to pad a scatter's unsigned indices."""

import jax.numpy as jnp

from keras_dist.core.types import Function, Tensor


def with_signed_indices(
    original: Function, /, operand: Tensor, scatter_indices: Tensor, *args: object, **kwargs: object
) -> Tensor:
    if jnp.issubdtype(jnp.result_type(scatter_indices), jnp.unsignedinteger):
        scatter_indices = jnp.asarray(scatter_indices).astype(int)
    return original(operand, scatter_indices, *args, **kwargs)
