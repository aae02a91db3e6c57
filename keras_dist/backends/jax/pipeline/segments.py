"""A block and the ops that follow it, as traced for the whole batch and for one microbatch."""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from keras_dist.backends.jax.flops import Equation, Jaxpr, all_equations, inner_jaxprs, manual_specs
from keras_dist.backends.jax.jaxprs import (
    CALLS,
    WITH_RULES,
    Fingerprints,
    behind,
    interpret,
    part_of,
    variables_of,
)
from keras_dist.backends.jax.pipeline import draws
from keras_dist.backends.jax.pipeline.lanes import Lanes, is_float
from keras_dist.backends.jax.pipeline.mixing import differ_in_numbers, mixing_ops
from keras_dist.backends.pipelines import BlockWeight
from keras_dist.core.errors import NoPipelineError
from keras_dist.core.spec import parse_axes, without
from keras_dist.core.types import Function, Tensor

_COMBINERS: dict[str, Function] = {
    "reduce_sum": jnp.sum,
    "dot_general": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}
"""How the microbatches' results of a reduction over rows give the whole batch's."""


class CannotCarryError(NoPipelineError):
    def __init__(self, name: str, fault: str) -> None:
        super().__init__(
            f"The block {name!r} cannot run in a pipeline: {fault}. A stage passes on only tensors "
            "with rows for each example, and only to the next block. Change the block, or give the "
            "axis to batch_dim_name instead of pipeline_axis."
        )


class Program(NamedTuple):
    jaxpr: Jaxpr
    weights: dict[core.Var, BlockWeight]
    constants: dict[core.Var, Tensor]


class Tap(NamedTuple):
    """A value inside a segment that leaves the pipeline, for a loss or another side result."""

    place: int
    """Its position in `Code.variables`."""
    whole: Any
    """Its variable in the whole batch's trace."""
    combine: Function | None
    """None if the microbatches' rows are to be joined."""


