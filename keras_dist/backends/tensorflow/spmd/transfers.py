"""Moving data between devices: every gather, reduction and exchange is one way of collecting.

A tensor is a grid of pieces. A device that needs some box of it receives the parts of the pieces
that overlap the box, combines those that are partial results, and joins them.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from keras_dist.backends.tensorflow.spmd import wire
from keras_dist.backends.tensorflow.spmd.builder import Builder, Ref, process_of
from keras_dist.backends.tensorflow.spmd.ir import Value
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec
from keras_dist.core.types import Size

Span: TypeAlias = tuple[int, int] | None
"""A range of one dimension. None is all of it."""


@dataclass(frozen=True)
class Pieces:
    cuts: Sequence[Sequence[Size]]
    """For each dimension, where the pieces start, and then its size (None if unknown)."""
    holders: Callable[[int, tuple[int, ...]], list[Ref]]
    """For a receiving device and a place in the grid, the piece, or its partial results."""
    reducer: str = "AddN"


def even_cuts(size: Size, count: int) -> list[Size]:
    return [0, size] if count == 1 else [size * index // count for index in range(count + 1)]


def own_box(mesh: Mesh, device: int, shape: Sequence[Size], spec: Spec) -> list[Span]:
    box: list[Span] = []
    for size, axes in zip(shape, spec, strict=True):
        index, count = mesh.shard_index(device, axes), mesh.count(axes)
        box.append((size // count * index, size // count * (index + 1)) if axes else None)
    return box


def pieces_of(mesh: Mesh, value: Value, refs: Sequence[Ref]) -> Pieces:
    def holders(device: int, place: tuple[int, ...]) -> list[Ref]:
        for axes, index in zip(value.spec, place, strict=True):
            device = mesh.holder(device, axes, index)
        terms = range(mesh.count(value.partial))
        return [refs[mesh.holder(device, value.partial, term)] for term in terms]

    counts = map(mesh.count, value.spec)
    return Pieces(list(map(even_cuts, value.dims, counts)), holders, value.reducer)


class Collector:
    def __init__(self, builder: Builder, devices: Sequence[str]) -> None:
        self._builder = builder
        self._devices = devices
        self._turns = itertools.count()
        self._spans_processes = len(set(map(process_of, devices))) > 1
        self._after: list[tuple[str, ...]] = []
        self._received: dict[tuple[Ref, str], Ref] = {}

    def collect(
        self,
        pieces: Pieces,
        boxes: Sequence[Sequence[Span]],
        after: Sequence[Sequence[str]] | None = None,
    ) -> list[Ref]:
        """Gives each device its box. Nothing is sent to one before its `after` nodes have run."""
        parts: dict[Hashable, Ref] = {}
        results = {}
        # A sum that several devices need is made on the first of them, so they take turns.
        first = next(self._turns)
        self._after = [tuple(own) for own in after or [()] * len(self._devices)]
        for step in range(len(self._devices)):
            device = (first + step) % len(self._devices)
            waits = tuple(after[device]) if after else ()
            results[device] = self._join(pieces, boxes[device], device, (), (), parts, waits)
        return [results[device] for device in range(len(self._devices))]

    def bring(self, ref: Ref, device: str, shape: Sequence[Size]) -> Ref:
        """`ref` in the process of `device`. It is sent there once, whichever devices need it."""
        if process_of(ref.device) == process_of(device):
            return ref
        if (key := (ref, process_of(device))) not in self._received:
            self._received[key] = wire.send(self._builder, ref, device, shape)
        return self._received[key]

    def _join(
        self,
        pieces: Pieces,
        box: Sequence[Span],
        device: int,
        place: tuple[int, ...],
        within: tuple[Span, ...],
        parts: dict[Hashable, Ref],
        waits: tuple[str, ...],
    ) -> Ref:
        on = self._builder.on(self._devices[device])
        dim = len(place)
        if dim < len(box):
            row = [
                self._join(pieces, box, device, (*place, index), (*within, span), parts, waits)
                for index, span in _overlaps(pieces.cuts[dim], box[dim])
            ]
            return on.concat(row, dim)
        terms = pieces.holders(device, place)
        if self._spans_processes:
            # Only a node of the holder's own process can hold a part back.
            is_held = len(terms) == 1 and terms[0].device in self._devices
            waits = self._after[self._devices.index(terms[0].device)] if is_held else ()
        key = (tuple(terms), within, waits)
        sizes = zip(pieces.cuts, place, within, strict=True)
        shape = [_length(span or cuts[index : index + 2]) for cuts, index, span in sizes]
        if key not in parts:
            terms = [self._cut(term, within, waits) for term in terms]
            if len(terms) > 1:
                terms = [self.bring(term, on.device, shape) for term in terms]
            if len(terms) > 1 and pieces.reducer == "AddN":
                terms = [on.op("AddN", terms)]
            parts[key] = functools.reduce(lambda a, b: on.op(pieces.reducer, a, b), terms)
        part = self.bring(parts[key], on.device, shape)
        return on.fetch(part) if len(key[0]) > 1 else part

    def _cut(self, piece: Ref, within: tuple[Span, ...], waits: tuple[str, ...]) -> Ref:
        """Cuts on the holder's side, so that only the part travels."""
        on = self._builder.on(piece.device)
        if not any(within):
            return on.op("Identity", piece, after=waits) if waits else piece
        begin = [span[0] if span else 0 for span in within]
        size = [span[1] - span[0] if span else -1 for span in within]
        bounds = (on.const(np.array(values, np.int64)) for values in (begin, size))
        return on.op("Slice", piece, *bounds, after=waits)


def _length(span: Sequence[Size]) -> int | None:
    return None if span[1] is None else span[1] - span[0]


def _overlaps(cuts: Sequence[Size], span: Span) -> list[tuple[int, Span]]:
    """The pieces that a span touches, each with the span's range inside it."""
    if len(cuts) == 2:
        return [(0, None if span == (0, cuts[1]) else span)]
    start, stop = span or (0, cuts[-1])
    found: list[tuple[int, Span]] = []
    for index, (low, high) in enumerate(itertools.pairwise(cuts)):
        inside = (max(start, low) - low, min(stop, high) - low)
        if inside[0] < inside[1]:
            found.append((index, None if inside == (0, high - low) else inside))
    return found
