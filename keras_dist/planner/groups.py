"""Groups a graph's ops, so that the solver has few decisions to make.

A decision picks one sharding strategy for a group. A cheap op joins its largest input's group.
Equal groups with equal neighbours, as in repeated layers, share one decision.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_dist.core.graph import Graph, Op, Value
from keras_dist.core.resharding import PARTIAL, REPLICATED_AXIS
from keras_dist.planner.strategies import Enumerator, Strategies

FEW_GROUPS = 120
"""The most groups for which each gets its own decision."""
_NEIGHBOURHOOD = 2


@dataclass(eq=False)
class Options:
    """An op's layouts under each of its group's strategies. Equal ops share one instance."""

    layouts: list[np.ndarray]
    shares: np.ndarray
    summed: list[np.ndarray]
    """Each output's layouts before the op reduces its partial results."""


@dataclass(eq=False, slots=True)
class Group:
    leader: Op
    size: int
    members: list[Any] = field(default_factory=list)
    decision: int = -1


@dataclass(eq=False, slots=True)
class Flow:
    """A planned tensor: the group that makes it, and its layout under each strategy."""

    group: Group
    layouts: np.ndarray
    elements: int
    """Its distinct elements: fewer than its shape has, if it broadcasts smaller tensors."""
    order: int
    may_be_partial: bool
    from_slot: bool
    from_variables: bool


class Grouping:
    def __init__(self, graph: Graph, enumerator: Enumerator) -> None:
        self.groups: list[Group] = []
        self.placed: dict[Op, tuple[Group, Options]] = {}
        self.flows: dict[Value, Flow] = {}
        """The planned tensors. Scalars, and what is made of them and constants, are left out."""
        self.considered = 0
        self.pruned: Counter[str] = Counter()
        self._enumerator = enumerator
        self._options: dict[Hashable, Options] = {}
        self._states = {state.op: state for state in graph.states}
        uses: Counter[Strategies] = Counter()
        for op in graph.ops:
            if strategies := self._place(op):
                uses[strategies] += 1
        for strategies, count in uses.items():
            self.pruned.update({why: n * count for why, n in strategies.pruned.items()})
            self.considered += count * (len(strategies.shares) + strategies.pruned.total())
        self.decisions = self._share_decisions(graph)

    def _place(self, op: Op) -> Strategies | None:
        flows = {i: self.flows[value] for i, value in enumerate(op.inputs) if value in self.flows}
        is_cheap = op.kind in ("fused", "view", "reduction")
        is_tiny = all(math.prod(value.shape) <= 2 for value in op.outputs)
        if not flows and (is_tiny or (is_cheap and op.fixed is None)):
            return None
        terms = [flow.may_be_partial for flow in flows.values()]
        passes = bool(op.rule and op.rule.linear) and len(terms) == len(op.inputs) and all(terms)
        strategies = self._enumerator.of(op, passes)
        followed = None
        if is_cheap and op.fixed is None and (not any(terms) or (passes and len(terms) == 1)):
            followed = max(
                flows, key=lambda i: (flows[i].elements, flows[i].from_slot, flows[i].order)
            )
        if followed is None:
            group = Group(op, len(strategies.shares))
            self.groups.append(group)
        else:
            group = flows[followed].group
        source = None if followed is None else flows[followed].layouts
        defers = passes or op.kind == "product"
        options = self._options_for(strategies, len(op.inputs), followed, source, defers)
        group.members.append(options)
        self.placed[op] = group, options
        state = self._states.get(op)
        for value, layouts in zip(op.outputs, options.layouts[len(op.inputs) :], strict=True):
            elements = math.prod(value.shape)
            if elements > 2:
                self.flows[value] = Flow(
                    group,
                    layouts,
                    elements if followed is None else _distinct_elements(op, flows, elements),
                    len(self.placed),
                    defers,
                    state.is_slot if state else followed is not None and flows[followed].from_slot,
                    bool(state or (flows and all(f.from_variables for f in flows.values()))),
                )
        return strategies

    def _options_for(
        self,
        strategies: Strategies,
        inputs: int,
        followed: int | None,
        source: np.ndarray | None,
        defers: bool,
    ) -> Options:
        arriving = None if source is None else (source.shape, source.tobytes())
        key = (strategies, inputs, defers, followed, arriving)
        if key not in self._options:
            chosen: Any = slice(None)
            if source is not None and followed is not None:
                chosen = _nearest(strategies, followed, source)
            layouts = [table[chosen] for table in strategies.layouts]
            summed, whole = layouts[inputs:], np.int8(REPLICATED_AXIS)
            if not defers:
                layouts[inputs:] = [np.where(x == PARTIAL, whole, x) for x in summed]
            self._options[key] = Options(layouts, strategies.shares[chosen], summed)
        return self._options[key]

    def _share_decisions(self, graph: Graph) -> list[Group]:
        """Numbers the decisions, and returns the first group of each."""
        colours = _numbered([(group.leader.name, *group.members) for group in self.groups])
        if len(self.groups) <= FEW_GROUPS:
            colours = list(range(len(self.groups)))
        index = {group: i for i, group in enumerate(self.groups)}
        links: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        edges: list[Any] = [
            (x, *self.placed[op], i) for op in self.placed for i, x in enumerate(op.inputs)
        ]
        edges += [
            (x, self.flows[to].group, None, 0) for x, to, _ in graph.returns if to in self.flows
        ]
        for value, group, options, position in edges:
            if value in self.flows and self.flows[value].group is not group:
                source, target = index[self.flows[value].group], index[group]
                links[source].append((target, (options, position, "out")))
                links[target].append((source, (options, position, "in")))
        for _ in range(_NEIGHBOURHOOD):
            around = [frozenset((colours[n], how) for n, how in links[i]) for i in index.values()]
            colours = _numbered(list(zip(colours, around, strict=True)))
        firsts: dict[int, Group] = {}
        for group, colour in zip(self.groups, colours, strict=True):
            group.decision = colour
            firsts.setdefault(colour, group)
        return list(firsts.values())


def _distinct_elements(op: Op, flows: dict[int, Flow], elements: int) -> int:
    if op.name in ("concatenate", "stack", "pad", "ConcatV2", "Pack", "Pad"):
        return elements
    return min(elements, max(flow.elements for flow in flows.values()))


def _nearest(strategies: Strategies, operand: int, arriving: np.ndarray) -> np.ndarray:
    """Returns, for each arriving layout, the strategy that changes it least."""
    taken = strategies.layouts[operand][None]
    differs = taken != arriving[:, None]
    changes = (differs * np.where(taken == REPLICATED_AXIS, 2, 3)).sum(-1)
    return np.argmin(changes * (strategies.shares.max() + 1) + strategies.shares, 1)


def _numbered(items: list[Any]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]
