"""Resharding tensors, in steps that are each one collective or a local slice."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Builder, Ref, Refs, Writer
from keras_dist.backends.tensorflow.spmd.collective_ops import Collectives
from keras_dist.backends.tensorflow.spmd.transport import Copies, Transfer, Transport, Waits
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.resharding import permutation, route
from keras_dist.core.spec import Axes, Spec
from keras_dist.core.types import Size

Span: TypeAlias = tuple[int, int] | None
"""The start and stop of a range along one dimension, or None for the whole dimension."""
Window: TypeAlias = Sequence[Span] | None


class Sharded(NamedTuple):
    refs: Refs
    shape: tuple[Size, ...]
    spec: Spec
    partial: Axes = ()
    reducer: str = "AddN"


class Sent(NamedTuple):
    kind: str
    axes: Axes
    nbytes: int
    """The bytes of one device's operand or result, whichever is larger."""
    runs: int = 1
    runs_in_a_round: int = 0
    """Its runs in one round of the outermost loop that it is in."""


class Network:
    """Writes one function's communication, and records in `sent` what it sends."""

    def __init__(
        self, builder: Builder, mesh: Mesh, devices: Sequence[str], prefers_copies: bool
    ) -> None:
        self._builder, self._mesh, self._devices = builder, mesh, devices
        self._prefers_copies = prefers_copies
        self._is_in_one_process = all(map(builder.is_own, devices))
        self._copies = Copies(builder, mesh, devices)
        self.collectives = Collectives(builder, mesh, devices)
        self.sent: list[Sent] = []

    def exchange(self, transfer: Transfer, refs: Refs, after: Waits | None = None) -> Refs:
        exchange, mesh = transfer.exchange, self._mesh
        dtype = tf.as_dtype(refs[min(refs)].dtype)
        result = exchange.result_shape(mesh, transfer.shape)
        if mesh.count(exchange.axes) == 1:
            return refs
        if 0 in transfer.shape and None not in transfer.shape:
            return {d: self._on(d).reshape(x, _known(result)) for d, x in refs.items()}
        size = max(math.prod(n or 1 for n in shape) for shape in (transfer.shape, result))
        self.sent.append(Sent(exchange.kind, exchange.axes, size * dtype.size))
        return self._transport(transfer, dtype)(transfer, refs, after or {})

    def _transport(self, transfer: Transfer, dtype: tf.DType) -> Transport:
        # The runtime holds each collective to the shape that it had the first time.
        is_fixed = None not in transfer.shape and (dtype.is_numeric or dtype.is_bool)
        if self._is_in_one_process and (self._prefers_copies or not is_fixed):
            return self._copies
        if not is_fixed:
            raise ValueError(
                f"At {self._builder.label!r}, a tensor of {dtype.name} and shape {transfer.shape} "
                "would have to go to another process. The TensorFlow backend sends only numbers, "
                "in known shapes. Split only its batch across processes, or use JAX."
            )
        return self.collectives

    def reshard(self, x: Sharded, spec: Spec, after: Waits | None = None) -> Refs:
        """Reshards `x` to `spec`. A dimension whose padding changes is made whole in between."""
        before, stored = _padded(self._mesh, x.shape, x.spec), _padded(self._mesh, x.shape, spec)
        repadded = [old != new for old, new in zip(before, stored, strict=True)]
        if any(itertools.compress(x.spec, repadded)):
            between = tuple(() if flag else axes for flag, axes in zip(repadded, spec, strict=True))
            refs, after = self._along_route(x._replace(shape=before), between, after), None
            for dim in itertools.compress(range(len(spec)), repadded):
                refs = self._sliced(refs, len(spec), dim, x.shape[dim], (), [0])
            x = Sharded(refs, x.shape, between)
        refs = x.refs
        if any(itertools.compress(spec, repadded)):
            sizes = zip(repadded, x.shape, stored, strict=True)
            widths = [(0, padded - size if flag else 0) for flag, size, padded in sizes]
            writers = {ref: self._beside(ref, device) for device, ref in refs.items()}
            longer = {ref: on.op("Pad", ref, on.ints(widths)) for ref, on in writers.items()}
            refs = {device: longer[ref] for device, ref in refs.items()}
        return self._along_route(x._replace(refs=refs, shape=stored), spec, after)

    def _along_route(self, x: Sharded, spec: Spec, after: Waits | None) -> Refs:
        refs, have = x.refs, x.spec
        for move in route(self._mesh, x.shape, x.spec, spec, x.partial):
            shape = local_shape(self._mesh, x.shape, have)
            if move.kind == "slice":
                dim, count = move.split_dim or 0, self._mesh.count(move.axes)
                length = (shape[dim] or 0) // count
                starts = [index * length for index in range(count)]
                refs = self._sliced(refs, len(shape), dim, length, move.axes, starts)
            else:
                exchange = Exchange(move.kind, move.axes, "sum", move.split_dim, move.concat_dim)
                if move.kind == "permute":
                    order = move.spec[self._mesh.without_unit_axes(have).index(move.axes)]
                    pairs = permutation(self._mesh, move.axes, order)
                    exchange = dataclasses.replace(exchange, pairs=pairs)
                refs, after = self.exchange(Transfer(exchange, shape, x.reducer), refs, after), None
            have = move.spec
        return refs

    def all_reduce_together(self, parts: Sequence[Sharded]) -> list[Refs]:
        """All-reduces small tensors with the same partial axes and reducer in one collective."""
        shapes = [_known(local_shape(self._mesh, x.shape, x.spec)) for x in parts]
        sizes = list(map(math.prod, shapes))
        flat = {
            d: self._on(d).concat([self._on(d).reshape(x.refs[d], [-1]) for x in parts], 0)
            for d in parts[0].refs
        }
        exchange = Exchange("all_reduce", parts[0].partial)
        transfer = Transfer(exchange, (sum(sizes),), parts[0].reducer)
        results: list[Refs] = [{} for _ in parts]
        for device, total in self.exchange(transfer, flat).items():
            on = self._on(device)
            cut = on.results("SplitV", total, on.ints(sizes), on.ints(0), num_split=len(parts))
            for refs, ref, shape in zip(results, cut, shapes, strict=True):
                refs[device] = on.reshape(ref, shape)
        return results

    def window(self, x: Sharded, spec: Spec, spans: Sequence[Span]) -> Refs:
        """Reshards only `spans` of the dimensions that `spec` replicates. Little else is sent."""
        shape, picks, refs = list(x.shape), {}, x.refs
        for dim, span in enumerate(spans):
            if span is None or spec[dim] or span == (0, shape[dim]):
                continue
            count, whole = self._mesh.count(x.spec[dim]), x.shape[dim] or span[1]
            each = -(-whole // count)
            length = min(each, span[1] - span[0])
            starts = np.clip(span[0] - each * np.arange(count), 0, each - length)
            refs = self._sliced(refs, len(shape), dim, length, x.spec[dim], starts.tolist())
            shape[dim], (shards, within) = count * length, np.divmod(np.arange(*span), each or 1)
            if count > 1:
                picks[dim] = shards * length + within - starts[shards]
        refs = self.reshard(x._replace(refs=refs, shape=tuple(shape)), spec)
        for (dim, places), device in itertools.product(picks.items(), refs):
            on = self._on(device)
            refs = refs | {device: on.op("GatherV2", refs[device], on.ints(places), on.ints(dim))}
        return refs

    def _sliced(
        self, refs: Refs, rank: int, dim: int, length: int, axes: Axes, starts: Sequence[int]
    ) -> Refs:
        results = {}
        for device, ref in refs.items():
            begin, size = np.zeros(rank, np.int64), np.full(rank, -1, np.int64)
            begin[dim], size[dim] = starts[self._mesh.shard_index(device, axes)], length
            on = self._beside(ref, device)  # So that only the slice is sent.
            results[device] = on.op("Slice", ref, on.const(begin), on.const(size))
        return results

    def _beside(self, ref: Ref, device: int) -> Writer:
        return self._builder.on(ref.device or self._devices[device])

    def _on(self, device: int) -> Writer:
        return self._builder.on(self._devices[device])


def local_shape(mesh: Mesh, shape: Sequence[Size], spec: Spec) -> tuple[Size, ...]:
    pairs = zip(shape, spec, strict=True)
    return tuple(size and -(-size // mesh.count(axes)) for size, axes in pairs)


def _padded(mesh: Mesh, shape: Sequence[Size], spec: Spec) -> tuple[Size, ...]:
    sizes = zip(local_shape(mesh, shape, spec), spec, strict=True)
    return tuple(size and size * mesh.count(axes) for size, axes in sizes)


def _known(shape: Sequence[Size]) -> list[int]:
    return [size or 0 for size in shape]
