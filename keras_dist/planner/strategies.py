"""An op's sharding strategies: each mesh axis shards one factor of the op's rule, or none."""

import itertools
import math
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from keras_dist.core.graph import Op
from keras_dist.core.op_rules import TERMS, Dims, Rule
from keras_dist.core.padding import MOST_PADDING
from keras_dist.core.resharding import PARTIAL, REPLICATED_AXIS, state_of
from keras_dist.core.spec import Axes, OpenSpec, Spec
from keras_dist.core.types import LayoutLike


@dataclass(eq=False)
class Strategies:
    layouts: list[np.ndarray]
    """For each input, then each output: the sharded dimension, by strategy and mesh axis."""
    shares: np.ndarray
    """Into how many parts each strategy divides the work."""
    pruned: Counter[str]


class Enumerator:
    def __init__(self, sizes: dict[str, int], paddable: Container[int] = ()) -> None:
        """Axes that shard the same dimension do so in the order of `sizes`."""
        self._paddable = paddable
        self.axes: Axes = tuple(name for name, size in sizes.items() if size > 1)
        self.sizes = np.array([sizes[name] for name in self.axes], int)
        self._known: dict[Hashable, Strategies] = {}
        self._growths: dict[Hashable, np.ndarray] = {}

    def of(self, op: Op, takes_terms: bool = False) -> Strategies:
        """Returns an op's strategies. With `takes_terms`, its inputs may be partial sums."""
        shapes = tuple(value.shape for value in op.inputs + op.outputs)
        key = (op.rule and op.rule.key, shapes, op.fixed, op.pin, takes_terms)
        if key not in self._known:
            if op.fixed is not None or op.rule is None:
                layouts = [self.encode(spec)[None] for spec in op.fixed or ()]
                shares = max((self.shards(layout)[0] for layout in layouts), default=1)
                self._known[key] = Strategies(layouts, np.array([shares]), Counter())
            else:
                self._known[key] = self._enumerate(op.rule, shapes, op.pin, takes_terms)
        return self._known[key]

    def _enumerate(
        self, rule: Rule, shapes: Sequence[Sequence[int]], pin: OpenSpec | None, takes_terms: bool
    ) -> Strategies:
        operands, first_output = (*rule.inputs, *rule.outputs), len(rule.inputs)
        sized = (zip(*operand, strict=True) for operand in zip(operands, shapes, strict=True))
        factors = dict.fromkeys(f for pairs in sized for f, size in pairs if size > 1)
        factors.pop(None, None)
        options: list[Hashable] = [None, *factors, *[TERMS] * (takes_terms and rule.linear)]
        kept, shares = [], []
        pruned: Counter[str] = Counter()
        for split in itertools.product(options, repeat=len(self.axes)):
            layouts = [_layout(split, dims, i >= first_output) for i, dims in enumerate(operands)]
            if fault := self._fault(rule, split, layouts, shapes, pin):
                pruned[fault] += 1
            else:
                kept.append(layouts)
                works = [factor not in (None, TERMS) for factor in split]
                count = self.sizes[works].prod() if works else 1
                shares.append(count * min(map(self._filled, layouts, shapes), default=1))
        if not kept:  # The pin does not divide this tensor, so the backend will pad it.
            return self._enumerate(rule, shapes, None, takes_terms)
        table = np.array(kept, np.int8).reshape(len(kept), len(operands), len(self.axes))
        return Strategies(list(table.swapaxes(0, 1).copy()), np.array(shares), pruned)

    def _fault(
        self,
        rule: Rule,
        split: Sequence[Hashable],
        layouts: list[list[int]],
        shapes: Sequence[Sequence[int]],
        pin: OpenSpec | None,
    ) -> str | None:
        """Returns why a strategy is invalid, or None. It checks outputs too, which covers views."""
        for index, (layout, shape) in enumerate(zip(layouts, shapes, strict=True)):
            side = "input" if index < len(rule.inputs) else "output"
            sizes = ((shape[dim], count) for dim, count in self._counts(layout).items())
            uneven = any(not size or (size % n and size not in self._paddable) for size, n in sizes)
            if uneven or self._filled(layout, shape) < 1 - MOST_PADDING:
                return f"uneven {side}"
            summed = (d == PARTIAL and f is not TERMS for d, f in zip(layout, split, strict=True))
            if not rule.reducer and any(summed):
                return "invalid output"
        if pin is not None:
            spec = self.decode(layouts[len(rule.inputs)], len(pin))
            for asked, axes in zip(pin, spec, strict=True):
                if asked is not None and set(asked) & set(self.axes) != set(axes):
                    return "against a pinned layout"
        return None

    def _counts(self, layout: Sequence[int]) -> dict[int, int]:
        counts: dict[int, int] = {}
        for dim, size in zip(layout, self.sizes.tolist(), strict=True):
            if dim >= 0:
                counts[dim] = counts.get(dim, 1) * size
        return counts

    def _filled(self, layout: Sequence[int], shape: Sequence[int]) -> float:
        """Returns the share of the shards that is not padding."""
        sizes = ((shape[dim], count) for dim, count in self._counts(layout).items())
        return math.prod(size / (size + -size % count) for size, count in sizes if size)

    def growth(self, layouts: np.ndarray, shape: Sequence[int]) -> np.ndarray | int:
        """Returns the factor by which padding enlarges a tensor, for each layout."""
        if all(size % self.sizes.prod() == 0 for size in shape):
            return 1
        if (key := (layouts.tobytes(), tuple(shape))) not in self._growths:
            self._growths[key] = 1 / np.array([self._filled(x, shape) for x in layouts.tolist()])
        return self._growths[key]

    def encode(self, spec: Spec) -> np.ndarray:
        return np.array([state_of(name, spec) for name in self.axes], np.int8)

    def decode(self, layout: LayoutLike, rank: int) -> Spec:
        pairs = list(zip(self.axes, layout, strict=True))
        return tuple(tuple(name for name, own in pairs if own == dim) for dim in range(rank))

    def shards(self, layouts: np.ndarray) -> np.ndarray:
        return np.where(layouts >= 0, self.sizes, 1).prod(-1)


def _layout(split: Sequence[Hashable], dims: Dims, is_output: bool) -> list[int]:
    def place(factor: Hashable) -> int:
        if factor is None:
            return REPLICATED_AXIS
        if factor in dims:
            return dims.index(factor)
        return PARTIAL if is_output or factor is TERMS else REPLICATED_AXIS

    return list(map(place, split))
