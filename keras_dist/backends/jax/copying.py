"""Computes a variable's new value where its operands are, and sends it on without the host."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec

from keras_dist import compat
from keras_dist.core.padding import corner
from keras_dist.core.types import Function, Shape, Tensor


def copy_into(target: keras.Variable, convert: Function, sources: Sequence[keras.Variable]) -> None:
    given, old = list(map(compat.stored_value, sources)), compat.stored_value(target)
    shapes, origin = tuple(tuple(v.shape) for v in sources), given[0].sharding
    if _devices(origin) == _devices(old.sharding):
        value = _program(convert, shapes, old.shape, old.sharding)(*given)
    else:
        # One program has one list of devices, so this weight is made whole, and then cut anew.
        is_named = isinstance(origin, NamedSharding)
        everywhere = NamedSharding(origin.mesh, PartitionSpec()) if is_named else origin
        whole = _program(convert, shapes, old.shape, everywhere)(*given).addressable_data(0)
        boxes = old.sharding.addressable_devices_indices_map(old.shape)
        parts = [
            jax.device_put(_part(whole, _bounds(box, old.shape)), x) for x, box in boxes.items()
        ]
        value = jax.make_array_from_single_device_arrays(old.shape, old.sharding, parts)
    # It waits, or else all weights could be under way at once.
    compat.VariableView(target).storage = jax.block_until_ready(value)


def _devices(sharding: Any) -> list[object]:
    is_named = isinstance(sharding, NamedSharding)
    return list(sharding.mesh.devices.flat if is_named else sharding.device_set)


def _bounds(box: Any, shape: Shape) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(size)[:2] for part, size in zip(box, shape, strict=True))


@functools.partial(jax.jit, static_argnums=1)
def _part(x: Tensor, bounds: tuple[tuple[int, int], ...]) -> Tensor:
    return x[tuple(slice(*each) for each in bounds)]


@functools.cache
def _program(convert: Function, shapes: tuple[Shape, ...], stored: Shape, layout: Any) -> Function:
    def copy_weight(*given: Tensor) -> Tensor:
        x = convert(*(own[corner(shape)] for own, shape in zip(given, shapes, strict=True)))
        widths = [(0, total - size) for total, size in zip(stored, x.shape, strict=True)]
        # The copy keeps the two models from sharing a buffer, which a train step would donate.
        return jnp.pad(x, widths) if x.shape != stored else jnp.copy(x)

    return jax.jit(copy_weight, out_shardings=layout)
