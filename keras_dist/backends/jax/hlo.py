"""Reading a compiled XLA program's text: its collectives, and the compiler's count of cycles."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.-]+ = (.*?) ([a-z][a-z-]*)\(")
_CALLEE = re.compile(r"\b(calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_NAME = re.compile(r"%[\w.-]+")
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=|ensions":)[{[]([^]}]*)')
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class _Instruction(NamedTuple):
    result: str
    opcode: str
    line: str
    computation: str
    runs: int


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[str]] = {}
        self._entry = ""
        lines: list[str] = []
        for line in text.splitlines():
            if header := _HEADER.match(line):
                lines = self._computations[header[2]] = []
                self._entry = header[2] if header[1] else self._entry
            else:
                lines.append(line)

    @functools.cached_property
    def _instructions(self) -> list[_Instruction]:
        return list(self._walk(self._entry))

    def _walk(self, computation: str, runs: int = 1) -> Iterator[_Instruction]:
        for line in self._computations.get(computation, ()):
            if match := _INSTRUCTION.match(line):
                yield _Instruction(match[1], match[2], line, computation, runs)
                trips = self._trips(line) if match[2] == "while" else 1
                for _, names in _CALLEE.findall(line):
                    for name in re.findall(r"[\w.-]+", names):
                        yield from self._walk(name, runs * trips)

    def _trips(self, loop: str) -> int:
        """A loop whose length depends on data counts once."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)"', loop):
            return int(known[1])
        name = re.findall(r"condition=%?([\w.-]+)", loop)[0]
        condition = "\n".join(self._computations.get(name, ()))
        bounds = re.findall(r"[su]\d+\[\]\S* constant\((\d+)\)", condition)
        return int(bounds[0]) if len(bounds) == 1 and "direction=LT" in condition else 1

    def cycles(self) -> int:
        """The TPU compiler's estimates, summed. They omit Pallas kernels, and ignore overlap."""
        return sum(
            int(cycles) * instruction.runs
            for instruction in self._instructions
            for cycles in re.findall(r'"estimated_cycles":"(\d+)"', instruction.line)
        )

    def product_flops(self) -> float:
        """Of one device's matrix products, for a compiler that gives no cost analysis."""
        shapes, flops = {}, 0.0
        for instruction in self._instructions:
            array = _ARRAY.search(instruction.result)
            shape = shapes[_NAME.findall(instruction.line)[0]] = _numbers(array and array[3])
            summed = _CONTRACTED.search(instruction.line)
            if summed and instruction.opcode in ("dot", "custom-call"):
                operand = shapes[_NAME.findall(instruction.line)[1]]
                depth = math.prod(operand[dim] for dim in _numbers(summed[1]))
                flops += 2.0 * math.prod(shape) * depth * instruction.runs
        return flops

    def overlapping_share(self) -> float:
        """Of a GPU program's collective bytes, those that travel while something is computed."""
        sizes = Counter[bool]()
        for instruction in _distinct(self._instructions):
            overlaps = instruction.opcode.endswith("-start")
            overlaps &= '"is_sync":true' not in instruction.line
            is_result_smaller = instruction.opcode == "reduce-scatter"
            scale = len(_groups(instruction.line)[0]) if is_result_smaller else 1
            sizes[overlaps] += _bytes_of(instruction) * scale * instruction.runs
        return sizes[True] / (sizes.total() or 1)

    def collectives(self, mesh: Mesh, slices: Sequence[int]) -> list[CollectiveUse]:
        """`slices` has the slice of each of the mesh's devices."""
        # A program for several TPU slices numbers the devices of one, and reaches the others
        # through the host.
        per_slice = any("_xla_megascale" in instruction.line for instruction in self._instructions)
        numbered = [i for i, own in enumerate(slices) if not per_slice or own == slices[0]]
        counts: Counter[tuple[str, Axes, bool]] = Counter()
        sizes = counts.copy()
        for instruction in _distinct(self._instructions):
            if instruction.opcode.startswith(("send", "recv")):
                kind = _megascale(instruction.line, "transfer_type").lower().replace("_", "-")
                groups = [_peers_in_other_slices(instruction.line, slices)]
            else:
                kind = instruction.opcode.removesuffix("-start")
                groups = [[numbered[i] for i in own] for own in _groups(instruction.line)]
                groups = groups or [numbered]
            nbytes = _bytes_of(instruction)
            if instruction.opcode == "reduce-scatter":
                nbytes *= len(groups[0])
            if kind == "all-reduce" and instruction.computation.startswith("all-reduce-scatter"):
                kind = "reduce-scatter"
            crosses = any(len({slices[i] for i in group}) > 1 for group in groups)
            key = (kind, _axes_within(mesh, groups), crosses)
            if any(len(group) > 1 for group in groups):  # Over axes of size one nothing travels.
                counts[key] += instruction.runs
                sizes[key] += nbytes * instruction.runs
        return [CollectiveUse(*key, counts[key], nbytes) for key, nbytes in sizes.most_common()]


