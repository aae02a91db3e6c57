"""Rewrites a differentiated step so that each data-parallel replica keeps its own gradients.

A weight's gradient is a sum over the batch, which XLA all-reduces where it is computed. Here that
sum is cut into one part for each replica, along a new first dimension, and the linear ops after it
are mapped over the parts. However a sum is cut, the parts add up to it, so a wrong guess of the
batch's dimension costs only traffic.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from keras_dist.backends.jax import arrays
from keras_dist.backends.jax.flops import Equation, Jaxpr, inner_jaxprs
from keras_dist.backends.jax.jaxprs import (
    BLOCK,
    CALLS,
    evaluate,
    simplified,
    value_of,
    variables_of,
)
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Function, Nested, Tensor

_LINEAR = """
    add add_any sub neg concatenate convert_element_type copy name reshape rev slice squeeze
    transpose broadcast_in_dim sharding_constraint
""".split()
_SUMS = "psum", "psum_invariant"


def unreduced(step: Function, mesh: Mesh, axes: Axes, rows: int, specs: object) -> Function:
    def run(*arguments: Nested) -> Nested:
        if not axes or not any(map(arrays.is_traced, jax.tree.leaves(arguments))):
            results = step(*arguments)
            lift = functools.partial(_in_first_part, mesh.count(axes))
            return results._replace(gradients=jax.tree.map(lift, results.gradients))
        closed, structure = simplified(step, arguments)
        places = jax.tree.unflatten(structure, range(structure.num_leaves)).gradients
        wanted, given = (
            tuple(jax.tree.leaves(places)),
            [*closed.consts, *jax.tree.leaves(arguments)],
        )
        whole, parts = _Rewriter(mesh, axes, rows).run(closed.jaxpr, wanted, given, {})
        return jax.tree.unflatten(structure, (dict(enumerate(whole)) | parts).values())

    return run


def by_replica(x: Tensor, mesh: Mesh, axes: Axes, spec: object) -> Tensor:
    return _in_first_part(mesh.count(axes), x)


def _in_first_part(count: int, x: Tensor) -> Tensor:
    is_first = jnp.arange(count).reshape(-1, *[1] * jnp.ndim(x)) == 0
    return x[None] if count == 1 else jnp.where(is_first, x, jnp.zeros_like(x))


class _Rewriter:
    def __init__(self, mesh: Mesh, axes: Axes, rows: int) -> None:
        self._mesh, self._axes, self._rows, self._count = mesh, axes, rows, mesh.count(axes)
        self._blocks: dict[object, Function] = {}

    def run(
        self, jaxpr: Jaxpr, wanted: Sequence[int], given: Sequence[Tensor], parts: dict[int, Tensor]
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Returns all results, and the `wanted` ones in parts. `parts` has some arguments so."""
        inputs, marked = [*jaxpr.constvars, *jaxpr.invars], self._marked(jaxpr, wanted)
        values = dict(zip(inputs, given, strict=True))
        cut = {inputs[place]: x for place, x in parts.items()}

        def parts_of(atom: Any) -> Tensor:
            is_cut = isinstance(atom, core.Var) and atom in cut
            return cut[atom] if is_cut else _in_first_part(self._count, value_of(atom, values))

        pending: list[Equation] = []
        for equation in jaxpr.eqns:
            if not (outputs := tuple(n for n, x in enumerate(equation.outvars) if x in marked)):
                pending.append(equation)
                continue
            is_call = self._inner(equation) is not None
            is_region = bool(self._final_sums(equation, outputs))
            evaluate(jaxpr, pending + [equation] * (not is_call and not is_region), values)
            pending, operands = [], [value_of(x, values) for x in equation.invars]
            terms = {n: parts_of(equation.invars[n]) for n in self._terms(equation, outputs)}
            if is_call or is_region:
                rewrite = self._call if is_call else self._region
                whole, own = rewrite(equation, outputs, operands, terms)
                values.update(zip(equation.outvars, whole, strict=True))
            elif equation.primitive.name == "optimization_barrier":
                own = terms
            else:
                own = self._op(equation, operands, terms)
            cut.update({equation.outvars[n]: x for n, x in own.items()})
        evaluate(jaxpr, pending, values)
        whole = [value_of(x, values) for x in jaxpr.outvars]
        return whole, {place: parts_of(jaxpr.outvars[place]) for place in wanted}

    def _marked(self, jaxpr: Jaxpr, wanted: Sequence[int]) -> set[core.Var]:
        """Returns the variables that those results are linear in."""
        marked = set(variables_of([jaxpr.outvars[place] for place in wanted]))
        for equation in reversed(jaxpr.eqns):
            if outputs := tuple(n for n, x in enumerate(equation.outvars) if x in marked):
                marked.update(
                    variables_of([equation.invars[n] for n in self._terms(equation, outputs)])
                )
        return marked

    @staticmethod
    def _inner(equation: Equation) -> Jaxpr | None:
        is_call = equation.primitive.name in CALLS and not equation.effects
        inner = next(inner_jaxprs(equation)) if is_call else None
        return None if inner is None or inner.constvars else inner

    def _terms(self, equation: Equation, outputs: Sequence[int]) -> Sequence[int]:
        """Returns the places of the operands whose parts give the parts of these outputs."""
        name, shapes = equation.primitive.name, [x.aval.shape for x in equation.invars]
        if (inner := self._inner(equation)) is not None:
            marked = self._marked(inner, outputs)
            return [n for n, x in enumerate(inner.invars) if x in marked]
        if name == "optimization_barrier":
            return outputs
        if not all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in equation.invars[:1]):
            return ()
        if name in ("mul", "div") and () in shapes:
            return [0] if shapes[1] == () else [1] * (name == "mul")
        if name == "reduce_sum":
            return [] if self._summed_dims(equation) else [0]
        if name == "sharding_constraint":
            used = jax.tree.leaves(tuple(getattr(equation.params["sharding"], "spec", self._axes)))
            return [0] * set(used).isdisjoint(self._axes)
        return range(len(shapes)) if name in _LINEAR else [0] * (name == "scatter-add")

    def _call(
        self, equation: Equation, outputs: Sequence[int], operands: list[Tensor], terms: Nested
    ) -> Nested:
        inner: Any = self._inner(equation)
        if equation.params.get("differentiated"):  # The barrier keeps the block from being saved.
            operands, terms = jax.lax.optimization_barrier((operands, terms))
        if equation.params.get("name") != BLOCK:
            return self.run(inner, outputs, operands, terms)

        def block(*given: Nested) -> Nested:
            return self.run(inner, outputs, *given)

        block.__name__ = BLOCK
        return self._blocks.setdefault((inner, outputs), jax.jit(block))(operands, terms)

    def _final_sums(self, equation: Equation, outputs: Sequence[int]) -> dict[int, Equation]:
        """Returns the `psum`s over the replicas that give these outputs of a `shard_map`."""
        if equation.primitive.name != "shard_map":
            return {}
        inner = equation.params["jaxpr"]
        sums = (x for x in inner.eqns if x.primitive.name in _SUMS and len(x.outvars) == 1)
        makers = {id(x.outvars[0]): x for x in sums if set(self._axes) <= set(x.params["axes"])}
        return {n: makers[id(inner.outvars[n])] for n in outputs if id(inner.outvars[n]) in makers}

    def _region(
        self, equation: Equation, outputs: Sequence[int], operands: list[Tensor], _: Nested
    ) -> Nested:
        """A `shard_map` ends a weight's gradient with a `psum`, which then skips the replicas."""
        params, inner = equation.params, equation.params["jaxpr"]
        sums = self._final_sums(equation, outputs)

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

    def _op(self, equation: Equation, operands: list[Tensor], terms: dict[int, Tensor]) -> Nested:
        primitive, axes = equation.primitive, [None] * len(operands)
        dims: Any = self._summed_dims(equation)
        if not dims and (not terms or primitive.name == "scatter-add"):
            return {}
        for place, dim in dims.items():
            x = operands[place]
            x = x.reshape(*x.shape[:dim], self._count, -1, *x.shape[dim + 1 :])
            operands[place], axes[place] = x, dim
        for place, x in terms.items():
            operands[place], axes[place] = x, 0  # type: ignore[call-overload]
        bind = functools.partial(primitive.bind, **equation.params)
        result = jax.vmap(bind, tuple(axes), spmd_axis_name=self._axes)(*operands)
        return {0: arrays.constrain(result, self._mesh, (self._axes, *[None] * (result.ndim - 1)))}

    def _summed_dims(self, equation: Equation) -> dict[int, int]:
        """Returns, by operand, the dimension that the op sums over and that looks like the rows."""
        name, params = equation.primitive.name, equation.params
        numbers, options = params.get("dimension_numbers"), list[dict[int, int]]()
        if name == "dot_general":
            options = [{0: a, 1: b} for a, b in sorted(zip(*numbers[0], strict=True))]
        elif name == "reduce_sum":
            options = [{0: dim} for dim in sorted(params["axes"])]
        elif name == "scatter-add" and equation.invars[1].aval.ndim > 1:
            is_plain = 0 not in numbers.update_window_dims and not numbers.operand_batching_dims
            options = [{1: 0, 2: 0}] * is_plain
        elif name == "conv_general_dilated" and params["feature_group_count"] == 1:
            is_plain = params["batch_group_count"] == 1 and self._count == len(self._mesh.devices)
            options = [{0: numbers.lhs_spec[1], 1: numbers.rhs_spec[1]}] * is_plain
        for option in options:
            place, dim = next(iter(option.items()))
            size = equation.invars[place].aval.shape[dim]
            is_by_device = name == "reduce_sum" and not dim  # As the fused loss's sums are.
            if size and size % (self._count if is_by_device else self._rows) == 0:
                return option
        return {}
