"""The rules of TensorFlow's ops, each with the lowering that writes the op for shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from keras_dist.backends.tensorflow.spmd.builder import Ref, Writer
from keras_dist.backends.tensorflow.spmd.ir import OPAQUE, Op, Value
from keras_dist.backends.tensorflow.spmd.transfers import Network, Window
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Dims, Factor, Rule, Split


@dataclass(frozen=True)
class Site:
    """What a lowering needs to write an op whose split is decided."""

    op: Op
    mesh: Mesh
    split: Split
    writers: Mapping[int, Writer]
    """A writer for each of this process's devices, by its index in the mesh."""
    network: Network
    inputs: Mapping[int, list[Ref]]
    """Each device's shards of the inputs."""
    run: Callable[[int, list[Ref]], list[Ref]]
    """Writes the op itself on a device, with the given inputs."""

    def count(self, factor: Factor) -> int:
        return self.mesh.count(self.split.get(factor, ()))

    def index(self, device: int, factor: Factor) -> int:
        return self.mesh.shard_index(device, self.split.get(factor, ()))

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of one shard of the first result."""
        result = self.op.outputs[0]
        return self.mesh.shard_shape(result.dims, result.written_as or result.spec)


Results: TypeAlias = dict[int, list[Ref]]
"""An op's results on each of this process's devices."""
Lowering: TypeAlias = Callable[[Site], Results]


def each_device(write: Callable[[Site, int], list[Ref]]) -> Lowering:
    return lambda site: {device: write(site, device) for device in site.writers}


@each_device
def unchanged(site: Site, device: int) -> list[Ref]:
    return site.run(device, site.inputs[device])


def given_result_shape(position: int) -> Lowering:
    """Returns a lowering that replaces the shape argument at `position` with a shard's shape."""

    def write(site: Site, device: int) -> list[Ref]:
        inputs = list(site.inputs[device])
        inputs[position] = site.writers[device].like(inputs[position], site.result_shape)
        return site.run(device, inputs)

    return each_device(write)


@dataclass
class LoweredRule(Rule):
    """A sharding rule and its lowering. Dimensions that it does not name are replicated."""

    lowering: Lowering = unchanged
    window: Window = None
    """The only part of the first input that is needed."""
    sizes: dict[Factor, int] = field(default_factory=dict)
    """For each factor that can be split, the size that its number of shards must divide."""

    def bind(self, op: Op) -> LoweredRule:
        """Completes the rule with the op's shapes."""
        self.inputs = _padded(self.inputs, op.inputs)
        self.outputs = _padded(self.outputs, op.outputs)
        blocked = set()
        for dims, value in zip((*self.inputs, *self.outputs), op.inputs + op.outputs, strict=True):
            for factor, size in zip(dims, value.dims, strict=True):
                if not size or value.info.dtype in OPAQUE:
                    blocked.add(factor)
                elif size > 1 and factor is not None:
                    self.sizes[factor] = math.gcd(self.sizes.get(factor, 0), size)
        if self.reducer is None:
            outputs = [dims for dims in self.outputs if dims]
            blocked |= {f for f in self.sizes if not (outputs and all(f in x for x in outputs))}
        self.sizes = {factor: size for factor, size in self.sizes.items() if factor not in blocked}
        self.inputs = list(map(self._splittable, self.inputs, op.inputs))
        self.outputs = list(map(self._splittable, self.outputs, op.outputs))
        return self

    def _splittable(self, dims: Dims, value: Value) -> Dims:
        # A dimension of size one is broadcast, so every device needs all of it.
        pairs = zip(dims, value.dims, strict=True)
        return tuple(f if f in self.sizes and size != 1 else None for f, size in pairs)


def _padded(given: Sequence[Dims], values: Sequence[Value]) -> list[Dims]:
    rows = [*given, *[()] * (len(values) - len(given))]
    return [(*dims, *[None] * (v.rank - len(dims))) for dims, v in zip(rows, values, strict=True)]


RuleMaker: TypeAlias = Callable[[Op], LoweredRule | None]
RULES: dict[str, RuleMaker] = {}


def rule_for(*op_types: str) -> Callable[[RuleMaker], RuleMaker]:
    """Registers a function that gives these ops' rule, or None where it does not apply."""

    def register(make: RuleMaker) -> RuleMaker:
        RULES.update(dict.fromkeys(op_types, make))
        return make

    return register
