"""Rewrites a differentiated step so that each data-parallel replica keeps its own gradients.

A weight's gradient is a sum over the batch, which XLA all-reduces where it is computed. Here that
sum is cut into one part for each replica, along a new first dimension, and the linear ops after it
are mapped over the parts. However a sum is cut, the parts add up to it, so a wrong guess of the
batch's dimension costs only traffic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from keras_dist.backends.jax import arrays, shardings
from keras_dist.backends.jax.flops import Equation
from keras_dist.backends.jax.jaxprs import BLOCK, evaluate, scan_counts, simplified, value_of
from keras_dist.backends.jax.row_sums import Flow, RowSums
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, OpenSpec
from keras_dist.core.types import Function, Nested, Tensor

Parts: TypeAlias = dict[int, Tensor]
"""Some operands or results, by their places, each as a stack of the replicas' terms."""
Results: TypeAlias = tuple[list[Tensor], Parts]


class _Site(NamedTuple):
    """A call, a loop or a branch, and the places of the results that are wanted in parts."""

    equation: Equation
    bodies: list[Flow]
    outputs: tuple[int, ...]


def unreduced(
    step: Function, roles: AxisRoles, axes: Axes, specs: Callable[[], Sequence[OpenSpec | None]]
) -> Function:
    def rewritten(*arguments: Nested) -> tuple[Nested, Nested]:
        closed, structure = simplified(step, arguments)
        places = jax.tree.unflatten(structure, range(structure.num_leaves)).gradients
        wanted = (n for n, spec in zip(places, specs(), strict=True) if None not in (n, spec))
        state, batch = jax.tree.leaves(arguments[:-1]), jax.tree.leaves(arguments[-1])
        flow = RowSums(axes, len(batch[0])).of(
            closed.jaxpr, (None,) * len(state) + (0,) * len(batch)
        )
        whole, parts = _Rewriter(roles, axes).run(
            flow, tuple(wanted), [*closed.consts, *state, *batch], {}
        )
        return jax.tree.unflatten(structure, whole), list(map(parts.get, places))

    def run(*arguments: Nested) -> Nested:
        if axes and any(map(arrays.is_traced, jax.tree.leaves(arguments))):
            results, parts = rewritten(*arguments)
        else:
            parts = [None] * len((results := step(*arguments)).gradients)
        stacks = [
            by_replica(x, roles.mesh, () if spec is None else axes, spec)
            if own is None and x is not None
            else own
            for x, own, spec in zip(results.gradients, parts, specs(), strict=True)
        ]
        return results._replace(gradients=stacks)

    return run


def by_replica(x: Tensor, mesh: Mesh, axes: Axes, spec: object = None) -> Tensor:
    """The sum is finished, so the first replica takes all of it."""
    is_first = jnp.arange(mesh.count(axes)).reshape(-1, *[1] * jnp.ndim(x)) == 0
    return jnp.where(is_first, x, jnp.zeros_like(x)) if axes else jnp.asarray(x)[None]


