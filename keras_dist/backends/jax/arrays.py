"""Tensors and variables on JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.jax import offload, padding, shardings
from keras_dist.backends.jax.copying import copy_into as copy_into
from keras_dist.backends.jax.create import create_sharded
from keras_dist.backends.ownership import is_spread
from keras_dist.backends.scopes import is_stand_in
from keras_dist.core.errors import ProcessError
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.padding import corner
from keras_dist.core.spec import OpenSpec, close, replicated
from keras_dist.core.types import Function, Nested, Shape, Tensor
from keras_dist.runtime.scoped import Scoped
from keras_dist.runtime.trace import current_trace

native_mesh = shardings.jax_mesh
placement_of = shardings.placement_of
is_on_host, to_host_memory = offload.is_on_host, offload.to_host


def native_layout(placement: Placement) -> NamedSharding:
    return shardings.sharding(placement.mesh, placement.spec)


def is_tensor(x: Tensor) -> bool:
    return isinstance(x, jax.Array)


def is_traced(x: Tensor) -> bool:
    return isinstance(x, jax.core.Tracer)


def known_value(x: Tensor) -> Tensor:
    return None if is_traced(x) else x


def read(x: Tensor) -> Tensor:
    return x if is_tensor(x) else x.todense()


def host_array(value: Tensor, dtype: str | None) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(dtype or array.dtype), copy=False)


def samples(variable: keras.Variable, mesh: Mesh) -> dict[int, np.ndarray]:
    def start_of(data: Nested) -> np.ndarray:
        is_view = next(iter(data.devices())).platform == "cpu"
        return np.asarray((np.asarray(data) if is_view else data).ravel()[:64])

    shards = compat.stored_value(variable).addressable_shards
    with jax.core.eval_context():
        return {mesh.devices.index(shard.device): start_of(shard.data) for shard in shards}


def place(value: Tensor, placement: Placement) -> Tensor:
    target = native_layout(placement)
    shardings.check_can_run(placement.mesh)
    if isinstance(value, jax.Array) and placement.mesh.pads(value.shape, placement.spec):
        if (now := placement_of(value)) and now.mesh == placement.mesh:
            return padding.padder(placement)(value)
        value = to_host(value)
    if isinstance(value, jax.Array):
        if value.is_fully_addressable and target.is_fully_addressable:
            return jax.device_put(value, target)
        now = placement_of(value)
        if now and now.mesh.devices == placement.mesh.devices:
            return jax.device_put(value, target)
        value = to_host(value)  # JAX cannot move an array between any two sets of processes.
    return shardings.from_host(host_array(value, None), placement)


def constrain(x: Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
    if not is_traced(x):
        if not shardings.can_run(mesh.devices[0]):
            return x  # A constant in a dry run.
        now = placement_of(x)
        closed = close(spec, now.spec if now and now.mesh == mesh else replicated(x.ndim))
        return place(x, Placement(mesh, mesh.fit(x.shape, closed)))
    if jax.sharding.get_abstract_mesh().manual_axes:
        return x  # Inside the user's own `shard_map`, tensors are single shards.
    if not is_staged(x):
        # Under `grad` or `vmap` with no `jit`, arrays exist, so their shards must be even.
        spec = mesh.fit(x.shape, close(spec, replicated(x.ndim)))
    elif not current_trace().allows_uneven_shards:
        fitted = mesh.fit(x.shape, close(spec, replicated(x.ndim)))
        spec = tuple(axes and kept for axes, kept in zip(spec, fitted, strict=True))
    return jax.lax.with_sharding_constraint(x, shardings.sharding(mesh, spec))


def create(make: Callable[[], Tensor], placement: Placement) -> Tensor:
    shardings.check_can_run(placement.mesh)
    with jax.core.eval_context():
        if not placement.mesh.splits(placement.spec):
            return place(make(), placement)
        return create_sharded(make, placement)


def compute(function: Function, x: Tensor, placement: Placement) -> Tensor:
    with jax.core.eval_context():
        return _program(function, placement)(x)


@functools.lru_cache(maxsize=256)
def _program(function: Function, placement: Placement) -> Function:
    target = native_layout(placement)
    return jax.jit(lambda x: padding.pad(function(x), placement), out_shardings=target)


def map_on_host(function: Function, x: Tensor) -> list[Tensor]:
    placement: Any = placement_of(x)
    counts, done, parts = list(map(placement.mesh.count, placement.spec)), {}, []
    for shard in x.addressable_shards:
        if (box := repr(shard.index)) not in done:
            done[box] = function(np.asarray(shard.data))
        parts.append(jax.device_put(done[box], shard.device))

    def joined(own: list[Tensor]) -> Tensor:
        shape = tuple(map(int, np.multiply(own[0].shape, counts)))
        return jax.make_array_from_single_device_arrays(shape, x.sharding, own)

    return [joined(list(own)) for own in zip(*parts, strict=True)]


def described(shape: Shape, dtype: np.dtype, like: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=like.sharding) if is_tensor(like) else like


def stand_in(variable: keras.Variable, placement: Placement) -> Tensor:
    if not is_stand_in(variable):  # Only stand-ins change class, so real variables pay nothing.
        variable.__class__ = compat.without_storage(variable.__class__, _description)
    dtype = jax.dtypes.canonicalize_dtype(variable.dtype)
    shape = placement.mesh.padded_shape(variable.shape, placement.spec)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=native_layout(placement))


def store(variable: keras.Variable, value: Tensor) -> None:
    is_new = not is_stand_in(variable) and not hasattr(variable, "has_own_storage")
    if is_new and (value.shape != variable.shape or is_on_host(value)):
        variable.__class__ = compat.with_own_storage(
            variable.__class__, _is_plain, _read, _written, as_stored.get
        )
    compat.VariableView(variable).storage = value


def _is_plain(variable: keras.Variable) -> bool:
    stored = compat.stored_value(variable)
    return stored.shape == variable.shape and not is_on_host(stored)


def _read(variable: keras.Variable) -> Tensor:
    x = offload.to_device(compat.stored_value(variable))
    return x if x.shape == variable.shape else padding.trimmer(variable.shape, placement_of(x))(x)


def _written(variable: keras.Variable, value: Tensor) -> Tensor:
    stored = compat.stored_value(variable)
    placement: Any = placement_of(stored)
    value = padding.padder(placement)(value) if is_traced(value) else place(value, placement)
    return offload.to_host(value) if is_on_host(stored) else value


def unpadded_on_host(variable: keras.Variable) -> np.ndarray:
    return to_host(offload.to_device(compat.stored_value(variable)))[corner(variable.shape)]


def is_staged(tracer: Any) -> bool:
    """Whether a tracer stands for a value in a program, and not for an array that exists."""
    trace = getattr(tracer, "_trace", None)
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


as_stored = Scoped(False)
"""While True, a variable's value is its raw storage: padded, or a `ShapeDtypeStruct`."""