class Code:
    """The ops of a segment in both traces, with their calls inlined."""

    def __init__(
        self, name: str, whole: Jaxpr, part: Jaxpr, dims: Sequence[int | None], lanes: Lanes
    ) -> None:
        """`dims` has the dimension of rows of each of the whole batch's inputs."""
        self._name, self._lanes = name, lanes
        self.whole, self.part = self._flat(whole), self._flat(part)
        self._mixed, self._unclear = mixing_ops(self.whole.jaxpr, dims)
        jaxpr, literals = self.part.jaxpr, list[tuple[core.Var, Tensor]]()

        def named(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                literals.append((atom := core.Var((old := atom).aval), old.val))
            return atom

        # Blocks that differ only in numbers, such as a rate of dropout, are then of one kind.
        equations = [e.replace(invars=list(map(named, e.invars))) for e in jaxpr.eqns]
        inputs = [*jaxpr.invars, *jaxpr.constvars, *(var for var, _ in literals)]
        self.open = part_of(jaxpr, equations).replace(invars=inputs, outvars=jaxpr.outvars)
        self.constants = [*self.part.consts, *(value for _, value in literals)]
        self.variables: list[Any] = [*inputs, *(x for e in equations for x in e.outvars)]
        self._places = {var: place for place, var in enumerate(self.variables)}
        both = self.whole.jaxpr.eqns + jaxpr.eqns
        self._makers = {x: equation for equation in both for x in equation.outvars}

    def _flat(self, jaxpr: Jaxpr) -> core.ClosedJaxpr:
        def run(*given: Tensor) -> list[Tensor]:
            return interpret(jaxpr, given, CALLS, lambda _: None)

        return jax.make_jaxpr(run)(*(x.aval for x in jaxpr.invars))

    @functools.cached_property
    def reads(self) -> dict[core.Var, int]:
        """For each variable of the whole batch's trace, a bit for each operand that it reads."""
        jaxpr = self.whole.jaxpr
        found = dict.fromkeys(jaxpr.constvars, 0) | {x: 1 << n for n, x in enumerate(jaxpr.invars)}
        for equation in jaxpr.eqns:
            bits = functools.reduce(int.__or__, map(found.get, variables_of(equation.invars)), 0)  # type: ignore[arg-type]
            found.update(dict.fromkeys(equation.outvars, bits))
        return found

    def is_late(self, atom: Any, operands: int) -> bool:
        """Whether a value needs one of those operands, and so has to come out of the pipeline."""
        return not isinstance(atom, core.Literal) and bool(self.reads[atom] & operands)

    def dim_of_rows(self, whole: Tensor, part: Tensor) -> int | None:
        try:
            return self._lanes.dim_of_rows(whole.shape, part.shape)
        except LookupError:
            fault = f"it uses a tensor of shape {whole.shape}, which lacks a row for each example"
            raise CannotCarryError(self._name, fault) from None

    def taps(self, output: int, late: int, carried: Sequence[int]) -> list[Tap]:
        """Returns the values from which the whole batch's trace can compute an output.

        So a loss is the whole batch's, even if it is no mean of the microbatches' losses.
        """
        whole, part, cut = self.whole.jaxpr, self.part.jaxpr, self._lanes.cut
        ends = variables_of([whole.outvars[n] for n in carried])
        main = {x for e in behind(whole.eqns, ends) for x in e.outvars}
        pending, found, seen = [(whole.outvars[output], part.outvars[output])], [], set()
        while pending:
            big, small = pending.pop()
            if not self.is_late(big, late) or big in seen:
                continue
            seen.add(big)
            has_rows, makers = big.aval.shape != small.aval.shape, self._makers_of(big, small)
            if cut.size == cut.rows or (has_rows and self._is_rowwise([(big, small)], main)):
                found.append(Tap(self._places[small], big, None))
            elif makers is None:
                fault = f"its result of shape {whole.outvars[output].aval.shape} mixes the rows"
                raise CannotCarryError(self._name, fault)
            else:
                operands = list(zip(makers[0].invars, makers[1].invars, strict=True))
                if _reduces_rows(*makers) and not cut.padding and self._is_rowwise(operands, main):
                    found.append(
                        Tap(self._places[small], big, _COMBINERS[makers[0].primitive.name])
                    )
                else:
                    pending += operands
        return found

    def _makers_of(self, big: Any, small: Any) -> tuple[Equation, Equation] | None:
        first, second = (
            None if isinstance(x, core.Literal) else self._makers.get(x) for x in (big, small)
        )
        if first is None or second is None or first.primitive is not second.primitive:
            return None
        return (first, second) if len(first.invars) == len(second.invars) else None

    def _is_rowwise(self, pairs: list[tuple[Any, Any]], main: Collection[Any]) -> bool:
        """Whether these values of a microbatch need neither other rows nor the batch's size."""
        pending, seen = list(pairs), set()
        while pending:
            big, small = pending.pop()
            if isinstance(big, core.Literal) and isinstance(small, core.Literal):
                if np.asarray(big.val).tobytes() != np.asarray(small.val).tobytes():
                    return False
            elif (makers := self._makers_of(big, small)) and big not in main and big not in seen:
                seen.add(big)
                dim = makers[0].params["dimension"] if makers[0].primitive.name == "iota" else None
                counts_rows = dim is not None and big.aval.shape[dim] != small.aval.shape[dim]
                if (
                    counts_rows
                    or _loses_rows(*makers)
                    or big in self._mixed
                    or big in self._unclear
                ):
                    return False
                pending += zip(makers[0].invars, makers[1].invars, strict=True)
        return True

    def mixes_rows(self, carried: Sequence[int]) -> bool:
        jaxprs = self.whole.jaxpr, self.part.jaxpr
        whole, part = (behind(x.eqns, [x.outvars[n] for n in carried]) for x in jaxprs)
        is_mixed = any(x in self._mixed for equation in whole for x in equation.outvars)
        return is_mixed or differ_in_numbers(whole, part)

    def function(self, results: Sequence[Any]) -> tuple[Function, Jaxpr]:
        """Returns a function of the first row's number and the inputs, and the ops that it runs."""
        equations = behind(self.open.eqns, results)
        used = set(variables_of([*results, *(x for e in equations for x in e.invars)]))
        inputs = [x for x in self.open.invars if x in used]
        jaxpr = self.open.replace(invars=inputs, eqns=equations, outvars=list(results))
        self._check_regions(jaxpr, in_control_flow=False)
        if (pairs := draws.with_rows(self.whole.jaxpr, self.open)) is None:
            raise CannotCarryError(
                self._name, "it draws random numbers in a loop, a branch or a region"
            )

        def run(first_row: Tensor, *given: Tensor) -> list[Tensor]:
            def stand_in(equation: Equation) -> Function | None:
                if equation.primitive.name == "sharding_constraint":
                    return functools.partial(self._constrained, equation.params["sharding"])
                if id(equation) not in pairs:
                    return None
                whole = pairs[id(equation)]
                dim: Any = self.dim_of_rows(whole.outvars[0].aval, equation.outvars[0].aval)
                rows = self._lanes.places_in_batch(first_row, equation.outvars[0].aval.shape[dim])
                return functools.partial(draws.of_rows, whole, dim, rows)

            return interpret(jaxpr, given, (), stand_in)

        return run, jaxpr

    def _check_regions(self, jaxpr: Jaxpr, in_control_flow: bool) -> None:
        for equation in jaxpr.eqns:
            if (name := equation.primitive.name) != "shard_map":
                for inner in inner_jaxprs(equation):
                    self._check_regions(inner, in_control_flow or name not in CALLS + WITH_RULES)
                continue
            axes = set(jax.tree.leaves(list(map(tuple, manual_specs(equation)))))
            axes.update(x for e in all_equations(equation.params["jaxpr"]) for x in _axes_of(e))
            if named := axes.intersection(self._lanes.axes):
                raise CannotCarryError(
                    self._name, f"its manual region uses the axis {min(named)!r}"
                )
            if in_control_flow and not equation.params["check_vma"]:
                raise CannotCarryError(
                    self._name, "it has attention or experts in a loop or a branch"
                )

    def _constrained(self, layout: NamedSharding, x: Tensor) -> list[Tensor]:
        """A user's rule may name the pipeline's axes, which a stage does not have."""
        spec = (
            axes
            if axes is PartitionSpec.UNCONSTRAINED
            else without(parse_axes(axes), self._lanes.axes)
            for axes in layout.spec
        )
        return [
            jax.lax.with_sharding_constraint(x, NamedSharding(layout.mesh, PartitionSpec(*spec)))
        ]


def _axes_of(equation: Equation) -> list[object]:
    return jax.tree.leaves([equation.params.get(name) for name in ("axes", "axis_name")])


def _shapes(atoms: Sequence[Any]) -> list[tuple[int, ...]]:
    return [x.aval.shape for x in atoms]


def _first_difference(whole: Sequence[int], part: Sequence[int]) -> int | None:
    return next((n for n, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b), None)


def _loses_rows(whole: Equation, part: Equation) -> bool:
    return _shapes(whole.outvars) == _shapes(part.outvars) and _shapes(whole.invars) != _shapes(
        part.invars
    )


def _reduces_rows(whole: Equation, part: Equation) -> bool:
    return whole.primitive.name in _COMBINERS and _loses_rows(whole, part)


@dataclass(eq=False)
class Segment:
    name: str
    equations: list[Equation]
    """The block's call and the ops on the way to the next block, in the whole batch's trace."""
    code: Code
    kind: Hashable
    inputs: list[Any]
    outputs: list[Any]
    operands: list[Any]
    """For each input of `code.open`, the whole batch's variable or else a constant's value."""


class Segments:
    """Makes segments, and gives those that compute the same for a microbatch the same kind."""

    def __init__(self, whole: Program, part: Program, lanes: Lanes) -> None:
        self._whole, self._part, self._lanes = whole, part, lanes
        self._exact, self._by_values = Fingerprints(), Fingerprints(ignores_rules=True)
        self._known: dict[Hashable, tuple[Code, Hashable]] = {}

    def make(self, name: str, equations: list[Equation], twins: list[Equation]) -> Segment:
        whole, part = part_of(self._whole.jaxpr, equations), part_of(self._part.jaxpr, twins)
        own, others = (
            [x for x in jaxpr.invars if x not in program.weights and x not in program.constants]
            for jaxpr, program in ((part, self._part), (whole, self._whole))
        )
        dtypes = (
            [x.aval.dtype for x in side] for side in (own + part.outvars, others + whole.outvars)
        )
        if next(dtypes) != next(dtypes):
            raise CannotCarryError(name, "it reads or returns other tensors for fewer rows")
        by_key = {self._whole.weights[x].key: x for x in whole.invars if x in self._whole.weights}
        found = dict(zip(own, others, strict=True))
        found |= {
            x: by_key[self._part.weights[x].key] for x in part.invars if x in self._part.weights
        }
        key = self._exact.of(whole), self._exact.of(part)
        if key not in self._known:
            twins_of = dict(zip(others, own, strict=True))
            dims = [
                _first_difference(x.aval.shape, twins_of.get(x, x).aval.shape) for x in whole.invars
            ]
            code = Code(name, whole, part, dims, self._lanes)
            self._known[key] = code, self._kind_of(code.open)
        code, kind = self._known[key]
        operands = [found[x] if x in found else self._part.constants[x] for x in part.invars]
        return Segment(
            name, equations, code, kind, whole.invars, whole.outvars, operands + code.constants
        )

    def _kind_of(self, jaxpr: Jaxpr) -> Hashable:
        """Each trace has new objects for rules of gradients, so these are compared by their ops."""
        if not any(e.primitive.name in WITH_RULES for e in all_equations(jaxpr)):
            return self._exact.of(jaxpr)

        def gradients(floats: dict[int, Tensor], others: dict[int, Tensor]) -> Any:
            def run(own: dict[int, Tensor]) -> list[Tensor]:
                given = [x for _, x in sorted((own | others).items())]
                return [
                    x for x in jax.core.eval_jaxpr(jaxpr, (), *given) if is_float(jax.typeof(x))
                ]

            results, pull = jax.vjp(run, floats)
            return pull(results)

        avals = dict(enumerate(x.aval for x in jaxpr.invars))
        floats = {n: x for n, x in avals.items() if is_float(x)}
        try:
            closed = jax.make_jaxpr(gradients)(floats, {n: avals[n] for n in avals.keys() - floats})
        except (ValueError, NotImplementedError):  # It has no gradient, so only its values count.
            return self._by_values.of(jaxpr), None
        constants = tuple(np.asarray(x).tobytes() for x in closed.consts)
        return self._by_values.of(jaxpr), self._by_values.of(closed.jaxpr), constants
