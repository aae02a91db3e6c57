"""Manual regions on JAX. Each op is a `shard_map`, and XLA joins neighbouring ones at no cost.

Between ops, the devices' tensors are stacked along a new first dimension, which is sharded.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from keras_dist.backends.jax import shardings
from keras_dist.backends.jax.kernels import extremes
from keras_dist.backends.protocol import Shard
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, used_axes
from keras_dist.core.types import Nested, Tensor
from keras_dist.runtime.trace import current_trace, tracing


def _stacked(mesh: Mesh, varying: frozenset[str]) -> PartitionSpec:
    return PartitionSpec(tuple(name for name in mesh.axis_names if name in varying))


def _map(
    function: Any, mesh: Mesh, inputs: Nested, outputs: Nested, checked: bool = True
) -> Tensor:
    native = shardings.jax_mesh(mesh)
    return jax.jit(
        jax.shard_map(function, mesh=native, in_specs=inputs, out_specs=outputs, check_vma=checked)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _map_shards(
    function: Any, mesh: Mesh, specs: tuple[Spec, ...], result_spec: Spec, *tensors: Tensor
) -> Tensor:
    inputs = tuple(PartitionSpec(*spec) for spec in specs)
    with tracing(exchanged_axes=set()):
        return _map(function, mesh, inputs, PartitionSpec(*result_spec), checked=False)(*tensors)


def _varying(x: Tensor) -> frozenset[str]:
    return frozenset(jax.typeof(x).mat.varying)


def is_in_native_region() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def vary_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    axes = frozenset().union(*map(_varying, tensors))
    missing = (tuple(sorted(axes - _varying(x))) for x in tensors)
    pairs = zip(tensors, missing, strict=True)
    return [jax.lax.pcast(x, own, to="varying") if own else x for x, own in pairs]


def enter(x: Tensor, mesh: Mesh, spec: Spec) -> Shard:
    varying = frozenset(used_axes(spec))
    stack = _map(lambda x: x[None], mesh, PartitionSpec(*spec), _stacked(mesh, varying))
    return Shard(stack(x), varying, mesh.shard_shape(x.shape, spec), x.dtype)


def leave(shard: Shard, mesh: Mesh, spec: Spec) -> Tensor:
    unstack = _map(lambda x: x[0], mesh, _stacked(mesh, shard.varying), PartitionSpec(*spec))
    return unstack(shard.value)


def run(
    function: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
    mesh: Mesh,
    shards: Sequence[Shard],
    shared: Sequence[Tensor],
) -> list[Shard]:
    specs = [_stacked(mesh, shard.varying) for shard in shards], PartitionSpec()
    arguments = [shard.value for shard in shards], list(shared)
    varying: list[frozenset[str]] = []

    def body(stacks: list[Tensor], whole: list[Tensor]) -> list[Tensor]:
        return [jnp.asarray(x)[None] for x in function([x[0] for x in stacks], whole)]

    def probe(*given: Any) -> None:
        """Finds the axes along which the results vary, before the real trace."""
        varying[:] = map(_varying, body(*given))

    used: set[str] | None = None
    try:
        _map(probe, mesh, specs, None).eval_shape(*arguments)
    except TypeError as error:
        if "varying" not in str(error):
            raise
        # JAX refuses a loop whose state starts equal on all devices and then differs.
        used = set()
    with tracing(exchanged_axes=used):
        if used is not None:
            _map(probe, mesh, specs, None, checked=False).eval_shape(*arguments)
            anywhere = frozenset(used).union(*(shard.varying for shard in shards))
            varying[:] = [anywhere] * len(varying)
        outputs = [_stacked(mesh, axes) for axes in varying]
        stacks = _map(body, mesh, specs, outputs, used is None)(*arguments)
    return [Shard(x, own, x.shape[1:], x.dtype) for x, own in zip(stacks, varying, strict=True)]


def map_shards(
    function: Callable[..., Tensor],
    mesh: Mesh,
    tensors: Sequence[Tensor],
    specs: Sequence[Spec],
    result_spec: Spec,
) -> Tensor:
    return _map_shards(function, mesh, tuple(specs), result_spec, *tensors)


def exchange(x: Tensor, mesh: Mesh, collective: Exchange) -> Tensor:
    axes, lax, used = collective.axes, jax.lax, current_trace().exchanged_axes
    if used is not None:
        used.update(axes)
    if collective.kind == "axis_index":
        return lax.axis_index(axes)
    if used is None and (equal := tuple(n for n in axes if n not in _varying(x))):
        x = lax.pcast(x, equal, to="varying")
    if collective.kind == "all_gather":
        to = "invarying" if used is None else "varying"
        return lax.all_gather(x, axes, axis=collective.concat_dim, tiled=True, to=to)
    if collective.kind == "reduce_scatter":
        return lax.psum_scatter(x, axes, scatter_dimension=collective.split_dim, tiled=True)
    if collective.kind == "all_to_all":
        return lax.all_to_all(x, axes, collective.split_dim, collective.concat_dim, tiled=True)
    if collective.kind == "permute":
        collective = _in_mesh_order(mesh, collective)
        return lax.ppermute(x, collective.axes, collective.pairs)
    if collective.reduction == "sum":
        return lax.psum(x, axes)
    return _extreme(x, axes, collective.reduction)


def _in_mesh_order(mesh: Mesh, collective: Exchange) -> Exchange:
    """Renumbers a permutation's devices in the mesh's axis order, which JAX always uses."""
    axes = tuple(name for name in mesh.axis_names if name in collective.axes)
    devices = (mesh.holder(0, collective.axes, i) for i in range(mesh.count(axes)))
    index = [mesh.shard_index(device, axes) for device in devices]
    pairs = tuple((index[a], index[b]) for a, b in collective.pairs)
    return replace(collective, axes=axes, pairs=pairs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _extreme(x: Tensor, axes: Axes, reduction: str) -> Tensor:
    reduce = jax.lax.pmax if reduction == "max" else jax.lax.pmin
    return extremes.keeping_nan(lambda x: reduce(x, axes), reduction, x)


@_extreme.defjvp
def _extreme_jvp(axes: Axes, reduction: str, primals: Nested, tangents: Nested) -> Tensor:
    """Splits the gradient among devices that tie, as among the elements of one tensor."""
    result = _extreme(primals[0], axes, reduction)
    wins = (primals[0] == result).astype(result.dtype)
    return result, jax.lax.psum(tangents[0] * wins, axes) / jax.lax.psum(wins, axes)