def _description(variable: keras.Variable) -> Tensor | None:
    return compat.stored_value(variable) if as_stored.get() else None


def to_host(x: Tensor) -> np.ndarray:
    # JAX keeps a host copy with every array that it converts, so a temporary one is converted.
    if not x.is_fully_addressable and is_spread(placement_of(x)):
        with backend().processes.around_gather(f"a gather of an array of shape {x.shape}"):
            x = _replicator(NamedSharding(x.sharding.mesh, PartitionSpec()))(x)
            return np.array(x.addressable_data(0))
    shards = {repr(shard.index): shard for shard in x.addressable_shards}.values()
    if sum(shard.data.size for shard in shards) < x.size:
        raise ProcessError(
            f"Other processes hold parts of this array of shape {x.shape}, and cannot be asked for "
            "them. Call keras_dist.initialize() first, in every process."
        )
    result = np.empty(x.shape, x.dtype)
    for shard in shards:
        is_view = shard.device.platform == "cpu"
        result[shard.index] = shard.data if is_view else jax.device_put(shard.data, may_alias=False)
    return result


@functools.cache
def _replicator(target: NamedSharding) -> Function:
    return jax.jit(lambda x: x, out_shardings=target)


def convert_to_numpy(
    original: Function, x: Tensor, /, dtype: str | None = None, *args: object, **kwargs: object
) -> np.ndarray:
    if x.is_fully_addressable or x.is_fully_replicated or not hasattr(x.sharding, "mesh"):
        return original(x, dtype, *args, **kwargs)
    return np.asarray(to_host(x), dtype)


def pickle(original: Function, x: Tensor) -> object:
    if x.is_fully_addressable or not hasattr(x.sharding, "mesh"):
        return original(x)
    return jax.numpy.asarray, (np.asarray(x),)
