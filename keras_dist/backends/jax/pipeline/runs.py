"""Finds the runs of blocks that can be stages: each feeds the next, and their kinds repeat."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from keras_dist.backends.jax.flops import Equation, Jaxpr
from keras_dist.backends.jax.jaxprs import BLOCK, Fingerprints, variables_of
from keras_dist.backends.jax.loops import LONGEST_PERIOD
from keras_dist.backends.jax.pipeline.lanes import Lanes, is_float
from keras_dist.backends.jax.pipeline.segments import CannotCarryError, Program, Segment, Segments

MARK = "pipeline_block_"


class Link(NamedTuple):
    """What one segment passes to the next: places among its outputs, and the other's operands."""

    gives: tuple[int, ...]
    takes: tuple[int, ...]


class Run(NamedTuple):
    segments: list[Segment]
    links: list[Link]
    """The link after each segment of a period."""


class _Flow:
    """Which values of a trace depend on the activations that each block gives."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.equations, self.blocks = jaxpr.eqns, dict[int, int]()
        """`blocks` maps a block's number to its place among the equations."""
        for place, equation in enumerate(jaxpr.eqns):
            if equation.params.get("name") == BLOCK:
                found = re.search(MARK + r"(\d+)", str(equation.source_info.name_stack))
                self.blocks |= {int(found[1]): place} if found else {}
        self._numbers = {place: number for number, place in self.blocks.items()}
        self.bits: dict[core.Var, int] = {}

    def call(self, number: int) -> Equation:
        return self.equations[self.blocks[number]]

    def of(self, atoms: Sequence[Any]) -> int:
        """Returns a bit for each block that these values depend on."""
        return functools.reduce(int.__or__, (self.bits.get(x, 0) for x in variables_of(atoms)), 0)

    def follow(self, late_outputs: Any) -> None:
        for place, equation in enumerate(self.equations):
            bits, outputs = self.of(equation.invars), equation.outvars
            if (number := self._numbers.get(place)) is not None:
                bits, outputs = bits | 1 << number, [outputs[n] for n in late_outputs(number)]
            self.bits.update(dict.fromkeys(outputs, bits))

    def between(self, number: int, following: int) -> list[Equation]:
        """Returns a block's call, and the ops on the way from it to another block."""
        needed, found = set(variables_of(self.call(following).invars)), []
        for equation in reversed(self.equations[self.blocks[number] + 1 : self.blocks[following]]):
            if self.of(equation.invars) >> number & 1 and not needed.isdisjoint(equation.outvars):
                found.append(equation)
                needed.update(variables_of(equation.invars))
        return [self.call(number), *found[::-1]]

    def continued_like(self, number: int, others: list[Equation]) -> list[Equation]:
        """Returns a block's call, and as many of the ops after it as match `others`."""
        found, made, key = [self.call(number)], set(self.call(number).outvars), Fingerprints().of_op
        for equation in self.equations[self.blocks[number] + 1 :]:
            own = [x for x in variables_of(equation.invars) if self.of([x]) >> number & 1]
            if len(found) == len(others):
                break
            if own and made.issuperset(own) and key(equation) == key(others[len(found)]):
                found.append(equation)
                made.update(equation.outvars)
        return found


