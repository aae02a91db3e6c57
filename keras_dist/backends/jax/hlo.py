"""Reading a compiled XLA program's text: its collectives, FLOPs and bytes."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_dist.backends.jax.flops import DECODING, FIRST_BRANCH, KERNEL_SCOPE, TRIPS_SCOPE
from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][a-z-]*)\(([^)]*)")
_CALLEE = re.compile(r"\b(calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=|ensions":)[{[]([^]}]*)')
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    line: str
    computation: str
    runs: float = 1

    @property
    def scheduling_name(self) -> str:
        """The instruction's name when the program was scheduled."""
        return _attribute(self.line, "scheduling_name") or self.name

    @property
    def is_synchronous(self) -> bool:
        return '"is_sync":true' in self.line

    @property
    def kernel_scope(self) -> str:
        """A `priced` kernel call's name scopes, up to the one with its FLOPs. Otherwise empty."""
        scopes = _attribute(self.line, "op_name") if self.opcode == "custom-call" else ""
        is_kernel = re.search("cudnn.fmha|mosaic_gpu", _attribute(self.line, "custom_call_target"))
        return scopes[: found.end()] if is_kernel and (found := KERNEL_SCOPE.search(scopes)) else ""


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        self._entry = name = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                self._computations[name := header[2]] = {}
                self._entry = name if header[1] else self._entry
            elif name and (match := _INSTRUCTION.match(line)):
                own = Instruction(match[1], match[2], match[3], _NAME.findall(match[4]), line, name)
                self._computations[name][own.name] = own

    def instructions_of(self, computation: str | None = None) -> list[Instruction]:
        """Returns a computation's instructions in execution order, by default the entry's."""
        return list(self._computations.get(computation or self._entry, {}).values())

    def bodies_of(self, caller: Instruction) -> list[tuple[str, float]]:
        """Returns the computations that `caller` calls, each with its typical number of runs."""
        names = [x for _, own in _CALLEE.findall(caller.line) for x in re.findall(r"[\w.-]+", own)]
        scopes = _attribute(caller.line, "op_name")
        if caller.opcode == "conditional":
            is_first = scopes.removesuffix("/cond").endswith(FIRST_BRANCH)
            return [(names[0], 1)] if is_first else [(name, 1 / len(names)) for name in names]
        return [(name, self._trips(caller) if caller.opcode == "while" else 1) for name in names]

    def collective_in(self, each: Instruction) -> Instruction | None:
        """Returns the collective that an instruction is or starts, if any."""
        inner = self._inside(each) if each.opcode.endswith("-start") else []
        return next((x for x in (each, *inner) if x.opcode.removesuffix("-start") in _KINDS), None)

    def has_nested_collective(self) -> bool:
        """Whether a loop, a branch or a call has a collective."""
        return any(x.opcode in _KINDS and x.computation != self._entry for x in self._instructions)

    def operand_types(self, each: Instruction) -> str:
        return " ".join(x.result for x in self._operands(each))

    def flops_of(self, each: Instruction) -> float:
        """Returns an instruction's matmul FLOPs, including those inside a fusion."""
        return sum(map(self._own_flops, (each, *self._inside(each))))

    def bytes_moved(self, each: Instruction) -> int:
        """Returns the bytes read and written. Slices are read in part and updated in place."""
        inner = self._inside(each)
        opcodes = {x.opcode for x in (each, *inner)}
        last = inner[-1] if each.opcode.endswith("-start") and inner else each
        result = _total_bytes(last.result)
        sizes = [_total_bytes(x.result) for x in self._operands(each)]
        if "dynamic-update-slice" in opcodes:
            return 2 * sum(size for size in sizes if size < result)
        is_part = opcodes & {"dynamic-slice", "slice", "gather"} and not opcodes & {"reduce", "dot"}
        return result + sum(min(size, 2 * result) if is_part else size for size in sizes)

    def count(self, pattern: str) -> int:
        """Counts the instructions whose names match `pattern`."""
        return sum(bool(re.search(pattern, x.name)) for x in self._instructions)

    def _operands(self, each: Instruction) -> list[Instruction]:
        known = self._computations[each.computation]
        return [known[name] for name in each.operands if name in known]

    def _inside(self, each: Instruction) -> list[Instruction]:
        return [x for name, _ in self.bodies_of(each) for x in self._walk(name)]

    @functools.cached_property
    def _instructions(self) -> list[Instruction]:
        return list(self._walk(self._entry))

    def _walk(self, computation: str, runs: float = 1) -> Iterator[Instruction]:
        for each in self.instructions_of(computation):
            yield each._replace(runs=runs)
            for name, times in self.bodies_of(each):
                yield from self._walk(name, runs * times)

    def _trips(self, loop: Instruction) -> int:
        """Returns a loop's known or expected trip count, or else 1."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)"', loop.line):
            return int(known[1])
        if _attribute(loop.line, "op_name").endswith(f"{DECODING}/while"):
            return 1
        if expected := TRIPS_SCOPE.search(_attribute(loop.line, "op_name")):
            return int(expected[1])
        name = re.findall(r"condition=%?([\w.-]+)", loop.line)[0]
        condition = "\n".join(x.line for x in self.instructions_of(name))
        bounds = re.findall(r"[su]\d+\[\]\S* constant\((\d+)\)", condition)
        return int(bounds[0]) if len(bounds) == 1 and "direction=LT" in condition else 1

    def cycles(self) -> float:
        """Sums the TPU compiler's cycle estimates, which omit Pallas kernels and overlap."""
        return sum(
            int(cycles) * instruction.runs
            for instruction in self._instructions
            for cycles in re.findall(r'"estimated_cycles":"(\d+)"', instruction.line)
        )

    def product_flops(self) -> float:
        """Returns the FLOPs of one device's matmuls and `priced` kernels."""
        return sum((self.kernel_flops(x) + self._own_flops(x)) * x.runs for x in self._instructions)

    def kernel_flops(self, each: Instruction) -> float:
        """Returns a kernel's share of its scope's FLOPs. Equal result types mean a rerun."""
        if not (scope := each.kernel_scope):
            return 0
        siblings = self._computations[each.computation].values()
        parts = {x.result for x in siblings if x.kernel_scope == scope}
        return float(KERNEL_SCOPE.findall(scope)[-1]) / len(parts)

    def _own_flops(self, each: Instruction) -> float:
        summed = _CONTRACTED.search(each.line) if each.opcode in ("dot", "custom-call") else None
        if not summed or "fmha" in _attribute(each.line, "custom_call_target"):
            return 0
        result, operand = (_shape(x.result) for x in (each, self._operands(each)[0]))
        return 2.0 * math.prod(result) * math.prod(operand[dim] for dim in _numbers(summed[1]))

    def use_of(
        self, collective: Instruction, mesh: Mesh, slices: Sequence[int]
    ) -> CollectiveUse | None:
        """Describes one run of a collective. Returns None if no data moves between devices."""
        line = collective.line
        if collective.opcode.startswith(("send", "recv")):
            kind = _megascale(line, "transfer_type").lower().replace("_", "-")
            groups = [_peers_in_other_slices(line, slices)]
        else:
            kind = collective.opcode.removesuffix("-start")
            numbered = [i for i, x in enumerate(slices) if not self._is_per_slice or x == slices[0]]
            groups = [[numbered[i] for i in own] for own in _groups(line)] or [numbered]
        if all(len(group) == 1 for group in groups):
            return None
        nbytes = _bytes_of(collective)
        nbytes *= len(groups[0]) if collective.opcode == "reduce-scatter" else 1
        if kind == "all-reduce" and collective.computation.startswith("all-reduce-scatter"):
            kind = "reduce-scatter"
        crosses = any(len({slices[i] for i in group}) > 1 for group in groups)
        return CollectiveUse(kind, _axes_within(mesh, groups), crosses, 1, nbytes)

    @functools.cached_property
    def _is_per_slice(self) -> bool:
        """Whether device numbers are per slice, as in a program for several TPU slices."""
        return any("_xla_megascale" in instruction.line for instruction in self._instructions)

    def decoding_loop(self) -> str | None:
        """Returns the computation that `generate` runs for each token, if the program has one."""
        loops = (x for x in self.instructions_of() if x.opcode == "while")
        own = (x for x in loops if _attribute(x.line, "op_name").endswith(f"{DECODING}/while"))
        bodies = (name for loop in own for name, _ in self.bodies_of(loop))
        return max(bodies, key=lambda name: len(self.instructions_of(name)), default=None)

    def collectives(
        self, mesh: Mesh, slices: Sequence[int], computation: str | None = None
    ) -> list[CollectiveUse]:
        """Totals the collectives by kind and axes. `slices` has each device's slice index."""
        counts: defaultdict[tuple[str, Axes, bool], float] = defaultdict(float)
        sizes = counts.copy()
        for instruction in _distinct(list(self._walk(computation or self._entry))):
            if instruction.runs and (use := self.use_of(instruction, mesh, slices)):
                counts[use.kind, use.axes, use.crosses_slices] += instruction.runs
                sizes[use.kind, use.axes, use.crosses_slices] += use.bytes * instruction.runs
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        return [CollectiveUse(*key, math.ceil(counts[key]), round(sizes[key])) for key in order]


