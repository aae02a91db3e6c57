"""Which tensors a compiled step holds, and when. A "moment" is an op's index in the step."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_dist.core.graph import Graph, Op, Value
from keras_dist.core.hardware import LANES, SUBLANES
from keras_dist.planner.groups import Grouping
from keras_dist.planner.strategies import Enumerator

LOOKUPS = ("gather", "GatherV2")
"""The ops that read only some rows of their first input."""
_OVERLAP = 3


class Buffer(NamedTuple):
    start: int
    stop: int
    """The last moment at which it is held."""
    decision: int
    nbytes: np.ndarray
    """Its bytes on one device, under each of the decision's strategies."""


class Memory:
    def __init__(self, buffers: Sequence[Buffer], constant: int = 0) -> None:
        self._constant = constant
        kinds: dict[tuple[int, bytes], int] = {}
        self._kinds: list[tuple[int, np.ndarray]] = []
        for buffer in buffers:
            if (key := (buffer.decision, buffer.nbytes.tobytes())) not in kinds:
                kinds[key] = len(kinds)
                self._kinds.append((buffer.decision, buffer.nbytes))
        self._kind = np.array([kinds[b.decision, b.nbytes.tobytes()] for b in buffers], int)
        self._starts = np.array([buffer.start for buffer in buffers], int)
        self._stops = np.array([buffer.stop for buffer in buffers], int)

    def peak(self, choices: Sequence[int]) -> tuple[int, int]:
        """Returns the peak bytes under these choices, and the moment of the peak."""
        by_kind = np.array([nbytes[choices[decision]] for decision, nbytes in self._kinds])
        sizes, length = by_kind[self._kind], self._stops.max(initial=0) + 2
        made, freed = (np.bincount(at, sizes, length) for at in (self._starts, self._stops + 1))
        held = np.cumsum(made - freed)
        return math.ceil(held.max()) + self._constant, int(held.argmax())

    def at(self, moment: int) -> tuple[dict[int, np.ndarray], int]:
        """Returns the bytes live at a moment: each decision's by strategy, and the fixed rest."""
        live = self._kind[(self._starts <= moment) & (moment <= self._stops)]
        added: dict[int, np.ndarray] = {}
        for kind, count in Counter(live.tolist()).items():
            decision, nbytes = self._kinds[kind]
            added[decision] = added.get(decision, 0) + count * nbytes
        return added, self._constant


class Storage:
    """Computes the bytes that a tensor takes on one device, padding included."""

    def __init__(self, enumerator: Enumerator, tiled: Mapping[tuple[int, ...], tuple[int, int]]):
        self._enumerator, self.tiled = enumerator, tiled

    def share(self, value: Value, layouts: np.ndarray, is_tiled: bool = True) -> np.ndarray:
        """Returns a device's fraction of the tensor's bytes, for each layout."""
        share = self._enumerator.growth(layouts, value.shape) / self._enumerator.shards(layouts)
        if not (is_tiled and value.nbytes and value.shape in self.tiled):
            return share
        # A TPU pads one of the two dimensions to its lanes, whichever wastes less. For other ops
        # it may choose among all dimensions, and little is lost.
        sizes = [
            value.shape[dim] / np.where(layouts == dim, self._enumerator.sizes, 1).prod(-1)
            for dim in self.tiled[value.shape]
        ]
        rows = [np.minimum(_padded(size, SUBLANES), 2 ** np.ceil(np.log2(size))) for size in sizes]
        tiles = np.minimum(rows[0] * _padded(sizes[1], LANES), rows[1] * _padded(sizes[0], LANES))
        return share * tiles / (sizes[0] * sizes[1])


def _padded(size: np.ndarray, unit: int) -> np.ndarray:
    return np.ceil(size / unit) * unit


