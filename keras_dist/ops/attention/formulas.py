"""Turns a layer's traced masks, biases and dropout into formulas that compute any one tile.

A formula reads only small tensors, its "leaves". The layer still traces its tokens x tokens
tensors, but nothing uses them any more, so the compiler removes them.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_dist.backends import backend, origins
from keras_dist.core.types import Function, Tensor

BATCH, HEADS, ROWS, COLUMNS = range(4)
"""The dimensions of attention scores. A leaf has each in full or with size 1, plus a fifth."""

Slot: TypeAlias = int
"""The number of a step in a formula, used to refer to that step's value."""
Index: TypeAlias = tuple[Slot | None, ...]
"""For each dimension of a tensor, the step that computes the position along it. None means 0."""


class Leaf(NamedTuple):
    """A step that reads a leaf. Its argument, if it has one, indexes the fifth dimension."""

    number: int


@dataclass(frozen=True)
class _Constant:
    value: float
    dtype: str

    def __call__(self) -> Tensor:
        return ops.convert_to_tensor(self.value, self.dtype)


@dataclass(frozen=True)
class Cast:
    dtype: str

    def __call__(self, x: Tensor) -> Tensor:
        return ops.cast(x, self.dtype)


class Step(NamedTuple):
    function: Function | Leaf | None
    """What the step computes. None marks the step that reads the formula's argument."""
    arguments: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    result: Slot

    def __call__(self, argument: Tensor, leaves: Sequence[Tensor]) -> Tensor:
        """Evaluates one tile from its slices of the leaves. The result broadcasts to the tile."""
        values: dict[Slot, Tensor] = {}

        def value_of(slot: Slot) -> Tensor:
            if slot not in values:
                function, arguments = self.steps[slot]
                given = list(map(value_of, arguments))
                if isinstance(function, Leaf):
                    values[slot] = _look_up(leaves[function.number], *given)
                else:
                    values[slot] = argument if function is None else function(*given)
            return values[slot]

        result = value_of(self.result)
        return ops.reshape(result, (1,) * (4 - len(result.shape)) + tuple(result.shape))

    @property
    def leaf_numbers(self) -> frozenset[int]:
        needed = {self.result}
        for slot in reversed(range(self.result + 1)):
            needed.update(self.steps[slot].arguments if slot in needed else ())
        functions = (self.steps[slot].function for slot in needed)
        return frozenset(each.number for each in functions if isinstance(each, Leaf))


def _look_up(leaf: Tensor, index: Tensor = None) -> Tensor:
    *shape, entries = leaf.shape
    if index is None:
        return ops.reshape(leaf, shape)
    starts = ops.reshape(ops.arange(math.prod(shape), dtype="int32") * entries, shape)
    return ops.take(ops.reshape(leaf, (-1,)), starts + ops.clip(index, 0, entries - 1), axis=0)