class _Rewriter:
    def __init__(self, roles: AxisRoles, axes: Axes) -> None:
        self._mesh, self._axes, self._batch_axes = roles.mesh, axes, roles.batch
        self._blocks: dict[object, Function] = {}

    def run(
        self, flow: Flow, wanted: tuple[int, ...], given: Sequence[Tensor], parts: Parts
    ) -> Results:
        """Returns all results, and the `wanted` ones in parts. `parts` has some arguments so."""
        jaxpr, marked = flow.jaxpr, flow.marked(wanted)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        cut = {jaxpr.invars[place]: x for place, x in parts.items()}

        def parts_of(atom: Any) -> Tensor:
            if isinstance(atom, core.Var) and atom in cut:
                return cut[atom]
            return by_replica(value_of(atom, values), self._mesh, self._axes)

        pending: list[Equation] = []
        for place, equation in enumerate(jaxpr.eqns):
            if not (outputs := tuple(n for n, x in enumerate(equation.outvars) if x in marked)):
                pending.append(equation)
                continue
            name, has_body = equation.primitive.name, place in flow.bodies or place in flow.psums
            evaluate(jaxpr, pending + [equation] * (not has_body), values)
            pending, operands = [], [value_of(x, values) for x in equation.invars]
            terms = {n: parts_of(equation.invars[n]) for n in flow.terms(place, outputs)}
            if place in flow.psums:
                whole, own = self._region(equation, flow.psums[place], operands)
            elif has_body:
                rewrite = {"scan": self._scan, "cond": self._cond}.get(name, self._call)
                whole, own = rewrite(_Site(equation, flow.bodies[place], outputs), operands, terms)
            elif name == "optimization_barrier":
                own = terms
            else:
                own = self._op(equation, flow.cuts.get(place, {}), operands, terms)
            if has_body:
                values.update(zip(equation.outvars, whole, strict=True))
            cut.update({equation.outvars[n]: x for n, x in own.items()})
        evaluate(jaxpr, pending, values)
        whole = [value_of(x, values) for x in jaxpr.outvars]
        return whole, {place: parts_of(jaxpr.outvars[place]) for place in wanted}

    def _call(self, site: _Site, operands: list[Tensor], terms: Parts) -> Results:
        equation, (body,), outputs = site
        if equation.params.get("differentiated"):  # The barrier keeps the block from being saved.
            operands, terms = jax.lax.optimization_barrier((operands, terms))
        if equation.params.get("name") != BLOCK:
            return self.run(body, outputs, operands, terms)

        def block(*given: Nested) -> Results:
            return self.run(body, outputs, *given)

        block.__name__ = BLOCK
        return self._blocks.setdefault((body, outputs), jax.jit(block))(operands, terms)

    def _cond(self, site: _Site, operands: list[Tensor], terms: Parts) -> Results:
        branches = [functools.partial(self.run, body, site.outputs) for body in site.bodies]
        own = {place - 1: x for place, x in terms.items()}
        return jax.lax.switch(operands[0], branches, operands[1:], own)

    def _scan(self, site: _Site, operands: list[Tensor], terms: Parts) -> Results:
        """The loop carries the parts beside the whole sums, which nothing reads any more."""
        equation, (body,), outputs = site
        fixed, carried = scan_counts(equation)

        def step(state: Results, slices: list[Tensor]) -> tuple[Results, Results]:
            given = [*operands[:fixed], *state[0], *slices]
            whole, parts = self.run(body, outputs, given, state[1])
            sums = {place: self._laid_out(parts.pop(place - fixed)) for place in terms}
            return (whole[:carried], sums), (whole[carried:], parts)

        start = operands[fixed : fixed + carried], {n: self._laid_out(x) for n, x in terms.items()}
        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        last, stacks = jax.lax.scan(step, start, operands[fixed + carried :], **options)
        parts = {place - fixed: x for place, x in last[1].items()}
        return [*last[0], *stacks[0]], parts | {n: x.swapaxes(0, 1) for n, x in stacks[1].items()}

    def _region(
        self, equation: Equation, sums: dict[int, Equation], operands: list[Tensor]
    ) -> Results:
        """A `shard_map` ends a weight's gradient with a `psum`, which then skips the replicas."""
        params, inner = equation.params, equation.params["jaxpr"]

        def body(*given: Tensor) -> Nested:
            values, parts = dict(zip(inner.invars, given, strict=True)), {}
            evaluate(inner, inner.eqns, values)
            for place, total in sums.items():
                others = tuple(name for name in total.params["axes"] if name not in self._axes)
                parts[place] = jax.lax.psum(value_of(total.invars[0], values), others)[None]
            return tuple(value_of(x, values) for x in inner.outvars), parts

        specs = tuple(params["out_specs"])
        own = specs, {place: jax.P(self._axes, *specs[place]) for place in sums}
        settings = {"mesh": params["mesh"], "check_vma": params["check_vma"]}
        return jax.shard_map(body, in_specs=params["in_specs"], out_specs=own, **settings)(
            *operands
        )

    def _op(
        self, equation: Equation, dims: dict[int, int], operands: list[Tensor], terms: Parts
    ) -> Parts:
        """Maps an op over the replicas: over their `terms`, and over their rows along `dims`."""
        primitive, params, count = equation.primitive, equation.params, self._mesh.count(self._axes)
        if primitive.name == "scatter-add":  # Its padding repeats the first index.
            params = params | {"unique_indices": False, "indices_are_sorted": False}
        bind = functools.partial(primitive.bind, **params)
        rows = {place: self._padded(operands[place], dim) for place, dim in dims.items()}
        if primitive.name == "conv_general_dilated":
            return {0: self._on_replicas(bind, list(rows.values()), list(dims.values()))}
        for place, dim in dims.items():
            shape = rows[place].shape
            each = shape[dim] // count
            rows[place] = rows[place].reshape(*shape[:dim], count, each, *shape[dim + 1 :])
        given = dict(enumerate(operands)) | rows | terms
        mapped = tuple(0 if place in terms else dims.get(place) for place in given)
        results = jax.vmap(bind, mapped, spmd_axis_name=self._axes)(*given.values())
        return dict(enumerate(map(self._laid_out, jax.tree.leaves(results))))

    def _padded(self, x: Tensor, dim: int) -> Tensor:
        """Adds zeros where XLA pads uneven shards, so that no row leaves its device."""
        if not (missing := -x.shape[dim] % self._mesh.count(self._batch_axes)):
            return x
        spec = tuple(self._batch_axes if n == dim else None for n in range(x.ndim))
        widths = [(0, missing * (n == dim)) for n in range(x.ndim)]
        padded = jnp.pad(arrays.constrain(x, self._mesh, spec), widths)
        return arrays.constrain(padded, self._mesh, spec)

    def _on_replicas(self, function: Function, operands: list[Tensor], dims: list[int]) -> Tensor:
        """`vmap` would make a grouped convolution, for which XLA all-gathers the rows."""
        return jax.shard_map(
            lambda *given: function(*given)[None],
            mesh=shardings.jax_mesh(self._mesh),
            in_specs=tuple(jax.P(*[None] * dim, self._axes) for dim in dims),
            out_specs=jax.P(self._axes),
            axis_names=set(self._axes),
            check_vma=False,
        )(*operands)

    def _laid_out(self, parts: Tensor) -> Tensor:
        return arrays.constrain(parts, self._mesh, (self._axes, *[None] * (parts.ndim - 1)))