def _attribute(line: str, name: str) -> str:
    start = line.find(f'{name}="')
    return "" if start < 0 else line[start + len(name) + 2 : line.index('"', start + len(name) + 2)]


def _shape(text: str) -> list[int]:
    array = _ARRAY.search(text)
    return _numbers(array and array[3])


def _total_bytes(text: str) -> int:
    arrays = _ARRAY.findall(text)
    return sum(math.prod(_numbers(dims)) * int(bits or 8) // 8 for _, bits, dims in arrays)


def _distinct(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Yields each collective once, although XLA repeats an overlapped one in several fusions."""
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
    """Returns the first device of each slice in the first group. XLA numbers slices from 1."""
    firsts = [slices.index(own) for own in dict.fromkeys(slices)]
    named = re.match(r"\{([\d,]+)\}x", _megascale(line, "target"))
    peers = [firsts[(number - 1) % len(firsts)] for number in _numbers(named[1])] if named else []
    return peers if len(peers) > 1 else firsts


def _numbers(text: str | None) -> list[int]:
    return list(map(int, re.findall(r"\d+", text or "")))


def _groups(line: str) -> list[list[int]]:
    """Parses a collective's device groups: a list, a transposed range, or axes of a mesh."""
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


def _bytes_of(instruction: Instruction) -> int:
    opcode = instruction.opcode
    if opcode == "all-reduce-start" or not (opcode.endswith("-start") or opcode == "recv"):
        return _total_bytes(instruction.result)
    # Asynchronous ops return a tuple of their operands, their results and some bookkeeping.
    inside = re.sub(r"\{[^}]*\}", "", instruction.result).removeprefix("(")
    return max(map(_total_bytes, re.findall(r"\([^)]*\)|\w+\[[\d,]*\]", inside)))


def _axes_within(mesh: Mesh, groups: Sequence[Sequence[int]]) -> Axes:
    return tuple(
        name
        for name in mesh.axis_names
        if any(len({mesh.positions[device][name] for device in group}) > 1 for group in groups)
    )