class Builder:
    """Builds formulas that share one list of leaves, for attention scores of one shape."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.leaves: list[Tensor] = []
        self.dense_ops: list[str] = []
        """The ops whose tokens x tokens result has no formula, and so is materialized."""
        self._steps: dict[Step, Slot] = {}
        self._varies: list[frozenset[int]] = []
        self._kinds: dict[Slot, str | None] = {}
        self._seen: dict[Hashable, tuple[Tensor, Slot]] = {}
        self._wholes: dict[Hashable, Slot | None] = {}
        self._anchors: Callable[[Tensor, Index], Slot | None] = lambda *_: None
        self.argument = self._add(Step(None), frozenset(range(4)))
        self.axes = tuple(map(self._positions, range(4)))

    def formula(self, result: Slot) -> Formula:
        return Formula(tuple(self._steps), result)

    def apply(self, function: Function, *arguments: Slot, kind: str | None = None) -> Slot:
        slot = self._add(Step(function, arguments))
        self._kinds[slot] = kind or self._kinds.get(slot)
        return slot

    def constant(self, value: float, dtype: str = "int32") -> Slot:
        return self._add(Step(_Constant(value, dtype)))

    def read(
        self,
        x: Tensor,
        index: Index | None = None,
        anchors: Callable[[Tensor, Index], Slot | None] = lambda *_: None,
    ) -> Slot:
        """Returns the step that computes `x` at `index`, by default broadcast to the scores.

        `anchors` ends the walk through the trace at any tensor for which it returns a step.
        """
        self._anchors = anchors
        return self._read(x, self.axes if index is None else index)

    def varies(self, slot: Slot | None) -> frozenset[int]:
        """Returns the dimensions of the scores along which a step's value varies."""
        return frozenset() if slot is None else self._varies[slot]

    def unravel(self, whole: Slot | None, sizes: Sequence[int]) -> Index:
        """Splits a flat position into one for each of `sizes`, like `np.unravel_index`."""
        parts: list[Slot | None] = []
        for dim, size in enumerate(sizes):
            part = None if size == 1 else whole
            if part is not None and (minor := math.prod(sizes[dim + 1 :])) > 1:
                part = self.apply(operator.floordiv, part, self.constant(minor))
            if part is not None and math.prod(sizes[:dim]) > 1:
                part = self.apply(operator.mod, part, self.constant(size))
            parts.append(part)
        self._wholes[_key(parts, sizes)] = whole
        return tuple(parts)

    def ravel(self, parts: Sequence[Slot | None], sizes: Sequence[int]) -> Slot | None:
        if (key := _key(parts, sizes)) not in self._wholes:
            whole = None
            for part, size in key:
                if whole is not None:
                    whole = self.apply(operator.mul, whole, self.constant(size))
                whole = self._sum(whole, part)
            self._wholes[key] = whole
        return self._wholes[key]

    def kind_of(self, slot: Slot) -> str | None:
        return self._kinds.get(slot)

    def step(self, slot: Slot) -> Step:
        return list(self._steps)[slot]

    def uses_argument(self, slot: Slot) -> bool:
        return slot == self.argument or any(map(self.uses_argument, self.step(slot).arguments))

    def has_pattern(self, slot: Slot) -> bool:
        """Whether the step reads a leaf that varies by column, as a mask does."""
        function, arguments = self.step(slot)
        is_own = isinstance(function, Leaf) and COLUMNS in self.varies(slot)
        return is_own or any(map(self.has_pattern, arguments))

    def is_linear(self, slot: Slot) -> bool:
        """Whether the step is the formula's argument, times a factor that does not depend on it."""
        kind, arguments, uses = self.kind_of(slot), self.step(slot).arguments, self.uses_argument
        users = list(filter(uses, arguments))
        if kind == "select":
            branches = all(self._is_zero(x) or self.is_linear(x) for x in arguments[1:])
            return bool(users) and branches and not uses(arguments[0])
        if kind in ("cast", "multiply") or (kind == "divide" and not uses(arguments[1])):
            return len(users) == 1 and self.is_linear(users[0])
        return slot == self.argument

    def _is_zero(self, slot: Slot) -> bool:
        function, arguments = self.step(slot)
        if self.kind_of(slot) == "cast":
            return self._is_zero(arguments[0])
        return isinstance(function, _Constant) and not function.value

    def _add(self, step: Step, varies: frozenset[int] = frozenset()) -> Slot:
        if step not in self._steps:
            self._steps[step] = len(self._steps)
            self._varies.append(varies.union(*map(self.varies, step.arguments)))
        return self._steps[step]

    def _positions(self, dim: int) -> Slot | None:
        shape = (*origins.along(dim, self.shape), 1)
        positions = ops.reshape(ops.arange(self.shape[dim], dtype="int32"), shape)
        return None if self.shape[dim] == 1 else self._new_leaf(positions)

    def _new_leaf(self, leaf: Tensor, entry: Slot | None = None) -> Slot:
        self.leaves.append(leaf)
        step = Step(Leaf(len(self.leaves) - 1), () if entry is None else (entry,))
        return self._add(step, frozenset(dim for dim in range(4) if leaf.shape[dim] > 1))

    def _sum(self, first: Slot | None, second: Slot | None) -> Slot | None:
        if first is None or second is None:
            return second if first is None else first
        return self.apply(operator.add, first, second)

    def _read(self, x: Tensor, index: Index) -> Slot:
        own = index[len(index) - len(x.shape) :]
        index = tuple(None if size == 1 else slot for slot, size in zip(own, x.shape, strict=True))
        if (id(x), index) not in self._seen:
            self._seen[id(x), index] = x, self._read_anew(x, index)  # Keeps `id(x)` unique.
        return self._seen[id(x), index][1]

    def _read_anew(self, x: Tensor, index: Index) -> Slot:
        if (anchor := self._anchors(x, index)) is not None:
            return anchor
        if not index and (value := backend().origins.constant_of(x)) is not None:
            return self.constant(value, keras.backend.standardize_dtype(x.dtype))
        # Only a tensor with both a row and a column dimension is large enough to need a formula.
        tokens = [self.varies(slot) & {ROWS, COLUMNS} for slot in index]
        needed = {dim for dim in (ROWS, COLUMNS) if self.shape[dim] > 1}
        if sum(map(bool, tokens)) >= len(needed) and needed <= set().union(*tokens):
            origin = backend().origins.origin_of(x)
            if origin and (slot := self._follow(origin, x, index)) is not None:
                return slot
            if origin and len(needed) == 2:
                kind = type(origin).__name__.lower()
                self.dense_ops.append(origin.name if isinstance(origin, origins.Opaque) else kind)
        return self._leaf(x, index)

    def _follow(self, origin: origins.Origin, x: Tensor, index: Index) -> Slot | None:
        if isinstance(origin, origins.Elementwise):
            arguments = [self._read(operand, index) for operand in origin.operands]
            return self.apply(origin.function, *arguments, kind=origin.kind)
        if isinstance(origin, origins.View):
            own = [None if dim is None else index[dim] for dim in origin.dims]
            for dim, start in enumerate(origin.starts):
                own[dim] = self._sum(own[dim], self._position(start, ()))
            return self._read(origin.operand, tuple(own))
        if isinstance(origin, origins.Reshaped):
            moved = self._reshaped(index, tuple(x.shape), tuple(origin.operand.shape))
            return None if moved is None else self._read(origin.operand, moved)
        if isinstance(origin, origins.Lookup):
            chosen = (
                index[own] if isinstance(own, int) else self._position(own, index)
                for own in origin.places
            )
            return self._leaf(origin.table, tuple(chosen))
        return self._joined(origin, index) if isinstance(origin, origins.Concatenated) else None

    def _joined(self, origin: origins.Concatenated, index: Index) -> Slot | None:
        """Reads a concatenation: each part at a clamped position, then selects the right one."""
        dim, place, start, result = origin.dim, index[origin.dim], 0, None
        if place is None:
            return None
        for part in (x for x in origin.operands if x.shape[dim]):
            within = self.apply(operator.sub, place, self.constant(start))
            ends = self.constant(0), self.constant(part.shape[dim] - 1)
            nearest = self.apply(ops.minimum, self.apply(ops.maximum, within, ends[0]), ends[1])
            own = self._read(part, (*index[:dim], nearest, *index[dim + 1 :]))
            if result is not None:
                own = self.apply(ops.where, self.apply(operator.ge, within, ends[0]), own, result)
            start, result = start + part.shape[dim], own
        return result

    def _position(self, x: int | Tensor, index: Index) -> Slot | None:
        if isinstance(x, int):
            return self.constant(x) if x else None
        return self.apply(Cast("int32"), self._read(x, index))

    def _reshaped(self, index: Index, shape: Sequence[int], old: Sequence[int]) -> Index | None:
        """Maps an index back through a reshape, matching groups of dimensions of equal size."""
        moved: Index = ()
        start = 0
        for end in range(1, len(shape) + 1):
            ends = [n for n in range(len(old) + 1) if math.prod(old[:n]) == math.prod(shape[:end])]
            if ends:
                whole = self.ravel(index[start:end], shape[start:end])
                if {ROWS, COLUMNS} <= self.varies(whole):
                    return None  # Such a position could overflow.
                moved += self.unravel(whole, old[len(moved) : ends[-1]])
                start = end
        return moved

    def _leaf(self, x: Tensor, index: Index) -> Slot:
        """Makes `x` a leaf. The dimensions it shares with the scores are sharded like theirs."""
        shape = tuple(x.shape)
        direct = {
            axis: index.index(slot)
            for axis, slot in enumerate(self.axes)
            if slot is not None and slot in index and shape[index.index(slot)] == self.shape[axis]
        }
        rest = [dim for dim in range(len(shape)) if dim not in direct.values()]
        if (order := [*direct.values(), *rest]) != sorted(order):
            x = ops.transpose(x, order)
        sizes = [n if d in direct else 1 for d, n in enumerate(self.shape)]
        others = [shape[d] for d in rest]
        entry = self.ravel([index[dim] for dim in rest], others)
        if entry is None and math.prod(others) > 1:
            entry = self.constant(0)
        return self._new_leaf(ops.reshape(x, (*sizes, math.prod(others))), entry)


def _key(parts: Sequence[Slot | None], sizes: Sequence[int]) -> tuple[tuple[Slot | None, int], ...]:
    return tuple(pair for pair in zip(parts, sizes, strict=True) if pair[1] > 1)