class Fusion:
    """Guesses which results a compiler writes to memory, and which it computes where used."""

    def __init__(self, graph: Graph, grouping: Grouping, storage: Storage) -> None:
        self._grouping, self._graph, self._storage = grouping, graph, storage
        self._inputs = frozenset(op.outputs[0] for op in graph.batch)
        self.stored: set[Value] = set()
        self.roots: dict[Value, frozenset[Value]] = {}
        """The stored tensors from which each value is read or computed."""
        self.reads: dict[Op, frozenset[Value]] = {}
        users: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in grouping.placed:
            for value in dict.fromkeys(op.inputs):
                users[value].append(op)
        self._returned = {value for value, _, _ in graph.returns}
        for op, (group, _) in grouping.placed.items():
            roots = frozenset().union(*(self.roots.get(value, ()) for value in op.inputs))
            self.reads[op] = roots
            for value in op.outputs:
                if value in grouping.flows:
                    is_stored = self._is_stored(op, value, roots, users[value], group.leader is op)
                    self.roots[value] = frozenset([value]) if is_stored else roots
                    self.stored.update([value] * is_stored)

    def _is_stored(
        self, op: Op, value: Value, roots: frozenset[Value], users: list[Op], leads: bool
    ) -> bool:
        flows = self._grouping.flows
        if op.kind not in ("fused", "view") or value in self._returned:
            return True
        if flows[value].elements < math.prod(value.shape):
            return False
        if leads and any(x in flows and flows[x].may_be_partial for x in op.inputs):
            return True
        is_tiled = value.shape in self._storage.tiled
        if is_tiled and any(u.kind == "product" for u in users) and roots <= self._inputs:
            return True  # A convolution's input is copied into tiles.
        large = sum(4 * flows[root].elements > flows[value].elements for root in roots)
        return large > 1 and (len(users) > 1 or any(u.kind not in ("fused", "view") for u in users))

    def awaited(self) -> set[Op]:
        """Returns the matmuls and opaque ops, and all ops that they depend on."""
        ops: set[Op] = set()
        needed: set[Value] = set()
        for op in reversed(self._grouping.placed):
            if op.kind in ("product", "opaque") or needed.intersection(op.outputs):
                ops.add(op)
                needed.update(op.inputs)
        return ops

    def bytes_touched(self, op: Op) -> tuple[float, ...]:
        """Returns the bytes that the op reads or writes of each operand, on all devices."""
        flows = self._grouping.flows
        inputs = [flows[x].elements * x.itemsize if x in flows else 0 for x in op.inputs]
        outputs = [value.nbytes * (value in self.stored) for value in op.outputs]
        if op.kind == "source":
            return (0,) * (len(inputs) + len(outputs))
        if op.kind in ("fused", "view"):
            read = sum(root.nbytes for root in self.reads[op]) / max(len(outputs), 1)
            return (*[0] * len(inputs), *(size and size + min(read, 4 * size) for size in outputs))
        if op.name in LOOKUPS:
            inputs[0] = min(inputs[0], outputs[0])
        return (*inputs, *outputs)

    def lifetimes(self) -> tuple[dict[Op, int], dict[Value, tuple[int, int]]]:
        """Returns each op's moment, and each stored tensor's first and last moment."""
        moments: dict[Op, int] = {}
        starts: dict[Value, int] = {}
        stops: dict[Value, int] = {}
        awaited = self.awaited()
        for index, op in enumerate(self._grouping.placed):
            # The optimizer's work comes last in the program, but runs once its gradient is there.
            ready = max((starts.get(value, 0) for value in op.inputs), default=0)
            moment = moments[op] = index if op in awaited else ready
            starts.update(dict.fromkeys(op.outputs, moment))
            for root in self.reads[op]:
                stops[root] = max(stops.get(root, 0), moment)
        stored = (value for value in self._grouping.flows if value in self.stored)
        return moments, {x: (starts[x], max(stops.get(x, 0), starts[x])) for x in stored}

    def memory(self) -> Memory:
        grouping, flows, share = self._grouping, self._grouping.flows, self._storage.share
        (moments, lifetimes), buffers, products = self.lifetimes(), [], [0] * _OVERLAP
        for op, (group, options) in grouping.placed.items():
            moment = moments[op]
            if op.kind not in ("product", "opaque"):
                continue
            for value, layouts in zip(op.inputs, options.layouts, strict=False):
                if value in flows and flows[value].from_variables:
                    # The copy for this use, which is all-gathered while earlier matmuls run.
                    nbytes = value.nbytes * share(value, layouts)
                    if op.name in LOOKUPS:  # A table that keeps its layout is not copied.
                        nbytes -= nbytes.min()
                    buffers.append(Buffer(products[-_OVERLAP], moment, group.decision, nbytes))
            products.append(moment)
        lasting = [value for state in self._graph.states for value in state.op.outputs]
        arriving = [op.inputs[0] for op in self._graph.batch]
        lasting += arriving
        lifetimes |= dict.fromkeys(lasting, (0, len(grouping.placed)))
        reused = self._returned.difference(lasting) | self._inputs
        for value, flow in flows.items():
            if value in self.stored and value not in reused:
                nbytes = value.nbytes * share(value, flow.layouts, is_tiled=value not in arriving)
                buffers.append(Buffer(*lifetimes[value], flow.group.decision, nbytes))
        return Memory(buffers, sum(value.nbytes for value in lasting if value not in flows))
