"""Picks one strategy for each decision, at the least cost within a memory limit.

HiGHS solves a small problem whole. For a large one it gets the strategies that the relaxation ranks
first, and more while that helps. The gap is then measured against the relaxation's bound.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_dist.planner.memory import Memory
from keras_dist.planner.program import Program
from keras_dist.planner.relaxation import Estimate, Link, Relaxation

_FEW_PAIRS = 20_000
_FIRST_SHORTLIST = 4
_GOOD_GAP = 0.01
_PRICES_TRIED = 10
_LEAST_SECONDS = 5


@dataclass
class Costs:
    own: list[np.ndarray]
    links: list[Link]
    memory: Memory

    def seconds(self, choices: Sequence[int]) -> float:
        own = sum(costs[choice] for costs, choice in zip(self.own, choices, strict=True))
        return float(own + sum(table[choices[a], choices[b]] for a, b, table in self.links))


class Solution(NamedTuple):
    choices: list[int]
    gap: float
    """The optimality gap: no plan is faster by more than this share."""
    fits: bool = True
    """Whether the choices fit the limit. If not, they are those that need the least memory."""


def solve(costs: Costs, limit: int, starts: Sequence[list[int]], seconds: float) -> Solution:
    search = _Search(costs, limit, time.monotonic() + seconds)
    search.consider(starts)
    if search.best is None:
        search.consider([smallest := _smallest(costs, search.moments, starts[-1], seconds)])
        if search.best is None:
            return Solution(smallest, 0, fits=False)
    most = max(map(len, costs.own), default=1)
    is_small = sum(link.table.size for link in costs.links) <= _FEW_PAIRS
    estimates = [] if is_small else search.relax()
    length = most if is_small else _FIRST_SHORTLIST
    while costs.own and search.seconds_left > 0:
        before = search.gap
        search.run(estimates, length, is_whole=length >= most)
        stalls = length > _FIRST_SHORTLIST and search.gap > before - _GOOD_GAP / 10
        if length >= most or search.gap <= _GOOD_GAP or stalls:
            break
        length *= 2
    return Solution(search.best, search.gap)


class _Search:
    def __init__(self, costs: Costs, limit: int, deadline: float) -> None:
        self._costs, self._limit, self._deadline = costs, limit, deadline
        self._relaxation = Relaxation(list(map(len, costs.own)), costs.links)
        self.best: Any = None
        self._bound = 0.0
        self.moments: set[int] = set()
        """The moments at which the limit is imposed: those where some candidate peaked."""

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def gap(self) -> float:
        total = self._costs.seconds(self.best)
        return min(max(1 - self._bound / total, 0), 1) if total else 0

    def consider(self, candidates: Iterable[list[int]]) -> bool:
        """Keeps the best candidate that fits, and returns whether all of them fit."""
        fit = True
        for choices in candidates:
            peak, moment = self._costs.memory.peak(choices)
            self.moments.add(moment)
            if peak <= self._limit:
                rivals = filter(None, (self.best, self._polished(choices)))
                self.best = min(rivals, key=self._costs.seconds, default=choices)
            fit &= peak <= self._limit
        return fit

    def _polished(self, start: Sequence[int]) -> list[int]:
        """Returns the choices, improved one decision at a time while that helps."""
        choices, improved = list(start), True
        while improved:
            improved = False
            for decision, now in enumerate(choices):
                around = self._relaxation.tables[decision].items()
                local = self._costs.own[decision] + sum(t[:, choices[n]] for n, t in around)
                choices[decision] = int(local.argmin())
                is_better = local[choices[decision]] < local[now] * (1 - 1e-9)
                if is_better and self._costs.memory.peak(choices)[0] <= self._limit:
                    improved = True
                else:
                    choices[decision] = now
        return choices

    def relax(self) -> list[Estimate]:
        """Bisects a price on memory, and returns the last estimates that do and do not fit."""
        costs, price, low, high = self._costs, 0.0, 0.0, math.inf
        nearest: dict[bool, Estimate] = {}
        moment = costs.memory.peak(self.best)[1]
        for _ in range(_PRICES_TRIED):
            added, constant = costs.memory.at(moment)
            own = [x + price * added.get(decision, 0) for decision, x in enumerate(costs.own)]
            estimate = self._relaxation.estimate(own)
            self._bound = max(self._bound, estimate.bound - price * (self._limit - constant))
            nearest[fits := self.consider([estimate.choices])] = estimate
            if (fits and not price) or self.seconds_left <= 0:
                break
            moment = moment if fits else costs.memory.peak(estimate.choices)[1]
            low, high = (low, price) if fits else (price, high)
            first = 0.05 * costs.seconds(self.best) / self._limit
            price = (low + high) / 2 if high < math.inf else max(4 * price, first)
        return list(nearest.values())

    def run(self, estimates: Sequence[Estimate], length: int, is_whole: bool) -> None:
        costs, allowed = self._costs, []
        for decision, own in enumerate(costs.own):
            ranked = [np.argsort(e.beliefs[decision], kind="stable")[:length] for e in estimates]
            chosen = [self.best[decision], *(e.choices[decision] for e in estimates)]
            allowed.append(np.arange(len(own)) if is_whole else np.unique(np.r_[chosen, *ranked]))
        unit = costs.seconds(self.best) / 1e3 or 1
        program, start = Program([own / unit for own in costs.own], allowed), self.best
        for link in costs.links:
            program.add_link(link, unit)
        imposed: set[int] = set()
        while self.seconds_left > 0:
            for moment in sorted(self.moments - imposed):
                program.limit_memory(*costs.memory.at(moment), self._limit)
            imposed |= self.moments
            found, bound = program.run(start, self.seconds_left, _GOOD_GAP / 2 if estimates else 0)
            self._bound = max(self._bound, bound * unit * is_whole)
            if found is None or self.consider([found]):
                return
            program.exclude(found)


def _smallest(costs: Costs, moments: set[int], fallback: list[int], seconds: float) -> list[int]:
    """Returns the choices with the lowest peak, and adds the peaks that it meets to `moments`."""
    deadline = time.monotonic() + max(seconds, _LEAST_SECONDS)  # There is no plan without this.
    nothing = [np.zeros(len(own)) for own in costs.own]
    while True:
        program = Program(nothing, [np.arange(len(own)) for own in nothing])
        rows = [costs.memory.at(moment)[0] for moment in sorted(moments)]
        unit = max(sum(nbytes.min() for nbytes in row.values()) for row in rows) / 1e3 or 1
        (peak,) = program.add_columns([1.0])
        for row in rows:
            columns, sizes = program.terms(row)
            program.add_row([*columns, peak], [*(sizes / unit), -1], -math.inf, 0)
        choices = fallback = program.run(None, max(deadline - time.monotonic(), 0))[0] or fallback
        moment = costs.memory.peak(choices)[1]
        if moment in moments or time.monotonic() > deadline:
            return choices
        moments.add(moment)
