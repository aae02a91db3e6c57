"""The planner's optimization problem: each strategy's cost, and the resharding between them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_dist.core.chips import is_tpu
from keras_dist.core.graph import Graph, Op, Value
from keras_dist.core.spec import Spec, replicated
from keras_dist.planner.costs import Network
from keras_dist.planner.groups import Group, Grouping
from keras_dist.planner.memory import Fusion, Storage
from keras_dist.planner.relaxation import Link
from keras_dist.planner.solver import Costs
from keras_dist.planner.strategies import Enumerator

SHARDING_SECONDS = 5e-6
"""A penalty for sharding a variable, so that a tie leaves it replicated."""


class Edge(NamedTuple):
    source: int
    have: np.ndarray
    target: int
    want: np.ndarray
    nbytes: int
    from_variables: bool
    shape: tuple[int, ...]
    flops: float
    """The FLOPs that the transfer overlaps: of the matmul with this weight or gradient."""


class Problem:
    def __init__(self, graph: Graph, enumerator: Enumerator, network: Network) -> None:
        self.graph, self.enumerator, self.network = graph, enumerator, network
        self.grouping = Grouping(graph, enumerator)
        self._storage = Storage(enumerator, graph.tiled if is_tpu(network.hardware) else {})
        fusion = Fusion(graph, self.grouping, self._storage)
        own = [np.zeros(group.size) for group in self.grouping.decisions]
        work: Counter[tuple] = Counter()
        examples = {}
        for op, (group, options) in self.grouping.placed.items():
            moved = fusion.bytes_touched(op)
            key = (group.decision, options, op.flops, moved, op.name == "variable")
            work[key] += op.runs
            examples[key] = op
        self._sums: list[tuple[int, int, int, np.ndarray, np.ndarray]] = []
        """The reductions of partial results that ops do on their own outputs."""
        for key, runs in work.items():
            own[key[0]] += runs * self._seconds(op := examples[key], key[3])
            results = key[1].layouts[len(op.inputs) :]
            for value, have, want in zip(op.outputs, key[1].summed, results, strict=True):
                if (have != want).any():
                    own[key[0]] += runs * np.diagonal(network.seconds(value.nbytes, have, want))
                    self._sums.append((key[0], runs, value.nbytes, have, want))
        self._edges = self._distinct_edges(fusion.awaited())
        busy = self._seconds_per_flop(own)
        self.transfers: list[tuple[Edge, np.ndarray]] = []
        """The edges between decisions, with their seconds by pair of strategies."""
        links: dict[tuple[int, int], Any] = defaultdict(int)
        for edge, runs in self._edges:
            table = runs * self._edge_seconds(edge, busy)
            if edge.source == edge.target:
                own[edge.source] += np.diagonal(table)
                continue
            ends = min(edge.source, edge.target), max(edge.source, edge.target)
            links[ends] = links[ends] + (table if edge.source < edge.target else table.T)
            self.transfers.append((edge, table))
        self.costs = Costs(own, [Link(*ends, x) for ends, x in links.items()], fusion.memory())

    def _seconds(self, op: Op, touched: Sequence[float]) -> np.ndarray:
        options, chip = self.grouping.placed[op][1], self.network.hardware
        shares = map(self._storage.share, op.inputs + op.outputs, options.layouts)
        moved = sum(size * share for size, share in zip(touched, shares, strict=True))
        seconds = np.maximum(op.flops / options.shares / chip.flops, moved / chip.memory_bandwidth)
        return seconds + (op.name == "variable") * (options.shares > 1) * SHARDING_SECONDS

    def _seconds_per_flop(self, own: list[np.ndarray]) -> float:
        """Returns the fastest step's time per FLOP, with the cheap ops, which transfers overlap."""
        flops = sum(op.flops * op.runs for op in self.grouping.placed)
        return sum(costs.min() for costs in own) / flops if flops else 0

    def _edge_seconds(self, edge: Edge, busy: float) -> np.ndarray:
        network, move = self.network, (edge.nbytes, edge.have, edge.want)
        packing = network.packing_seconds(*move, is_tiled=edge.shape in self._storage.tiled)
        if not edge.flops:
            return network.seconds(*move) + packing
        is_direct = network.is_one_piece(edge.shape, edge.have, edge.want)
        return network.exposed_seconds(*move, busy * edge.flops) + packing * ~is_direct

    def _uses(self, awaited: set[Op]) -> Iterator[tuple[Value, Group, np.ndarray, int, float]]:
        for op, (group, options) in self.grouping.placed.items():
            for value, layouts in zip(op.inputs, options.layouts, strict=False):
                flow = self.grouping.flows.get(value)
                flops = op.flops if flow and flow.from_variables else 0
                if flow and flow.may_be_partial and op not in awaited:
                    flops = flow.group.leader.flops
                yield value, group, layouts, op.runs, flops
        for value, place, runs in self.graph.returns:
            if flow := self.grouping.flows.get(place):
                yield value, flow.group, flow.layouts, runs, 0

    def _distinct_edges(self, awaited: set[Op]) -> list[tuple[Edge, int]]:
        counts: Counter[tuple] = Counter()
        edges, seen = {}, set()
        for value, group, want, runs, flops in self._uses(awaited):
            flow = self.grouping.flows.get(value)
            # A tensor that one group needs twice in the same layout is sent once.
            if flow is None or (use := (value, group, want.tobytes())) in seen:
                continue
            seen.add(use)
            have, nbytes = flow.layouts.tobytes(), flow.elements * value.itemsize
            source, target = flow.group.decision, group.decision
            if source != target or have != use[2]:
                key = (source, have, target, use[2], nbytes, flops)
                counts[key] += runs
                ends = source, flow.layouts, target, want
                edges[key] = Edge(*ends, nbytes, flow.from_variables, value.shape, flops)
        return [(edges[key], runs) for key, runs in counts.items()]

    def spec_of(self, value: Value, choices: Sequence[int]) -> Spec:
        flow = self.grouping.flows.get(value)
        if flow is None:
            return replicated(len(value.shape))
        return self.enumerator.decode(flow.layouts[choices[flow.group.decision]], len(value.shape))

    def collective_bytes(self, choices: Sequence[int]) -> int:
        moved = self.network.bytes_moved
        between = sum(
            runs * moved(e.nbytes, e.have[choices[e.source]], e.want[choices[e.target]])
            for e, runs in self._edges
        )
        inside = sum(
            runs * moved(nbytes, have[choices[decision]], want[choices[decision]])
            for decision, runs, nbytes, have, want in self._sums
        )
        return round(between + inside)
