"""The planner's integer program in HiGHS: a variable per strategy, and per linked pair of them."""

import math
from collections.abc import Sequence
from typing import Any

import highspy
import numpy as np

from keras_dist.planner.relaxation import Link


class Program:
    def __init__(self, own: Sequence[np.ndarray], allowed: Sequence[np.ndarray]) -> None:
        """`own` has each decision's costs, and `allowed` its permitted strategies, sorted."""
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._allowed, self._count = allowed, 0
        self._pairs: list[tuple[Link, np.ndarray, np.ndarray, np.ndarray]] = []
        self._strategies = [self.add_columns(x[some]) for x, some in zip(own, allowed, strict=True)]
        kinds = np.full(self._count, highspy.HighsVarType.kInteger.value, np.uint8)
        indices = np.arange(self._count, dtype=np.int32)
        self._highs.changeColsIntegrality(self._count, indices, kinds)
        for columns in self._strategies:
            self.add_row(columns, np.ones(len(columns)), 1, 1)

    def add_columns(self, costs: Any) -> np.ndarray:
        count = len(costs)
        columns = np.arange(self._count, self._count + count, dtype=np.int32)
        self._highs.addVars(count, np.zeros(count), np.full(count, math.inf))
        self._highs.changeColsCost(count, columns, np.asarray(costs, float))
        self._count += count
        return columns

    def add_row(self, columns: Any, factors: Any, low: float, high: float) -> None:
        indices = np.asarray(columns, np.int32)
        self._highs.addRow(low, high, len(indices), indices, np.asarray(factors, float))

    def add_link(self, link: Link, unit: float) -> None:
        """Adds a link's cost, with a variable per strategy pair. Equal rows or columns merge."""
        table = link.table[np.ix_(self._allowed[link.source], self._allowed[link.target])]
        if not table.any():
            return
        table, rows = np.unique(table, axis=0, return_inverse=True)
        table, columns = np.unique(table, axis=1, return_inverse=True)
        rows, columns = rows.ravel(), columns.ravel()
        pairs = self.add_columns(table.ravel() / unit).reshape(table.shape)
        self._pairs.append((link, rows, columns, pairs))
        sides = (link.source, rows, pairs), (link.target, columns, pairs.T)
        for decision, labels, lines in sides:
            for label, line in enumerate(lines):
                members = self._strategies[decision][labels == label]
                self.add_row([*line, *members], [1] * len(line) + [-1] * len(members), 0, 0)

    def terms(self, added: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        columns = [self._strategies[decision] for decision in added]
        factors = [values[self._allowed[decision]] for decision, values in added.items()]
        return np.concatenate([[], *columns]), np.concatenate([[], *factors])

    def limit_memory(self, added: dict[int, np.ndarray], constant: int, limit: int) -> None:
        columns, sizes = self.terms(added)
        if sum(nbytes.max() for nbytes in added.values()) + constant > limit:
            self.add_row(columns, sizes * 1e3 / limit, -math.inf, (limit - constant) * 1e3 / limit)

    def _places(self, choices: Sequence[int]) -> list[int]:
        return [int(np.searchsorted(a, c)) for a, c in zip(self._allowed, choices, strict=True)]

    def _columns(self, choices: Sequence[int]) -> list[int]:
        return [own[at] for own, at in zip(self._strategies, self._places(choices), strict=True)]

    def exclude(self, choices: Sequence[int]) -> None:
        """Forbids these choices, which rounding could let through a few bytes over the limit."""
        self.add_row(self._columns(choices), np.ones(len(choices)), -math.inf, len(choices) - 1)

    def run(
        self, start: Sequence[int] | None, seconds: float, gap: float = 0
    ) -> tuple[list[int] | None, float]:
        """Returns the best choices found, if any, and a lower bound on the cost."""
        highs = self._highs
        highs.setOptionValue("time_limit", float(seconds))
        highs.setOptionValue("mip_rel_gap", float(gap))
        if start is not None:
            values, at = np.zeros(self._count), self._places(start)
            values[self._columns(start)] = 1
            for link, rows, columns, pairs in self._pairs:
                values[pairs[rows[at[link.source]], columns[at[link.target]]]] = 1
            highs.setSolution(self._count, np.arange(self._count, dtype=np.int32), values)
        highs.run()
        solution, bound = highs.getSolution(), max(highs.getInfo().mip_dual_bound, 0)
        if not solution.value_valid:
            return None, bound
        values = np.array(solution.col_value)
        decisions = zip(self._allowed, self._strategies, strict=True)
        return [int(allowed[values[columns].argmax()]) for allowed, columns in decisions], bound
