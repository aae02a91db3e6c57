"""The integer program: one strategy for each decision, at least cost, within a memory limit."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import highspy
import numpy as np

from keras_dist.planner.memory import Memory

_JOINT_ENTRIES = 700
"""Up to this size a link is one table, which bounds the search better than one for each axis."""
_SMALL_PROGRAM = 3000
_GAP = 0.01


class Link(NamedTuple):
    source: int
    target: int
    tables: list[np.ndarray]
    """Their sum is the cost of each pair of the two decisions' strategies."""


@dataclass
class Costs:
    own: list[np.ndarray]
    links: list[Link]
    memory: Memory

    def seconds(self, choices: Sequence[int]) -> float:
        own = sum(costs[choice] for costs, choice in zip(self.own, choices, strict=True))
        pairs = (t[choices[a], choices[b]] for a, b, tables in self.links for t in tables)
        return float(own + sum(pairs))


class Solution(NamedTuple):
    choices: list[int]
    gap: float
    """No plan is faster than this one by more than this share."""
    fits: bool = True
    """If not, these choices need the least memory."""


def solve(costs: Costs, limit: int, starts: Sequence[list[int]], seconds: float) -> Solution:
    deadline = time.monotonic() + seconds
    moments = {costs.memory.peak(start)[1] for start in starts}
    fitting = [start for start in starts if costs.memory.peak(start)[0] <= limit]
    if not fitting:
        fitting = [_smallest(costs, moments)]
        if costs.memory.peak(fitting[0])[0] > limit:
            return Solution(fitting[0], 0, fits=False)
    best = min((_polished(costs, start, limit) for start in fitting), key=costs.seconds)
    unit = costs.seconds(best) / 1e3 or 1
    program = _Program([own / unit for own in costs.own])
    for link in costs.links:
        program.add_link(link, unit)
    bound = 0.0
    # The limit is imposed only at the moments that some candidate has shown to be the fullest.
    while (left := deadline - time.monotonic()) > 0:
        for moment in sorted(moments):
            program.limit_memory(*costs.memory.at(moment), limit)
        found, bound = program.run(best, left)
        if found is None:
            break
        peak, moment = costs.memory.peak(found)
        if peak <= limit:
            best = min(best, _polished(costs, found, limit), key=costs.seconds)
            break
        program.exclude(found)
        moments = {moment}
    total = costs.seconds(best)
    return Solution(best, min(max(1 - bound * unit / total, 0), 1) if total else 0)


def _smallest(costs: Costs, moments: set[int]) -> list[int]:
    """Adds the moments that decide it."""
    while True:
        program = _Program([np.zeros(len(own)) for own in costs.own])
        rows = [costs.memory.at(moment)[0] for moment in sorted(moments)]
        unit = max(sum(nbytes.min() for nbytes in row.values()) for row in rows) / 1e3 or 1
        (peak,) = program.add_columns([1.0])
        for row in rows:
            columns, sizes = program.terms(row)
            program.add_row([*columns, peak], [*(sizes / unit), -1], -math.inf, 0)
        choices: Any = program.run(None, math.inf, exact=True)[0]
        moment = costs.memory.peak(choices)[1]
        if moment in moments:
            return choices
        moments.add(moment)


def _polished(costs: Costs, start: Sequence[int], limit: int) -> list[int]:
    """Changes one decision at a time while that helps, which settles what the gap leaves open."""
    choices = list(start)
    around: list[list[tuple[int, np.ndarray]]] = [[] for _ in choices]
    for source, target, tables in costs.links:
        table = np.sum(tables, 0)
        around[source].append((target, table.T))
        around[target].append((source, table))
    improved = True
    while improved:
        improved = False
        for decision, now in enumerate(choices):
            local = costs.own[decision] + sum(t[choices[other]] for other, t in around[decision])
            choices[decision] = int(local.argmin())
            is_better = local[choices[decision]] < local[now] * (1 - 1e-9)
            if is_better and costs.memory.peak(choices)[0] <= limit:
                improved = True
            else:
                choices[decision] = now
    return choices


