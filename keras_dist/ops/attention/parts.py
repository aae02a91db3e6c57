"""Splits attention's formulas into what fused kernels take: a scale, a cap, biases and masks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras import ops

from keras_dist.backends.kernels import Pattern, Scores, Term
from keras_dist.ops.attention.formulas import COLUMNS, Builder, Cast, Slot

_LOW_ENOUGH = -9000
"""Scores filled with this or less count as masked. Half-precision layers use -1e4, rounded."""


class Parts(NamedTuple):
    scores: Scores
    query_factors: list[Pattern]
    """Learned scales. They are the same for all keys, so they can be applied to the queries."""
    output_factor: float
    """A constant factor on the output, such as dropout's 1 / (1 - rate)."""


class UnknownStepError(Exception):
    """Raised for a step of a formula that no kernel supports."""


def take_apart(
    builder: Builder,
    scores: Slot,
    weights: Slot | None,
    has_sink: bool,
    constant: Callable[[Pattern], float | None],
) -> Parts:
    """Returns the formulas' kernel inputs. `constant` evaluates a scalar, if it is known."""
    reader = _Reader(builder, constant)
    for kind, others, place in reader.chain(scores):
        reader.change_scores(kind, others, place)
    for kind, others, place in reader.chain(builder.argument if weights is None else weights):
        reader.change_weights(kind, others, place)
    return reader.parts(has_sink)


class _Reader:
    """Follows the steps that lead from a formula's argument to its result."""

    def __init__(self, builder: Builder, constant: Callable[[Pattern], float | None]) -> None:
        self._builder, self._constant = builder, constant
        self._scores, self._query_factors, self._output_factor = Scores(), list[Pattern](), 1.0
        self._sees: list[Slot] = []
        self._kept: list[Slot] = []
        self._fills: list[float] = []

    def chain(self, slot: Slot) -> list[tuple[str | None, list[Slot], int]]:
        """Lists each step as (kind, other operands, position of the operand that it changes)."""
        if slot == self._builder.argument:
            return []
        kind, arguments = self._builder.kind_of(slot), self._builder.step(slot).arguments
        places = [n for n, x in enumerate(arguments) if self._builder.uses_argument(x)]
        if len(places) != 1:
            raise UnknownStepError("the layer combines its scores with themselves")
        others = [x for n, x in enumerate(arguments) if n != places[0]]
        return [*self.chain(arguments[places[0]]), *[(kind, others, places[0])] * (kind != "cast")]

    def change_scores(self, kind: str | None, others: list[Slot], place: int) -> None:
        scores, builder = self._scores, self._builder
        is_only_scaled = scores == Scores(scores.scale)
        fill = self._value(others[1]) if kind == "select" and place else None
        if fill is not None and fill <= _LOW_ENOUGH:
            self._sees.append(self._condition(others[0], place))
            self._fills.append(fill)
        elif self._sees:
            raise UnknownStepError("the layer changes its scores after masking them")
        elif kind == "add" or (kind == "subtract" and not place):
            sign, follows_cap = 1 if kind == "add" else -1, scores.soft_cap is not None
            patterns = map(builder.formula, self._addends(others[0]))
            terms = (Term(pattern, sign, follows_cap) for pattern in patterns)
            self._scores = dataclasses.replace(scores, terms=(*scores.terms, *terms))
        elif kind == "tanh" and scores.soft_cap is None:
            self._scores = dataclasses.replace(scores, soft_cap=1.0)
        elif (factor := self._factor(kind, others, place)) and factor > 0:
            # c tanh(x) is a cap of c on c x, so the cap and all before it take the factor.
            terms = (term._replace(factor=term.factor * factor) for term in scores.terms)
            cap = scores.soft_cap and scores.soft_cap * factor
            self._scores = Scores(scores.scale * factor, tuple(terms), cap)
        elif kind == "multiply" and is_only_scaled and COLUMNS not in builder.varies(others[0]):
            self._query_factors.append(builder.formula(others[0]))
        else:
            raise UnknownStepError("the layer changes its scores in a way that no kernel does")

    def change_weights(self, kind: str | None, others: list[Slot], place: int) -> None:
        if kind == "select" and place and self._value(others[1]) == 0:
            self._kept.append(self._condition(others[0], place))
        elif (factor := self._factor(kind, others, place)) is not None:
            self._output_factor *= factor
        else:
            raise UnknownStepError("the layer changes its weights in a way that no kernel does")

    def parts(self, has_sink: bool) -> Parts:
        is_zeroed = bool(self._sees) and set(self._sees) <= set(self._kept)
        kept = [x for x in self._kept if not is_zeroed or x not in self._sees]
        if len(set(self._fills)) > 1 and not (is_zeroed or has_sink):
            raise UnknownStepError("the layer masks its scores with different constants")
        scores = dataclasses.replace(
            self._scores,
            sees=self._all(self._sees),
            fill=min(self._fills, default=0),
            kept=self._all(kept),
            zeroes_blind_rows=is_zeroed or has_sink,
            has_sink=has_sink,
        )
        return Parts(scores, self._query_factors, self._output_factor)

    def _condition(self, flags: Slot, place: int) -> Slot:
        """Returns where a `select(flags, if_false, if_true)` picks its operand number `place`."""
        return flags if place == 2 else self._builder.apply(ops.logical_not, flags)

    def _all(self, flags: list[Slot]) -> Pattern | None:
        both = functools.partial(self._builder.apply, ops.logical_and)
        return self._builder.formula(functools.reduce(both, flags)) if flags else None

    def _value(self, slot: Slot) -> float | None:
        return None if self._builder.varies(slot) else self._constant(self._builder.formula(slot))

    def _factor(self, kind: str | None, others: list[Slot], place: int) -> float | None:
        is_scaling = kind == "multiply" or (kind == "divide" and not place)
        value = self._value(others[0]) if is_scaling else None
        return 1 / value if value and kind == "divide" else value

    def _addends(self, slot: Slot) -> Iterator[Slot]:
        """Yields the terms of a sum, since a layer may add its mask and bias together first."""
        function, arguments = self._builder.step(slot)
        if self._builder.kind_of(slot) == "add" or function == Cast("float32"):
            for argument in arguments:
                yield from self._addends(argument)
        else:
            yield slot
