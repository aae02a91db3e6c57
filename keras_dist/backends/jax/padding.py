"""Padding variables that do not shard evenly, since JAX stores only even shards.

XLA pads an uneven tensor inside a program in the same way, so there trimming moves no data.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import keras

from keras_dist import compat
from keras_dist.backends.jax import shardings
from keras_dist.core.derived_specs import spread
from keras_dist.core.mesh import Placement
from keras_dist.core.padding import corner
from keras_dist.core.spec import used_axes
from keras_dist.core.types import Function, Shape, Tensor


def trim(x: Tensor, shape: Shape, placement: Placement) -> Tensor:
    """Removes the padding inside a traced function, whose results must be padded again."""
    return _held(x[corner(shape)], placement) if x.shape != shape else x


def pad(x: Tensor, placement: Placement) -> Tensor:
    stored = placement.mesh.padded_shape(x.shape, placement.spec)
    if stored == x.shape:
        return x
    widths = [(0, total - size) for total, size in zip(stored, x.shape, strict=True)]
    # XLA would share plain zeros with those that a gradient starts from, and so store them.
    return _held(jnp.pad(_held(x, placement), widths, constant_values=-0.0), placement)


def _held(x: Tensor, placement: Placement) -> Tensor:
    return jax.lax.with_sharding_constraint(x, shardings.sharding(placement.mesh, placement.spec))


@functools.cache
def padder(placement: Placement) -> Function:
    target = shardings.sharding(placement.mesh, placement.spec)
    return jax.jit(functools.partial(pad, placement=placement), out_shardings=target)


@functools.cache
def trimmer(shape: Shape, placement: Placement) -> Function:
    """Returns a jitted `trim`. Its result shards evenly, on another dimension if need be."""
    mesh, spec = placement.mesh, placement.spec
    target = shardings.sharding(mesh, spread(mesh, shape, mesh.fit(shape, spec), used_axes(spec)))
    return jax.jit(lambda x: trim(x, shape, placement), out_shardings=target)


def on_padded_state(
    step: Function, groups: Sequence[Sequence[keras.Variable]], is_compiled: bool
) -> Function:
    """Wraps `step`, which works on unpadded values, to take and return padded state."""
    padded = {
        (group, index): (tuple(variable.shape), placement)
        for group, variables in enumerate(groups)
        for index, variable in enumerate(variables)
        if (placement := shardings.placement_of(compat.stored_value(variable)))
        and placement.mesh.pads(variable.shape, placement.spec)
    }

    def run(state: Sequence[Sequence[Tensor]], data: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        trimmed = [list(values) for values in state]
        for (group, index), (shape, placement) in padded.items():
            x = state[group][index]
            trimmed[group][index] = (
                trim(x, shape, placement) if is_compiled else trimmer(shape, placement)(x)
            )
        results, new_state = step(tuple(map(list, trimmed)), data)
        stored = [list(values) for values in new_state]
        for (group, index), (_, placement) in padded.items():
            x = stored[group][index]
            if x is trimmed[group][index]:
                stored[group][index] = state[group][index]
            else:
                stored[group][index] = pad(x, placement) if is_compiled else padder(placement)(x)
        return results, tuple(stored)

    return run if padded else step
