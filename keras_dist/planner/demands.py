"""A train step's total FLOPs, memory and traffic, read from its single-device graph.

One trace serves every mesh. Tensor parallelism is modelled as in Megatron: a matmul with a weight
shards the features of a replicated input, and makes partial sums of a sharded one.
"""

import enum
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from keras_dist.core.graph import Graph, Op, Value
from keras_dist.planner.groups import Grouping
from keras_dist.planner.memory import LOOKUPS, Fusion, Storage
from keras_dist.planner.strategies import Enumerator


class Share(enum.IntEnum):
    """Which mesh axes shard a tensor: the tokens', those and the tensor axis, or the weights'."""

    TOKENS = 0
    FEATURES = 1
    WEIGHTS = 2


@dataclass
class Demands:
    flops: float = 0
    repeated_flops: float = 0
    """The FLOPs of the repeated blocks' forward pass, which rematerialization runs again."""
    touched: np.ndarray = field(default_factory=lambda: np.zeros(len(Share)))
    """The bytes read and written, by `Share`."""
    held: np.ndarray = field(default_factory=lambda: np.zeros((len(Share), 1)))
    """The bytes of live temporaries, by `Share`, at each moment that could be the peak."""
    held_with_remat: np.ndarray = field(default_factory=lambda: np.zeros((len(Share), 1)))
    summed: float = 0
    """The bytes of the partial sums that tensor parallelism all-reduces."""
    attended: float = 0
    """The bytes of the keys and values, which a context axis all-gathers."""
    routed: float = 0
    """The bytes of the inputs to mixture-of-experts layers."""
    block_flops: float = 0
    """The FLOPs of the repeated blocks, in both passes."""
    passed: float = 0
    """The bytes that one block passes to the next."""
    products: float = 0
    """The bytes of the results of the blocks' matmuls and attention."""
    copies: dict[str, int] = field(default_factory=dict)
    """Each weight's bytes per element as matmuls read it, by its key."""


def demands_of(
    graph: Graph, block_of: Mapping[str, int | None], experts: Collection[str]
) -> Demands:
    """Sums up a graph. `block_of` maps layer paths to blocks; `experts` has expert weight keys."""
    enumerator, demands = Enumerator({}), Demands()
    grouping = Grouping(graph, enumerator)
    fusion = Fusion(graph, grouping, Storage(enumerator, {}))
    flow = _Flow(graph, experts, demands)
    for op in grouping.placed:
        flow.follow(op)
        demands.flops += op.flops * op.runs
        for value, nbytes in zip(op.inputs + op.outputs, fusion.bytes_touched(op), strict=True):
            share = flow.shares.get(value, Share.WEIGHTS)
            if op.runs > 1:  # A loop over tiles of tokens is shorter on each of several devices.
                share = min(share, Share.FEATURES)
            demands.touched[share] += nbytes * op.runs

    # Where attention is not one op, its keys and values are taken to be in a Llama's proportion.
    demands.attended = demands.attended or demands.summed / 4

    (moments, lifetimes), blocks = fusion.lifetimes(), _blocks_of(grouping.placed, block_of)
    lasting = {x for state in graph.states for x in state.op.outputs}
    lasting |= {value for value, _, _ in graph.returns}
    makers = {value: op for op in grouping.placed for value in op.outputs}
    lifetimes = {x: span for x, span in lifetimes.items() if x not in lasting}
    demands.held = _profile(lifetimes, flow.shares)
    turn = int(demands.held[: Share.WEIGHTS].sum(0).argmax())
    forward = [op for op in blocks if moments[op] <= turn]
    demands.repeated_flops = sum(op.flops * op.runs for op in forward)
    demands.block_flops = sum(op.flops * op.runs for op in blocks)
    demands.products = sum(op.outputs[0].nbytes for op in forward if op.flops)
    taken = (x for op in forward for x in op.inputs if blocks.get(makers.get(x, op)) != blocks[op])
    passed = {x for x in taken if flow.shares.get(x, Share.WEIGHTS) != Share.WEIGHTS}
    demands.passed = sum(x.nbytes for x in passed) / max(len(set(blocks.values())), 1)

    # With remat, a block's internal activations live only during its own backward pass.
    readers = defaultdict(list)
    for op in grouping.placed:
        for root in fusion.reads[op]:
            readers[root].append(op)
    returns = {blocks[op]: moments[op] for op in reversed(blocks) if moments[op] > turn}
    for value, (start, stop) in lifetimes.items():
        block = blocks.get(makers[value])
        is_own = all(blocks.get(op) == block for op in readers[value] if moments[op] <= turn)
        if block in returns and is_own and start <= turn < stop:
            lifetimes[value] = min(returns[block], stop), stop
    demands.held = _possible_peaks(demands.held)
    demands.held_with_remat = _possible_peaks(_profile(lifetimes, flow.shares))
    return demands


