"""Running an initializer so that each device computes only its own shard."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding

from keras_dist import compat
from keras_dist.backends.jax import padding
from keras_dist.backends.jax.flops import Jaxpr
from keras_dist.backends.jax.jaxprs import value_of
from keras_dist.backends.jax.shardings import from_host, sharding
from keras_dist.core.mesh import Placement
from keras_dist.core.types import Size, Tensor

_HLO_ARRAY = re.compile(r"\b(?:pred|[a-z]+\d\w*)\[(\d[\d,]*)\]")
# Smaller arrays, such as random keys, never count as a full copy of a variable.
_SCALAR_LIKE = 16


class _NotShardableError(Exception):
    """Some device would hold an array as large as the variable."""


def create_sharded(make: Callable[[], Tensor], target: Placement) -> jax.Array:
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        host = jax.local_devices()[0]
    with jax.default_device(host):
        program = _trace(make)
        if program is None:
            return from_host(np.asarray(make()), target)
    closed, seeds = program
    constants = [np.asarray(constant) for constant in closed.consts]
    try:
        value, *states = _run_sharded(closed.jaxpr, constants, target)
    except _NotShardableError:
        with jax.default_device(host):
            on_host, *states = jax.core.eval_jaxpr(closed.jaxpr, constants)
        value = from_host(np.asarray(on_host), target)
    for seed, state in zip(seeds, states, strict=True):
        seed.assign(np.asarray(state))
    return jax.device_put(value, sharding(target.mesh, target.spec))


def _trace(make: Callable[[], Tensor]) -> tuple[Any, list[Any]] | None:
    # Records the updates of seed generators, which would otherwise keep a tracer.
    scope = compat.RecordingScope()

    def value_and_states() -> list[Tensor]:
        with scope:
            return [make(), *map(scope.get_current_value, scope.updated.values())]

    try:
        return jax.make_jaxpr(value_and_states)(), list(scope.updated.values())
    except Exception:  # noqa: BLE001
        # The initializer needs concrete values. A broken one raises again on the host.
        return None


def _run_sharded(jaxpr: Jaxpr, constants: list[np.ndarray], target: Placement) -> list[Tensor]:
    """Runs the jaxpr sharded and op by op, since fusion would round differently from eager JAX."""
    shape = jaxpr.outvars[0].aval.shape
    if any(_is_full_size(constant.size, shape) for constant in constants):
        raise _NotShardableError
    values = dict(zip(jaxpr.constvars, constants, strict=True))
    last_use = {
        var: index
        for index, equation in enumerate(jaxpr.eqns)
        for var in equation.invars
        if not isinstance(var, core.Literal) and var not in jaxpr.outvars
    }
    for index, equation in enumerate(jaxpr.eqns):
        operands = [value_of(var, values) for var in equation.invars]
        step = _compile(
            equation.primitive,
            tuple(equation.params.items()),
            tuple(var.aval for var in equation.invars),
            tuple(var.aval.shape for var in equation.outvars),
            shape,
            target,
        )
        values.update(zip(equation.outvars, step(*operands), strict=True))
        values = {var: value for var, value in values.items() if last_use.get(var) != index}
    return [value_of(var, values) for var in jaxpr.outvars]


@functools.lru_cache(maxsize=512)
def _compile(
    primitive: Any,
    params: tuple[tuple[str, Any], ...],
    operands: tuple[Size, ...],
    result_shapes: tuple[tuple[int, ...], ...],
    shape: tuple[int, ...],
    target: Placement,
) -> Callable[..., list[Any]]:
    def sharding_for(own_shape: tuple[int, ...]) -> NamedSharding:
        return sharding(target.mesh, target.spec if own_shape == shape else ())

    def step(*args: Tensor) -> list[Tensor]:
        pairs = zip(args, operands, strict=True)
        trimmed = (padding.trim(x, operand.shape, target) for x, operand in pairs)
        results = primitive.bind(*trimmed, **dict(params))
        results = list(results) if primitive.multiple_results else [results]
        return [padding.pad(x, target) if x.shape == shape else x for x in results]

    def stored(x: Any) -> jax.ShapeDtypeStruct:
        own = target.mesh.padded_shape(shape, target.spec) if x.shape == shape else x.shape
        return jax.ShapeDtypeStruct(own, x.dtype, weak_type=x.weak_type)

    if any(isinstance(value, core.Jaxpr) for _, value in params) and primitive.name != "jit":
        raise _NotShardableError  # Such primitives are not bound from their parameters alone.
    jitted = jax.jit(
        step,
        in_shardings=tuple(sharding_for(operand.shape) for operand in operands),
        out_shardings=[sharding_for(result) for result in result_shapes],
    )
    if any(_is_full_size(math.prod(own), shape) for own in result_shapes):
        text = jitted.lower(*map(stored, operands)).compile().as_text() or ""
        for dims in set(_HLO_ARRAY.findall(text)):
            if _is_full_size(math.prod(map(int, dims.split(","))), shape):
                raise _NotShardableError
    return jitted


def _is_full_size(size: int, shape: tuple[int, ...]) -> bool:
    return size >= max(math.prod(shape), _SCALAR_LIKE)
