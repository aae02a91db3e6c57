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

from keras_dist.backends.jax import extremes, shardings
from keras_dist.backends.protocol import Shard
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, used_axes


def _stacked(mesh: Mesh, varying: frozenset[str]) -> PartitionSpec:
    return PartitionSpec(tuple(name for name in mesh.axis_names if name in varying))


def _map(function: Any, mesh: Mesh, inputs: Any, outputs: Any, checked: bool = True) -> Any:
    native = shardings.jax_mesh(mesh)
    return jax.jit(
        jax.shard_map(function, mesh=native, in_specs=inputs, out_specs=outputs, check_vma=checked)
    )


def _varying(x: Any) -> frozenset[str]:
    kind: Any = jax.typeof(x)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


class JaxManual:
    def __init__(self) -> None:
        self._exchanged: set[str] | None = None
        """While JAX does not follow what varies, the axes that collectives have used."""

    def enter(self, x: Any, mesh: Mesh, spec: Spec) -> Shard:
        varying = frozenset(used_axes(spec))
        stack = _map(lambda x: x[None], mesh, PartitionSpec(*spec), _stacked(mesh, varying))
        return Shard(stack(x), varying, mesh.shard_shape(x.shape, spec), x.dtype)

    def leave(self, shard: Shard, mesh: Mesh, spec: Spec) -> Any:
        unstack = _map(lambda x: x[0], mesh, _stacked(mesh, shard.varying), PartitionSpec(*spec))
        return unstack(shard.value)

    def run(
        self,
        function: Callable[[list[Any], list[Any]], list[Any]],
        mesh: Mesh,
        shards: Sequence[Shard],
        shared: Sequence[Any],
    ) -> list[Shard]:
        specs = [_stacked(mesh, shard.varying) for shard in shards], PartitionSpec()
        arguments = [shard.value for shard in shards], list(shared)
        varying: list[frozenset[str]] = []

        def body(stacks: list[Any], whole: list[Any]) -> list[Any]:
            return [jnp.asarray(x)[None] for x in function([x[0] for x in stacks], whole)]

        def probe(*given: Any) -> None:
            """The results' layouts must be known before the real trace."""
            varying[:] = map(_varying, body(*given))

        checked = True
        try:
            _map(probe, mesh, specs, None).eval_shape(*arguments)
        except TypeError as error:
            if "varying" not in str(error):
                raise
            # JAX refuses a loop whose state starts equal on all devices and then differs.
            checked, self._exchanged = False, set()
        try:
            if self._exchanged is not None:
                _map(probe, mesh, specs, None, checked).eval_shape(*arguments)
                anywhere = frozenset(self._exchanged).union(*(shard.varying for shard in shards))
                varying[:] = [anywhere] * len(varying)
            outputs = [_stacked(mesh, axes) for axes in varying]
            stacks = _map(body, mesh, specs, outputs, checked)(*arguments)
        finally:
            self._exchanged = None
        return [Shard(x, own, x.shape[1:], x.dtype) for x, own in zip(stacks, varying, strict=True)]

    def exchange(self, x: Any, mesh: Mesh, how: Exchange) -> Any:
        axes, lax = how.axes, jax.lax
        if self._exchanged is not None:
            self._exchanged.update(axes)
        if how.kind == "axis_index":
            return lax.axis_index(axes)
        if self._exchanged is None and (equal := tuple(n for n in axes if n not in _varying(x))):
            x = lax.pcast(x, equal, to="varying")
        if how.kind == "all_gather":
            to = "invarying" if self._exchanged is None else "varying"
            return lax.all_gather(x, axes, axis=how.concat_dim, tiled=True, to=to)
        if how.kind == "reduce_scatter":
            return lax.psum_scatter(x, axes, scatter_dimension=how.split_dim, tiled=True)
        if how.kind == "all_to_all":
            return lax.all_to_all(x, axes, how.split_dim, how.concat_dim, tiled=True)
        if how.kind == "permute":
            how = _in_mesh_order(mesh, how)
            return lax.ppermute(x, how.axes, how.pairs)
        return lax.psum(x, axes) if how.reduction == "sum" else _extreme(x, axes, how.reduction)


def _in_mesh_order(mesh: Mesh, how: Exchange) -> Exchange:
    """JAX counts a permutation's devices in the mesh's order, whatever order the axes are in."""
    axes = tuple(name for name in mesh.axis_names if name in how.axes)
    index = [mesh.shard_index(mesh.holder(0, how.axes, i), axes) for i in range(mesh.count(axes))]
    return replace(how, axes=axes, pairs=tuple((index[a], index[b]) for a, b in how.pairs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _extreme(x: Any, axes: Axes, reduction: str) -> Any:
    reduce = jax.lax.pmax if reduction == "max" else jax.lax.pmin
    return extremes.keeping_nan(lambda x: reduce(x, axes), reduction, x)


@_extreme.defjvp
def _extreme_jvp(axes: Axes, reduction: str, primals: Any, tangents: Any) -> Any:
    """Devices that tie share the gradient, as the elements of one tensor do."""
    result = _extreme(primals[0], axes, reduction)
    wins = (primals[0] == result).astype(result.dtype)
    return result, jax.lax.psum(tangents[0] * wins, axes) / jax.lax.psum(wins, axes)