class Runs:
    def __init__(self, whole: Program, part: Program, names: Sequence[str], lanes: Lanes) -> None:
        self._whole, self._names, self._lanes = whole, names, lanes
        self._segments, self._flows = (
            Segments(whole, part, lanes),
            (_Flow(whole.jaxpr), _Flow(part.jaxpr)),
        )
        self._flow = self._flows[0]
        if odd := self._flow.blocks.keys() ^ self._flows[1].blocks.keys():
            raise CannotCarryError(
                names[min(min(odd), len(names) - 1)], "it runs only for some sizes of batch"
            )
        self.alone = {
            n: self._segments.make(names[n], *([flow.call(n)] for flow in self._flows))
            for n in self._flow.blocks
        }
        late_outputs = functools.cache(self._late_outputs)
        for flow in self._flows:
            flow.follow(late_outputs)

    def late_operands(self, segment: Segment) -> int:
        """Returns a bit for each input that is an activation, or that a block has computed."""
        rows, whole = self._lanes.cut.rows, self._whole
        twins = {
            id(x): own for x, own in zip(segment.operands, segment.code.open.invars, strict=True)
        }

        def is_late(x: Any) -> bool:
            if x in whole.weights or x in whole.constants:
                return False
            has_rows = x.aval.shape != twins[id(x)].aval.shape
            has_rows |= self._lanes.cut.size == rows and x.aval.ndim > 0
            return bool(self._flow.of([x])) or (has_rows and is_float(x.aval))

        return sum(is_late(x) << place for place, x in enumerate(segment.inputs))

    def _late_outputs(self, number: int) -> list[int]:
        """The others, such as masks and seeds, are computed ahead of the pipeline."""
        segment = self.alone[number]
        code, late = segment.code, self.late_operands(segment)
        return [n for n, x in enumerate(code.whole.jaxpr.outvars) if code.is_late(x, late)]

    def is_late(self, var: core.Var) -> bool:
        return bool(self._flow.of([var]))

    def __iter__(self) -> Iterator[Run]:
        for chain in self._chains():
            joined = [
                self._segments.make(self._names[a], *(flow.between(a, b) for flow in self._flows))
                for a, b in itertools.pairwise(chain)
            ]
            start = 0
            while start < len(chain) - 1:
                periods = range(1, min(LONGEST_PERIOD, len(chain) - start) + 1)
                options = filter(
                    None, (self._longest(chain[start:], joined[start:], n) for n in periods)
                )
                # Kinds that never repeat are a run only if there are just two blocks.
                own = [
                    x
                    for x in options
                    if len(x.segments) > len(x.links) or (len(x.segments) == len(chain) == 2)
                ]
                best = max(
                    own,
                    key=lambda x: len(x.segments) - -len(x.segments) % len(x.links),
                    default=None,
                )
                if best:
                    self._check(best, chain[start:])
                    yield best
                start += len(best.segments) if best else 1

    def _chains(self) -> list[list[int]]:
        chains: list[list[int]] = []
        for number in self._flow.blocks:
            bits = self._flow.of(self._flow.call(number).invars)
            chain = next((x for x in reversed(chains) if x[-1] == bits.bit_length() - 1), None)
            if chain is None:
                chains.append(chain := [])
            chain.append(number)
        return chains

    def _longest(self, chain: list[int], joined: list[Segment], period: int) -> Run | None:
        kinds, end = [self.alone[number].kind for number in chain], period
        while end < len(chain) and kinds[end] == kinds[end - period]:
            if end > period and joined[end - 1].kind != joined[end - 1 - period].kind:
                break
            end += 1
        last = self.alone[chain[end - 1]]
        if end > period:
            like = chain[end - 1 - period : end - period + 1]
            both = [x.continued_like(chain[end - 1], x.between(*like)) for x in self._flows]
            last = self._segments.make(last.name, *both) if len(both[0]) == len(both[1]) else last
        is_alike = end <= period or last.kind == joined[end - 1 - period].kind
        segments = joined[: end - 1] + [last] * is_alike
        links = list(itertools.starmap(self._link, itertools.pairwise(segments)))
        odd = (n for n in range(period, len(links)) if links[n] != links[n - period])
        segments = segments[: next(odd, len(links)) + 1]
        if len(segments) < max(period, 2):
            return None
        links = (links * period)[:period]  # With no second period, any link of those types will do.
        types = [
            _types(a.code.open.outvars, b.gives) for a, b in zip(segments, links, strict=False)
        ]
        types += [_types(segments[n].code.open.invars, links[n - 1].takes) for n in range(period)]
        return Run(segments, links) if types.count(types[0]) == len(types) else None

    def _link(self, first: Segment, second: Segment) -> Link:
        made = {id(x): place for place, x in enumerate(first.outputs) if self.is_late(x)}
        takes = tuple(place for place, x in enumerate(second.operands) if id(x) in made)
        return Link(tuple(made[id(second.operands[place])] for place in takes), takes)

    def _check(self, run: Run, chain: list[int]) -> None:
        cut, inside = self._lanes.cut, 1 << chain[0]
        for number, (before, segment) in zip(
            chain[1:], itertools.pairwise(run.segments), strict=False
        ):
            made = set(before.outputs)
            for x, own in zip(segment.operands, segment.code.open.invars, strict=True):
                if not isinstance(x, core.Var) or not (bits := self._flow.of([x]) & inside):
                    continue
                source = self._names[bits.bit_length() - 1]
                if x not in made:
                    fault = f"it takes a result of {source!r}, which skips the blocks between them"
                    raise CannotCarryError(segment.name, fault)
                if (shape := own.aval.shape) == getattr(
                    x.aval, "shape", None
                ) and cut.size < cut.rows:
                    fault = f"its input of shape {shape} from {source!r} has no rows"
                    raise CannotCarryError(segment.name, fault)
            inside |= 1 << number


def _types(atoms: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [(atoms[n].aval.shape, atoms[n].aval.dtype) if n < len(atoms) else None for n in places]