def _blocks_of(ops: Collection[Op], block_of: Mapping[str, int | None]) -> dict[Op, int]:
    """Returns each op's repeated block. An op of no layer joins the block that surrounds it."""
    blocks: dict[Op, int] = {}
    latest, between = None, list[Op]()
    for op in ops:
        between.append(op)
        if op.label and op.label in block_of:
            block = block_of[op.label]
            if block is not None:
                blocks |= dict.fromkeys(between if block == latest else [op], block)
            latest, between = block, []
    return blocks


def _profile(lifetimes: dict[Value, tuple[int, int]], shares: dict[Value, Share]) -> np.ndarray:
    changes = np.zeros((len(Share), max((stop for _, stop in lifetimes.values()), default=0) + 2))
    for value, (start, stop) in lifetimes.items():
        changes[shares.get(value, Share.WEIGHTS), [start, stop + 1]] += value.nbytes, -value.nbytes
    return np.cumsum(changes, 1)


def _possible_peaks(profile: np.ndarray) -> np.ndarray:
    """Drops each moment at which no `Share` holds more than at some one other moment."""
    moments, kept = profile.T[np.argsort(-profile.sum(0))], []
    while len(moments):
        kept.append(moments[0])
        moments = moments[(moments > moments[0]).any(1)]
    return np.transpose(kept)


class _Flow:
    """Assigns each tensor its `Share`, op by op, and adds up the traffic."""

    def __init__(self, graph: Graph, experts: Collection[str], demands: Demands) -> None:
        self.shares = {op.inputs[0]: Share.TOKENS for op in graph.batch}
        self._experts, self._demands = experts, demands
        self._keys = {s.op.outputs[0]: s.keys[0] for s in graph.states if not s.is_slot}
        """The key of the weight that each value is a copy of."""
        self._shapes = {_sizes(value) for value in self._keys}
        self._partial: set[Value] = set()
        self._visits: Counter[str] = Counter()

    def follow(self, op: Op) -> None:
        given = [value for value in op.inputs if self.shares.get(value, 2) != Share.WEIGHTS]
        weights = [x for x in op.inputs if x in self._keys and len(_sizes(x)) > 1]
        if not given:
            for result in op.outputs:
                if weights and _sizes(result) == _sizes(weights[0]):
                    self._keys[result] = self._keys[weights[0]]
            return
        terms = [value for value in given if value in self._partial]
        if op.rule and op.rule.linear and len(terms) == len(given):
            self._partial.update(op.outputs)
        else:
            self._demands.summed += sum(value.nbytes for value in terms) * op.runs
        self._partial.difference_update(terms)
        largest = max(value.nbytes for value in given)
        share = max(self.shares[value] for value in given if 4 * value.nbytes >= largest)
        is_heavy = op.kind in ("product", "opaque")
        if is_heavy and weights:
            share = self._with_weights(op, given, weights, share)
        elif op.kind == "opaque" and op.flops:
            self._note_attention(given)
        for value in op.outputs:
            is_summed = (is_heavy and not weights) or op.kind == "opaque"
            is_gradient = (is_summed or op.kind == "reduction") and _sizes(value) in self._shapes
            self.shares[value] = Share.WEIGHTS if is_gradient else share

    def _with_weights(
        self, op: Op, given: list[Value], weights: list[Value], share: Share
    ) -> Share:
        keys = [self._keys[weight] for weight in weights]
        if keys[0] in self._experts and not self._visits[keys[0]]:
            self._demands.routed += max(value.nbytes for value in given[:1])
        self._visits.update(keys)
        if op.flops:
            self._demands.copies.update(zip(keys, (x.itemsize for x in weights), strict=True))
        if keys[0] in self._experts:
            return Share.FEATURES
        if share == Share.TOKENS and op.flops and op.name not in LOOKUPS:
            return Share.FEATURES
        may_be_gradient = op.kind == "opaque" and _sizes(op.outputs[0]) in self._shapes
        self._partial.update(op.outputs[: not may_be_gradient])
        return Share.TOKENS

    def _note_attention(self, given: list[Value]) -> None:
        sizes = [value.nbytes for value in given if len(value.shape) == 4 and value.itemsize > 1]
        self._demands.attended += sum(sorted(sizes[:3])[:2])


def _sizes(value: Value) -> tuple[int, ...]:
    return tuple(sorted(size for size in value.shape if size > 1))
