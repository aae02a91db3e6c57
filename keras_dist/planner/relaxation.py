"""A fast lower bound on a plan's cost, and with it a ranking of each decision's strategies.

This is sequential tree-reweighted message passing (Kolmogorov, 2006), which approaches the bound
of the integer program's linear relaxation without writing that program down.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ROUNDS = 60
_SETTLED = 1e-5


class Link(NamedTuple):
    source: int
    target: int
    table: np.ndarray
    """The cost of each pair of the two decisions' strategies."""


class Estimate(NamedTuple):
    bound: float
    choices: list[int]
    beliefs: list[np.ndarray]
    """A score for each decision's strategies, lower for those that good plans tend to use."""


class Relaxation:
    def __init__(self, sizes: Sequence[int], links: Sequence[Link]) -> None:
        """No two links may join the same decisions."""
        self.tables: list[dict[int, np.ndarray]] = [{} for _ in sizes]
        """The cost tables by decision and neighbour, with a row per strategy of the decision."""
        for source, target, table in links:
            self.tables[source][target], self.tables[target][source] = table, table.T.copy()
        self._received = [
            {other: np.zeros(size) for other in own}
            for size, own in zip(sizes, self.tables, strict=True)
        ]

    def estimate(self, own: Sequence[np.ndarray]) -> Estimate:
        """Returns a bound and choices for these costs, warm-started from the last call."""
        bound = -np.inf
        for _ in range(_ROUNDS):
            self._sweep(own, 1)
            before, bound = bound, self._sweep(own, -1)
            if bound - before <= _SETTLED * abs(bound):
                break
        choices, beliefs = list[int](), []
        for decision, (costs, tables) in enumerate(zip(own, self.tables, strict=True)):
            received = self._received[decision]
            terms = (t[:, choices[n]] if n < decision else received[n] for n, t in tables.items())
            choices.append(int(np.argmin(costs + sum(terms))))
            beliefs.append(costs + sum(received.values()))
        return Estimate(bound, choices, beliefs)

    def _sweep(self, own: Sequence[np.ndarray], direction: int) -> float:
        bound = 0.0
        for decision in range(len(own))[::direction]:
            received, tables = self._received[decision], self.tables[decision]
            belief = own[decision] + sum(received.values())
            ahead = [other for other in tables if (other - decision) * direction > 0]
            share = 1 / max(len(ahead), len(tables) - len(ahead), 1)
            bound += (1 - share * len(ahead)) * belief.min()
            for other in ahead:
                message = ((share * belief - received[other])[:, None] + tables[other]).min(0)
                bound += (least := message.min())
                self._received[other][decision] = message - least
        return float(bound)
