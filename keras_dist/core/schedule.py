"""The circular schedule of a pipeline: which stage runs which blocks and microbatch, and when."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_TOLERATED_DELAY = 1.1
"""Each round sends every microbatch once more, so fewer rounds are worth a tenth of the time."""


class Place(NamedTuple):
    round: int
    stage: int
    turn: int
    """The position among the units that a stage runs in one tick."""


@dataclass(frozen=True)
class Schedule:
    """Microbatches pass through all stages `rounds` times, and advance one stage per tick.

    A unit is one period of the blocks' kinds: one block, or a local and a global attention block.
    """

    stages: int
    microbatches: int
    blocks: int
    period: int
    rounds: int

    @property
    def units(self) -> int:
        return math.ceil(self.blocks / self.period)

    @property
    def turns(self) -> int:
        """How many units a stage runs in one tick. Those past the last block are masked."""
        return math.ceil(self.units / (self.rounds * self.stages))

    @property
    def ticks(self) -> int:
        return self.rounds * self.microbatches + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a stage waits for the pipeline to fill or drain."""
        return (self.stages - 1) / self.ticks

    @property
    def slowdown(self) -> float:
        """The blocks that a stage runs, with the bubble and masked ones, over those it needs."""
        run = self.ticks * self.turns * self.period * self.stages
        return run / (self.blocks * self.microbatches)

    def place_of(self, unit: int) -> Place:
        chunk, turn = divmod(unit, self.turns)
        return Place(*divmod(chunk, self.stages), turn)

    def unit_at(self, place: Place) -> int:
        return (place.round * self.stages + place.stage) * self.turns + place.turn

    def __str__(self) -> str:
        rounds = f" in {self.rounds} rounds" * (self.rounds > 1)
        slots = self.rounds * self.stages * self.turns * self.period
        masked = f", and {slots - self.blocks} of {slots} places for blocks are empty"
        return (
            f"{self.blocks} blocks on {self.stages} stages{rounds}, for {self.microbatches} "
            f"microbatch{'es' * (self.microbatches > 1)}; the bubble is {self.bubble:.0%}"
            f"{masked * (slots > self.blocks)}"
        )


def schedule_for(stages: int, microbatches: int, blocks: int, period: int = 1) -> Schedule:
    """Returns the schedule with the fewest rounds among those that are about the fastest."""
    # With fewer microbatches than stages, the first is not back when a second round would begin.
    most = math.ceil(blocks / period / stages) if microbatches >= stages else 1
    options = [Schedule(stages, microbatches, blocks, period, n + 1) for n in range(most)]
    fastest = min(option.slowdown for option in options)
    return next(x for x in options if x.slowdown <= _TOLERATED_DELAY * fastest)