def _distinct(instructions: Sequence[_Instruction]) -> Iterator[_Instruction]:
    """A collective that overlaps other work is repeated in each fusion that carries it on."""
    seen = set()
    for instruction in instructions:
        if instruction.opcode.removesuffix("-start") in _KINDS:
            chain = re.search(r'chain_id="(\d+)"', instruction.line)
            if not chain or chain[1] not in seen:
                seen.add(chain and chain[1])
                yield instruction
        elif instruction.opcode == "recv" and _megascale(instruction.line, "transfer_type"):
            yield instruction


def _megascale(line: str, field: str) -> str:
    return "".join(re.findall(rf'_xla_megascale_{field}="([^"]*)"', line))


def _peers_in_other_slices(line: str, slices: Sequence[int]) -> list[int]:
    """The first device of each slice in the first group. The text numbers slices from one."""
    firsts = [slices.index(own) for own in dict.fromkeys(slices)]
    named = re.match(r"\{([\d,]+)\}x", _megascale(line, "target"))
    peers = [firsts[(number - 1) % len(firsts)] for number in _numbers(named[1])] if named else []
    return peers if len(peers) > 1 else firsts


def _numbers(text: str | None) -> list[int]:
    return list(map(int, re.findall(r"\d+", text or "")))


def _groups(line: str) -> list[list[int]]:
    """XLA lists groups, or cuts them from a transposed range, or names axes of a mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]*\},?)*)\}", line):
        return [_numbers(group) for group in re.findall(r"\{([\d,]+)\}", listed[1])]
    if cut := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", line):
        return _range(cut[2], cut[3]).reshape(_numbers(cut[1])).tolist()
    named = re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", line)
    if named is None:
        return []
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", named[1])}
    ids = np.arange(math.prod(sizes.values()))
    if order := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", named[2]):
        ids = _range(order[1], order[2]).ravel()
    elif _numbers(named[2]):
        ids = np.array(_numbers(named[2]))
    position = dict(zip(sizes, np.indices(tuple(sizes.values())), strict=True))
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", named[3]):
        count = int(size or sizes[name])
        stride = sizes[name] // int(before or 1) // count
        position[name] = position[name] - position[name] // stride % count * stride
    labels = np.ravel_multi_index(tuple(position.values()), tuple(sizes.values())).ravel()
    return [ids[labels == label].tolist() for label in np.unique(labels)]


def _range(shape: str, order: str | None) -> np.ndarray:
    sizes = _numbers(shape)
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(_numbers(order) or None)


def _bytes_of(instruction: _Instruction) -> int:
    def total(text: str) -> int:
        arrays = _ARRAY.findall(text)
        return sum(math.prod(_numbers(dims)) * int(bits or 8) // 8 for _, bits, dims in arrays)

    opcode = instruction.opcode
    if opcode == "all-reduce-start" or not (opcode.endswith("-start") or opcode == "recv"):
        return total(instruction.result)
    # These give a tuple of their operands, their results and some bookkeeping.
    inside = re.sub(r"\{[^}]*\}", "", instruction.result).removeprefix("(")
    return max(map(total, re.findall(r"\([^)]*\)|\w+\[[\d,]*\]", inside)))


def _axes_within(mesh: Mesh, groups: Sequence[Sequence[int]]) -> Axes:
    return tuple(
        name
        for name in mesh.axis_names
        if any(len({mesh.positions[device][name] for device in group}) > 1 for group in groups)
    )
