"""The interface for collectives, and an implementation by copies within one process."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from keras_dist.backends.tensorflow.spmd.builder import Builder, Ref, Refs, Writer
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Size

Waits: TypeAlias = Mapping[int, Sequence[str]]
"""For each device, the nodes that must have run first."""


class Transfer(NamedTuple):
    exchange: Exchange
    shape: tuple[Size, ...]
    """The shape of one device's operand."""
    reducer: str = "AddN"
    """The op that combines partial results."""


class Transport(Protocol):
    def __call__(self, transfer: Transfer, refs: Refs, after: Waits) -> Refs:
        """Writes one collective for this process's devices."""


def groups_of(mesh: Mesh, axes: tuple[str, ...], devices: Sequence[int]) -> list[list[int]]:
    """Returns the groups along `axes` that contain these devices, each in shard order."""
    firsts = dict.fromkeys(mesh.holder(device, axes, 0) for device in devices)
    return [[mesh.holder(first, axes, i) for i in range(mesh.count(axes))] for first in firsts]


def reduced(on: Writer, terms: list[Ref], reducer: str) -> Ref:
    if reducer == "AddN":
        return on.op("AddN", terms)
    return functools.reduce(functools.partial(on.op, reducer), terms)


class Copies:
    """Collectives as copies: a group's first device combines the operands and hands out results."""

    def __init__(self, builder: Builder, mesh: Mesh, devices: Sequence[str]) -> None:
        self._builder, self._mesh, self._devices = builder, mesh, devices

    def __call__(self, transfer: Transfer, refs: Refs, after: Waits) -> Refs:
        results: Refs = {}
        for group in groups_of(self._mesh, transfer.exchange.axes, list(refs)):
            writers = [self._builder.on(self._devices[device]) for device in group]
            operands = [
                on.op("Identity", refs[device], after=after[device]) if after else refs[device]
                for on, device in zip(writers, group, strict=True)
            ]
            parts = self._in_group(transfer, operands, writers)
            results |= {d: on.fetch(x) for d, on, x in zip(group, writers, parts, strict=True)}
        return {device: results[device] for device in refs}

    def _in_group(self, transfer: Transfer, refs: list[Ref], writers: list[Writer]) -> list[Ref]:
        exchange, first = transfer.exchange, writers[0]
        if exchange.kind == "permute":
            sources = {to: source for source, to in exchange.pairs}
            return [
                refs[sources[index]] if index in sources else on.op("ZerosLike", refs[index])
                for index, on in enumerate(writers)
            ]
        if exchange.concat_dim is None:
            whole = reduced(first, refs, transfer.reducer)
        elif exchange.concat_dim == exchange.split_dim:
            stacked = first.op("Pack", refs, axis=exchange.concat_dim)
            parts = first.split(stacked, len(refs), exchange.concat_dim + 1)
            shape = [-1 if size is None else size for size in transfer.shape]
            return [on.reshape(x, shape) for on, x in zip(writers, parts, strict=True)]
        else:
            whole = first.concat(refs, exchange.concat_dim)
        if exchange.split_dim is None:
            return [whole] * len(refs)
        return first.split(whole, len(refs), exchange.split_dim)
