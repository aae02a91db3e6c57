"""The partitioner's intermediate representation (IR). Its shapes are global, not per shard."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_dist.core.spec import Axes, Spec, replicated
from keras_dist.core.types import Size

Attrs: TypeAlias = Mapping[str, Any]
"""An op's `AttrValue`s, by name."""
Shape: TypeAlias = tuple[int | None, ...] | None

RESOURCE: int = tf.resource.as_datatype_enum
VARIANT: int = tf.variant.as_datatype_enum
OPAQUE = (RESOURCE, VARIANT, tf.string.as_datatype_enum)

TERMS, TERMS_ATTR = "Terms", "_keras_dist_terms"
"""The op that stacks the terms of a partial sum along a new dimension, and its mark on a Pad."""
CONSTRAINT = "Constraint"
CONSTRAINT_ATTR = "_keras_dist_spec"
"""On an Identity node, the JSON of the spec that its result must have."""


@dataclass(frozen=True, eq=False)
class Info:
    """What is known of a tensor before it is computed."""

    dtype: int
    shape: Shape
    const: np.ndarray | None = None
    content: Info | None = None
    """A variable's value, or a list's or optional's elements (None until one is written)."""
    length: int | None = None
    """The number of elements in a tensor list."""
    home: Spec | None = None
    """The layout of a variable that is on the mesh."""
    absent: bool = False
    """Whether it stands in for a result of the branch that was not taken."""
    varying: frozenset[str] = frozenset()
    """In a manual region, the axes along which the devices' tensors can differ."""

    @property
    def key(self) -> tuple[Size, ...]:
        const = None if self.const is None else self.const.tobytes()
        content = self.content and self.content.key
        rest = (self.length, self.home, self.absent, tuple(sorted(self.varying)))
        return (self.dtype, self.shape, const, content, *rest)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    def without_const(self) -> Info:
        content = self.content and self.content.without_const()
        return replace(self, const=None, content=content)

    def join(self, other: Info) -> Info:
        """Returns what is known of a tensor that may be either this one or `other`."""
        if self.absent or other.absent:
            return other if self.absent else self
        if self.home != other.home:
            raise ValueError(
                "A conditional or loop chooses between variables of different layouts. "
                "Read the variables first and choose between their values."
            )
        content = self.content or other.content
        if self.content and other.content:
            content = self.content.join(other.content)
        return replace(
            self,
            shape=join_shapes(self.shape, other.shape),
            const=self.const if self.key[:3] == other.key[:3] else None,
            content=content,
            length=self.length if self.length == other.length else None,
            varying=self.varying | other.varying,
        )


UNKNOWN = Info(dtype=0, shape=None)


def join_shapes(first: Shape, second: Shape) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def shape_tuple(shape: Any) -> Shape:
    shape = tf.TensorShape(shape)
    return None if shape.rank is None else tuple(shape.as_list())


@dataclass(eq=False, slots=True)
class Value:
    info: Info
    producer: Op | None = None
    spec: Spec = ()
    partial: Axes = ()
    """The mesh axes along which devices hold partial results that `reducer` has yet to combine."""
    reducer: str = "AddN"
    written_as: Spec = ()
    """The layout in which its op produces it, if it is then resharded to `spec` at once."""
    from_variables: bool = False
    uses: int = 0

    @property
    def dims(self) -> tuple[Size, ...]:
        """The shape, with no entries if the rank is unknown."""
        return self.info.shape or ()

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def replicated(self) -> Spec:
        return replicated(self.rank)

    @property
    def nbytes(self) -> int:
        itemsize = 0 if self.info.dtype in OPAQUE else tf.as_dtype(self.info.dtype).size
        return itemsize * math.prod(size or 1 for size in self.dims)


@dataclass(eq=False, slots=True)
class Op:
    type: str
    name: str
    attrs: Attrs
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    after: list[Op] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    """A loop's condition and body, or a conditional's branches."""
    stateful: bool = False
    xla: bool = False
    """Whether it comes from a function with `jit_compile=True`."""
    wanted: list[Spec] = field(default_factory=list)
    """The layouts in which it takes its inputs."""

    @property
    def is_local(self) -> bool:
        """Whether the op is in a manual region, where each device runs it on its own tensors."""
        return any(value.info.varying for value in self.inputs)

    def const(self, index: int) -> Any:
        return self.inputs[index].info.const


@dataclass(eq=False)
class Block:
    params: list[Value]
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    wanted: list[Spec] = field(default_factory=list)
    """The layouts in which it returns its results."""

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def prune(self) -> None:
        """Drops what no result or side effect needs, and counts the uses of the rest."""
        needed: set[Op | None] = set()

        def use(values: list[Value]) -> None:
            for value in values:
                if value.info.const is None:
                    value.uses += 1
                    needed.add(value.producer)

        use(self.results)
        kept = []
        for op in reversed(self.ops):
            if op.stateful or op in needed:
                kept.append(op)
                use(op.inputs)
                needed.update(op.after)
                for block in op.blocks:
                    block.prune()
        self.ops = kept[::-1]