class _Table(NamedTuple):
    """Strategies that cost the same against all others share a row or column."""

    costs: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


def _reduced(table: np.ndarray) -> _Table:
    table, rows = np.unique(table, axis=0, return_inverse=True)
    table, columns = np.unique(table, axis=1, return_inverse=True)
    return _Table(table, rows.ravel(), columns.ravel())


def _tables(link: Link) -> Iterator[_Table]:
    joint = _reduced(np.sum(link.tables, 0))
    if joint.costs.size > _JOINT_ENTRIES:
        parts: dict[bytes, np.ndarray] = {}
        for table in link.tables:
            _, rows, columns = _reduced(table)
            key = rows.tobytes() + columns.tobytes()
            parts[key] = parts.get(key, 0) + table
        apart = list(map(_reduced, parts.values()))
        if sum(part.costs.size for part in apart) < joint.costs.size:
            yield from apart
            return
    yield joint


class _Program:
    def __init__(self, own: Sequence[np.ndarray]) -> None:
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._count = 0
        self._pairs: list[tuple[Link, _Table, np.ndarray]] = []
        self._strategies = list(map(self.add_columns, own))
        kinds = np.full(self._count, highspy.HighsVarType.kInteger.value, np.uint8)
        self._highs.changeColsIntegrality(self._count, np.arange(self._count, dtype=np.int32), kinds)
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
        """A variable for each pair, whose sums along both sides are the two decisions."""
        for table in _tables(link):
            if not table.costs.any():
                continue
            pairs = self.add_columns(table.costs.ravel() / unit).reshape(table.costs.shape)
            self._pairs.append((link, table, pairs))
            sides = ((link.source, table.rows, pairs), (link.target, table.columns, pairs.T))
            for decision, labels, lines in sides:
                for label, line in enumerate(lines):
                    members = self._strategies[decision][labels == label]
                    self.add_row([*line, *members], [1] * len(line) + [-1] * len(members), 0, 0)

    def terms(self, added: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        columns = [self._strategies[decision] for decision in added]
        return np.concatenate([[], *columns]), np.concatenate([[], *added.values()])

    def limit_memory(self, added: dict[int, np.ndarray], constant: int, limit: int) -> None:
        columns, sizes = self.terms(added)
        if sum(nbytes.max() for nbytes in added.values()) + constant > limit:
            self.add_row(columns, sizes * 1e3 / limit, -math.inf, (limit - constant) * 1e3 / limit)

    def exclude(self, choices: Sequence[int]) -> None:
        """So that rounding cannot bring back a candidate that is a few bytes too large."""
        columns = [own[choice] for own, choice in zip(self._strategies, choices, strict=True)]
        self.add_row(columns, np.ones(len(columns)), -math.inf, len(columns) - 1)

    def run(
        self, start: Sequence[int] | None, seconds: float, exact: bool = False
    ) -> tuple[list[int] | None, float]:
        """The best choices found, and a lower bound on the cost of any."""
        highs = self._highs
        highs.setOptionValue("time_limit", float(seconds))
        highs.setOptionValue("mip_rel_gap", 0.0 if exact or self._count < _SMALL_PROGRAM else _GAP)
        if start is not None:
            values = np.zeros(self._count)
            values[[own[choice] for own, choice in zip(self._strategies, start, strict=True)]] = 1
            for link, table, pairs in self._pairs:
                values[pairs[table.rows[start[link.source]], table.columns[start[link.target]]]] = 1
            highs.setSolution(self._count, np.arange(self._count, dtype=np.int32), values)
        highs.run()
        solution, bound = highs.getSolution(), max(highs.getInfo().mip_dual_bound, 0)
        if not solution.value_valid:
            return None, bound
        values = np.array(solution.col_value)
        return [int(values[columns].argmax()) for columns in self._strategies], bound
