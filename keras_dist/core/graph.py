"""The planner's graph of a traced step: ops with sharding rules, over tensors of known sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Rule, same_dims
from keras_dist.core.spec import OpenSpec, Spec, replicated

Site: TypeAlias = tuple[int, ...]
"""The position of an op in the backend's program, as a path through the enclosing ops."""

Kind: TypeAlias = Literal["source", "product", "reduction", "fused", "view", "opaque"]
"""An op's cost class.

A "product" is a matmul, a convolution, or a lookup or its gradient. The compiler merges a "fused"
op into its neighbours, and a "view" is free.
"""


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(eq=False, slots=True)
class Op:
    name: str
    kind: Kind
    rule: Rule | None
    inputs: list[Value]
    outputs: list[Value]
    flops: float = 0
    runs: int = 1
    """How often it runs in one step."""
    fixed: tuple[Spec, ...] | None = None
    """The only layouts that it accepts: its inputs', then its outputs'."""
    pin: OpenSpec | None = None
    """A layout that its first output must agree with."""
    site: Site | None = None
    result_site: Site | None = None
    """The site at which its result is complete, if not `site`."""
    label: str | None = None
    """The path of its layer, if the trace has one."""


@dataclass(eq=False)
class State:
    """Variables that share one layout: a weight, or its optimizer slots of one shape."""

    keys: list[str]
    op: Op
    is_slot: bool = False


@dataclass
class Graph:
    ops: list[Op] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    batch: list[Op] = field(default_factory=list)
    """For each batch tensor, the op that picks its layout after it has arrived."""
    returns: list[tuple[Value, Value, int]] = field(default_factory=list)
    """Updates: a value, the variable or loop state that it replaces, and how often."""
    outputs: list[tuple[str, Value]] = field(default_factory=list)
    """Layers' outputs, with the keys that layout rules match."""
    without_rule: dict[str, int] = field(default_factory=dict)
    tiled: dict[tuple[int, ...], tuple[int, int]] = field(default_factory=dict)
    """The two non-spatial dimensions of each convolution operand, by its shape."""

    def add(self, op: Op) -> list[Value]:
        if op.rule is None and op.fixed is None:
            op.fixed = tuple(replicated(len(value.shape)) for value in op.inputs + op.outputs)
            if any(math.prod(value.shape) > 2 for value in op.inputs + op.outputs):
                self.without_rule[op.name] = self.without_rule.get(op.name, 0) + 1
        self.ops.append(op)
        return op.outputs

    @cached_property
    def paddable(self) -> frozenset[int]:
        """The sizes that may be sharded unevenly: those of variables of rank 2 or more."""
        shapes = (state.op.outputs[0].shape for state in self.states)
        return frozenset(size for shape in shapes if len(shape) > 1 for size in shape)

    def fit(self, mesh: Mesh, shape: Sequence[int], spec: Spec) -> Spec:
        return mesh.fit(shape, spec, self.paddable)

    def label_from(self, first: int, label: str | None) -> None:
        """Labels the ops from index `first` on, except those that an inner layer has labelled."""
        for op in self.ops[first:] if label else ():
            op.label = op.label or label

    def add_source(self, name: str, values: list[Value], spec: Spec | None = None) -> Op:
        """Adds an op that yields same-shaped tensors in `spec`, or else in any one layout."""
        dims = tuple(range(len(values[0].shape)))
        fixed = None if spec is None else (spec,) * len(values)
        self.add(op := Op(name, "source", Rule((), (dims,) * len(values)), [], values, fixed=fixed))
        return op

    def add_choice(self, name: str, value: Value, runs: int = 1) -> Op:
        """Adds an identity op, at which the planner may give a tensor any layout."""
        copy = Value(value.shape, value.itemsize)
        self.add(op := Op(name, "source", same_dims(len(value.shape)), [value], [copy], runs=runs))
        return op

    def add_batch(self, value: Value, spec: Spec) -> Value:
        self.add_source("batch", [value], spec)
        self.batch.append(self.add_choice("input", value))
        return self.batch[-1].outputs[0]

    def sum_shared_products_once(self) -> None:
        """Adds one sum after each matmul with several users, so that not each pays to reduce it."""
        users = Counter(value for op in self.ops for value in set(op.inputs))
        ops, self.ops, summed = self.ops, [], dict[Value, Value]()
        for op in ops:
            op.inputs = [summed.get(value, value) for value in op.inputs]
            self.ops.append(op)
            if op.kind == "product" and users[result := op.outputs[0]] > 1:
                total = summed[result] = Value(result.shape, result.itemsize)
                rule, site = same_dims(len(result.shape)), op.result_site or op.site
                self.add(Op("sum", "view", rule, [result], [total], runs=op.runs, result_site=site))


class Variable(NamedTuple):
    key: str
    shape: tuple[int, ...]
    itemsize: int
    pinned: Spec | None
    weight: str | None = None
    """The key of an optimizer slot's weight."""
    source: object = None
    """The Keras variable."""


def add_variables(graph: Graph, variables: Sequence[Variable]) -> dict[str, Value]:
    groups: dict[Hashable, list[Variable]] = {}
    for each in variables:
        shared = (each.weight, each.shape, each.pinned) if each.weight else each.key
        groups.setdefault(shared, []).append(each)
    values = {each.key: Value(each.shape, each.itemsize) for each in variables}
    for group in groups.values():
        keys = [each.key for each in group]
        op = graph.add_source("variable", [values[key] for key in keys], group[0].pinned)
        graph.states.append(State(keys, op, is_slot=group[0].weight is not None))
    return values


class Constraints(NamedTuple):
    """An op's sharding constraints, as (operand index, layout) pairs to apply in order."""

    inputs: list[tuple[int, Spec]]
    outputs: list[tuple[int, Spec]]
