"""Runs one stage's code on all stages at once, and moves tensors into, along and out of them.

A lane is one stage of one data-parallel replica. Tensors get a sharded dimension of lanes.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import PartitionSpec

from keras_dist.backends.jax import arrays, shardings
from keras_dist.backends.jax.flops import Equation
from keras_dist.backends.jax.jaxprs import CALLS, WITH_RULES, interpret
from keras_dist.backends.pipelines import Cut
from keras_dist.core.spec import OpenSpec, Spec, parse_axes, replace, replicated, without
from keras_dist.core.types import Function, Shape, Tensor


class Layout(NamedTuple):
    working: Spec
    resting: Spec
    """While it is saved or sent, the devices of a tensor axis have a part of the features each."""


class Lanes:
    def __init__(self, cut: Cut) -> None:
        self.cut, self.mesh, self.inner = cut, cut.roles.mesh, cut.roles.in_stage()
        self.axes, self.replicas = self.inner.lanes, cut.replicas
        self.stages = self.mesh.count(cut.roles.stages)
        self.replica_of, self.stage_of = divmod(np.arange(self.replicas * self.stages), self.stages)

    def mapped(self, closed: core.ClosedJaxpr) -> Function:
        """Returns a jaxpr's function on all lanes. It must need no further differentiation."""

        def run(*given: Tensor) -> list[Tensor]:
            operands = [*closed.consts, *given]
            return interpret(closed.jaxpr, operands, CALLS + WITH_RULES, self._without_batching)

        return jax.vmap(run, spmd_axis_name=self.axes)

    def _without_batching(self, equation: Equation) -> Function | None:
        """A device has one lane, so its own code keeps its kernels, branches and loops."""
        params = equation.params
        if equation.primitive.name != "shard_map" or params["check_vma"]:
            return None

        def on_devices(has_lanes: Sequence[bool], adds_lanes: bool, *operands: Tensor) -> Any:
            def body(*shards: Tensor) -> list[Tensor]:
                own = (x[0] if has else x for x, has in zip(shards, has_lanes, strict=True))
                results = interpret(params["jaxpr"], list(own), (), self._sum_in_lane)
                return [jnp.expand_dims(x, 0) for x in results] if adds_lanes else results

            def spec(own: PartitionSpec, has: bool) -> PartitionSpec:
                # JAX shards what a region saves for its backward pass over every axis.
                kept = (without(parse_axes(axes), self.axes) for axes in own)
                return PartitionSpec(*[self.axes] * has, *kept)

            return jax.shard_map(
                body,
                mesh=params["mesh"],
                in_specs=tuple(map(spec, params["in_specs"], has_lanes)),
                out_specs=[spec(own, adds_lanes) for own in params["out_specs"]],
                check_vma=False,
            )(*operands)

        plain = functools.partial(on_devices, [False] * len(equation.invars), False)
        function = jax.custom_batching.custom_vmap(lambda *given: plain(*given))
        flags = [True] * len(equation.outvars)
        function.def_vmap(lambda _, has, *given: (on_devices(has, True, *given), flags))
        return function

    def _sum_in_lane(self, equation: Equation) -> Function | None:
        """JAX sums a region's gradients over the lanes too, which it takes for equal copies."""
        axes = equation.params["axes"] if equation.primitive.name == "psum" else ()
        if (own := without(axes, self.axes)) == axes:
            return None
        copies = self.mesh.count(without(axes, own))
        return lambda *given: [jax.lax.psum(x, own) * copies for x in given]

    def constrain(self, x: Tensor, spec: OpenSpec | None, leading: int = 0) -> Tensor:
        """Lays out a tensor that has `leading` dimensions before its lanes, and `spec` after."""
        spec = (None,) * (x.ndim - leading - 1) if spec is None else spec
        return arrays.constrain(x, self.mesh, (*replicated(leading), self.axes, *spec))

    def layout_of(self, like: Tensor, dim: int | None) -> Layout:
        """Returns the layouts of a microbatch's tensor, whose rows are along `dim`."""
        shape, spec = like.shape, replicated(like.ndim)
        if dim == 0 and (like.ndim != 2 or not is_float(like)):
            spec = self.inner.batch_spec(shape)
        elif dim is not None:
            spec = replace(spec, dim, self.inner.batch)
        if not is_float(like) or dim is None or dim == like.ndim - 1 or spec[-1]:
            return Layout(spec, spec)
        return Layout(
            spec, replace(spec, -1, self.mesh.dividing_axes(shape[-1], self.inner.features))
        )

    def shifted(self, x: Tensor, spec: Spec, by: int) -> Tensor:
        pairs = [(stage, (stage + by) % self.stages) for stage in range(self.stages)]
        send = functools.partial(jax.lax.ppermute, axis_name=self.axes[-1], perm=pairs)
        return self._on_shards(send, x, spec, spec)

    def to_rest(self, x: Tensor, layout: Layout) -> Tensor:
        """A mere constraint would spread into the block, and add all-gathers there."""
        if layout.working == layout.resting:
            return self.constrain(x, layout.resting)
        axes = layout.resting[-1]
        size = x.shape[-1] // self.mesh.count(axes)

        def own_part(x: Tensor) -> Tensor:
            return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axes) * size, size, -1)

        return self._on_shards(own_part, x, *layout)

    def to_work(self, x: Tensor, layout: Layout) -> Tensor:
        if layout.working == layout.resting:
            return self.constrain(x, layout.working)
        gather = functools.partial(
            jax.lax.all_gather, axis_name=layout.resting[-1], axis=x.ndim - 1, tiled=True
        )
        return self._on_shards(gather, x, *layout[::-1])

    def _on_shards(self, function: Function, x: Tensor, before: Spec, after: Spec) -> Tensor:
        taken, given = (
            PartitionSpec(self.axes, *self.mesh.fit(x.shape[1:], own)) for own in (before, after)
        )
        native = shardings.jax_mesh(self.mesh)
        return jax.shard_map(
            function, mesh=native, in_specs=taken, out_specs=given, check_vma=False
        )(x)

    def to_all_stages(self, x: Tensor) -> Tensor:
        """From (count, replicas, ...) to (count, lanes, ...)."""
        spread = jnp.broadcast_to(x[:, :, None], (*x.shape[:2], self.stages, *x.shape[2:]))
        return spread.reshape(len(x), -1, *x.shape[2:])

    def to_all_replicas(self, x: Tensor) -> Tensor:
        """From (count, stages, ...) to (count, lanes, ...)."""
        spread = jnp.broadcast_to(x[:, None], (len(x), self.replicas, *x.shape[1:]))
        return spread.reshape(len(x), -1, *x.shape[2:])

    def from_stage(self, x: Tensor, stage: int) -> Tensor:
        """From (count, lanes, ...) to (count, replicas, ...). XLA would all-gather for a slice."""
        x = where(self.stage_of == stage, x, jnp.zeros_like(x), leading=1)
        x = x.reshape(len(x), self.replicas, self.stages, *x.shape[2:])
        return x.any(2) if x.dtype == bool else jax.lax.reduce_sum(x, (2,))

    def split(self, x: Tensor, dim: int | None) -> Tensor:
        """Cuts a batch's tensor into (microbatches, replicas, ...).

        A microbatch takes every n-th row, so that no row leaves its replica or its FSDP shard.
        """
        cut = self.cut
        if dim is None or cut.size == cut.rows:
            return jnp.broadcast_to(x, (cut.microbatches, self.replicas, *x.shape))
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        x = self._laid_out(x, self._layouts(x, dim)).reshape(*before, cut.rows, -1, *after)
        if cut.padding:
            x = jnp.pad(x, [(0, cut.padding * (n == dim)) for n in range(x.ndim)], "edge")
        x = x.reshape(*before, self.replicas, cut.size, cut.microbatches, -1, *after)
        x = jnp.moveaxis(x, (dim + 2, dim), (0, 1))
        return x.reshape(*x.shape[:2], *before, -1, *after)

    def joined(self, x: Tensor, dim: int | None) -> Tensor:
        """Undoes `split`."""
        cut = self.cut
        if dim is None or cut.size == cut.rows:
            return x[0, 0]
        before, after = x.shape[2:][:dim], x.shape[2:][dim + 1 :]
        x = jnp.moveaxis(
            x.reshape(*x.shape[:2], *before, cut.size, -1, *after), (0, 1), (dim + 2, dim)
        )
        x = x.reshape(*before, cut.rows + cut.padding, -1, *after)
        x = jax.lax.slice_in_dim(x, 0, cut.rows, axis=dim).reshape(*before, -1, *after)
        return self._laid_out(x, self._layouts(x, dim)[::-1])

    def _layouts(self, x: Tensor, dim: int) -> list[Spec]:
        """Returns the steps from a batch's layout to the stages'. XLA needs them one by one."""
        working, resting = self.layout_of(x, dim)
        steps = (working, 0), (resting, 0), (resting, 1)
        axes = self.cut.roles.batch
        return [replace(spec, dim, axes[: len(axes) - fewer]) for spec, fewer in steps]

    def _laid_out(self, x: Tensor, specs: list[Spec]) -> Tensor:
        return functools.reduce(lambda own, spec: arrays.constrain(own, self.mesh, spec), specs, x)

    def places_in_batch(self, first_row: Tensor, size: int) -> Tensor:
        """Returns where the entries of a microbatch's dimension of rows lie in the whole batch."""
        each = size // self.cut.size
        row, within = divmod(jnp.arange(size), each)
        return (first_row + row * self.cut.microbatches) * each + within

    def dim_of_rows(self, whole: Shape, part: Shape) -> int | None:
        """Returns the one dimension that grows with the batch. Raises `LookupError` otherwise."""
        dims = [n for n, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b]
        cut = self.cut
        grows = all(
            whole[n] * cut.size == part[n] * cut.rows and not part[n] % cut.size for n in dims
        )
        if len(whole) != len(part) or len(dims) > 1 or not grows:
            raise LookupError(whole)
        return dims[0] if dims else None


def is_float(x: Tensor) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def where(flags: Tensor, x: Tensor, y: Tensor, leading: int = 0) -> Tensor:
    """Chooses lane by lane."""
    return jnp.where(jnp.reshape(flags, (-1, *[1] * (x.ndim - leading - 1))), x, y)
