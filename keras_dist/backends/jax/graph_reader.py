"""Reading a jaxpr into the planner's graph, with its calls, loops and branches."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.sharding import PartitionSpec

from keras_dist.backends.jax.flops import flops_of, inner_jaxprs, manual_specs
from keras_dist.backends.jax.jaxprs import scan_counts
from keras_dist.backends.jax.op_rules import rule_of
from keras_dist.core.graph import Graph, Op, Site, Value
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Rule, same_dims
from keras_dist.core.spec import OpenSpec, parse_axes

_CALLS = "jit closed_call core_call remat2 checkpoint custom_jvp_call custom_vjp_call".split()
OUTPUT_MARK = "keras_dist output "
LABEL = "keras_dist label "
_UNKNOWN_TRIPS = 8


def _label_of(equation: core.JaxprEqn) -> str | None:
    names = (getattr(scope, "name", "") for scope in equation.source_info.name_stack.stack[::-1])
    return next((name.removeprefix(LABEL) for name in names if name.startswith(LABEL)), None)


def outline(jaxpr: core.Jaxpr) -> Any:
    ops = []
    for equation in jaxpr.eqns:
        name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
        bodies = [] if name == "shard_map" else list(map(outline, inner_jaxprs(equation)))
        ops.append((name, [len(_shape(atom)) for atom in atoms], bodies))
    return ops


def _shape(var: Any) -> tuple[int, ...]:
    return tuple(getattr(var.aval, "shape", ()))


def value_like(var: Any) -> Value:
    return Value(_shape(var), getattr(getattr(var.aval, "dtype", None), "itemsize", 0))


def _spec(entries: Any, rank: int) -> Any:
    spec = tuple(None if e is PartitionSpec.UNCONSTRAINED else parse_axes(e) for e in entries)
    return spec + ((),) * (rank - len(spec))


def _transpose_result(product: Op, equation: core.JaxprEqn, site: Site) -> list[Value]:
    """Folds a transpose into its matmul, as XLA does unless a constraint separates them."""
    if product.rule is not None:
        dims = tuple(product.rule.outputs[0][dim] for dim in equation.params["permutation"])
        product.rule = dataclasses.replace(product.rule, outputs=(dims,))
    product.outputs, product.result_site = [value_like(equation.outvars[0])], site
    return product.outputs


class GraphReader:
    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self._graph, self._mesh = graph, mesh

    def read(
        self, jaxpr: core.Jaxpr, args: Sequence[Value], path: tuple[int, ...], runs: int
    ) -> list[Value]:
        values = dict(zip(jaxpr.invars[len(jaxpr.invars) - len(args) :], args, strict=True))

        def find(var: Any) -> Value:
            return (not isinstance(var, core.Literal) and values.get(var)) or value_like(var)

        operands = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
        uses, products = Counter(map(id, operands)), dict[int, Op]()
        for index, equation in enumerate(jaxpr.eqns):
            site, name = (*path, index), equation.primitive.name
            first = len(self._graph.ops)
            if name == "transpose" and id(equation.invars[0]) in products:
                results = _transpose_result(products[id(equation.invars[0])], equation, site)
            else:
                results = self._equation(equation, list(map(find, equation.invars)), site, runs)
            self._graph.label_from(first, _label_of(equation))
            if name == "dot_general" and uses[id(equation.outvars[0])] == 1:
                products[id(equation.outvars[0])] = self._graph.ops[-1]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(find, jaxpr.outvars))

    def _equation(
        self, equation: core.JaxprEqn, inputs: list[Value], site: Site, runs: int
    ) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        outputs = list(map(value_like, equation.outvars))
        inner = list(inner_jaxprs(equation))
        if name in _CALLS and len(inner[0].invars) == len(inputs):
            return self.read(inner[0], inputs, (*site, 0), runs)
        arity = len(inputs), len(outputs)
        if name == "scan" and (len(inner[0].invars), len(inner[0].outvars)) == arity:
            return self._scan(equation, inputs, outputs, (*site, 0), runs)
        if name == "while":
            index = [x is params["body_jaxpr"].jaxpr for x in inner].index(True)
            given = inputs[params["cond_nconsts"] :]
            fixed = params["body_nconsts"]
            runs *= _UNKNOWN_TRIPS
            return self._loop(inner[index], given[:fixed], given[fixed:], [], (*site, index), runs)
        if name == "cond":
            branches = [self.read(b, inputs[1:], (*site, i), runs) for i, b in enumerate(inner)]
            for output, *options in zip(outputs, *branches, strict=True):
                alike = same_dims(len(output.shape), len(options))
                self._graph.add(Op(name, "fused", alike, options, [output], runs=runs))
            return outputs
        if name == "optimization_barrier":
            return inputs
        kind, rule = rule_of(name, params, *([x.shape for x in side] for side in (inputs, outputs)))
        flops = flops_of(equation) if kind in ("product", "opaque") else 0
        op = Op(name, kind, rule, inputs, outputs, flops, runs, site=site)
        if name == "shard_map":
            pairs = zip(manual_specs(equation), inputs + outputs, strict=True)
            op.fixed = tuple(_spec(entries, len(value.shape)) for entries, value in pairs)
        elif name == "sharding_constraint" and hasattr(params["sharding"], "spec"):
            self._pin(op, _spec(params["sharding"].spec, len(outputs[0].shape)))
        elif name == "conv_general_dilated":
            for value, order in zip(inputs + outputs, params["dimension_numbers"], strict=True):
                self._graph.tiled[value.shape] = order[0], order[1]
        elif name == "name" and params["name"].startswith(OUTPUT_MARK):
            self._graph.outputs.append((params["name"].removeprefix(OUTPUT_MARK), outputs[0]))
        return self._graph.add(op)

    def _pin(self, op: Op, spec: OpenSpec) -> None:
        op.site = None
        if None in spec:
            op.pin = spec
        else:
            op.fixed = (self._graph.fit(self._mesh, op.outputs[0].shape, spec),) * 2  # type: ignore[arg-type]

    def _scan(
        self,
        equation: core.JaxprEqn,
        inputs: list[Value],
        outputs: list[Value],
        site: Site,
        runs: int,
    ) -> list[Value]:
        """Reads a scan. Its sliced inputs and stacked outputs have an extra leading dimension."""
        body, (constants, carried) = next(inner_jaxprs(equation)), scan_counts(equation)
        first_cut, trips = constants + carried, equation.params["length"]
        slices = []
        for value in inputs[first_cut:]:
            dims, piece = tuple(range(len(value.shape) - 1)), Value(value.shape[1:], value.itemsize)
            rule = Rule(((None, *dims),), (dims,))
            slices += self._graph.add(Op("scan", "view", rule, [value], [piece], runs=runs))
        fixed, state = inputs[:constants], inputs[constants:first_cut]
        results = self._loop(body, fixed, state, slices, site, runs * trips)
        for piece, stack in zip(results[carried:], outputs[carried:], strict=True):
            dims = tuple(range(len(piece.shape)))
            rule = Rule((dims,), ((None, *dims),))
            self._graph.add(Op("stack", "reduction", rule, [piece], [stack], runs=runs))
        return results[:carried] + outputs[carried:]

    def _loop(
        self,
        body: core.Jaxpr,
        fixed: list[Value],
        state: list[Value],
        slices: list[Value],
        site: Site,
        runs: int,
    ) -> list[Value]:
        state = [self._graph.add_choice("loop", value).outputs[0] for value in state]
        results = self.read(body, fixed + state + slices, site, runs)
        self._graph.returns += [(new, old, runs) for new, old in zip(results, state, strict=False)]
        return results
