"""Giving every value of a program its layout.

Layouts flow forwards from the arguments. A second pass runs backwards, and splits an op further
if all its users want only shards, so that masks, zeros and broadcasts are never made whole.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from keras_dist.backends.tensorflow.spmd import ir, manual_ops, variable_ops
from keras_dist.backends.tensorflow.spmd.containers import Access, access_of
from keras_dist.backends.tensorflow.spmd.ir import (
    CONSTRAINT,
    OPAQUE,
    TERMS,
    VARIANT,
    Block,
    Op,
    Value,
)
from keras_dist.backends.tensorflow.spmd.rules import rule_of
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule
from keras_dist.backends.tensorflow.spmd.splits import Splitter
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Split, axes_of, partial_axes, spec_under
from keras_dist.core.resharding import common_prefix
from keras_dist.core.spec import Axes, OpenSpec, Spec, close, pad, replicated, used_axes
from keras_dist.core.types import Size


@dataclass(eq=False)
class Cell:
    """One layout for values that must agree: a loop's state, or a container's elements."""

    shapes: list[ir.Shape] = field(default_factory=list)
    spec: Spec = ()
    fixed: bool = False
    members: list[Value] = field(default_factory=list)

    @property
    def shape(self) -> ir.Shape:
        return functools.reduce(ir.join_shapes, self.shapes) if self.shapes else None

    def spec_for(self, rank: int) -> Spec:
        return self.spec if any(self.spec) else replicated(rank)

    def admit(self, fit: Callable[[Sequence[Size], Spec], Spec], spec: Spec) -> bool:
        """Adds the axes of `spec` that fit. True if any did. It only grows, so planning ends."""
        shape = self.shape
        if self.fixed or shape is None or len(spec) != len(shape):
            return False
        old = self.spec_for(len(shape))
        taken = used_axes(old)
        added = (tuple(name for name in axes if name not in taken) for axes in spec)
        self.spec = fit(shape, tuple(a or b for a, b in zip(old, added, strict=True)))
        return self.spec != old


class Plan:
    """The layout of every value in a block, and the split of every op that has a rule."""

    def __init__(
        self, mesh: Mesh, block: Block, specs: list[Spec], static_only: bool, padded: Sequence[int]
    ) -> None:
        """Plans the block, given the layout of each parameter or, for a container, of its elements.

        `static_only` leaves tensors of unknown size whole, as those cannot go between processes.
        Only the sizes in `padded`, and those of padded variables, are ever split unevenly.
        """
        self.mesh, self._static_only = mesh, static_only
        self._padded = {*padded, *(size for x in block.params for size in _padded_sizes(mesh, x))}
        self._fit = functools.partial(mesh.fit, paddable=self._padded)
        self.rules: dict[Op, LoweredRule] = {}
        self.splits: dict[Op, Split] = {}
        self.passed_terms: defaultdict[Op | Block, dict[int, Axes]] = defaultdict(dict)
        """An op's inputs and a block's results that are taken as partial sums, and over what."""
        self.accesses: dict[Op, Access] = {}
        self._cells: dict[Value, Cell] = {}
        for value, spec in zip(block.params, specs, strict=True):
            if value.info.dtype not in (VARIANT, ir.RESOURCE):
                value.spec = pad(spec, value.rank)
        batch_axes = [name for value in block.params if value.spec for name in value.spec[0]]
        self._sequence_axes = set[str]()
        for op in block.walk():
            self._classify(op)
            if op.type == CONSTRAINT and op.outputs[0].rank:
                first, *rest = self._constrained(op, op.inputs[0].replicated)
                # Between the rows and the features of an activation lies its sequence.
                sequence = rest[0] if len(rest) == 2 and not rest[1] else ()
                batch_axes += first + sequence
                self._sequence_axes.update(sequence)
        self._splitter = Splitter(mesh, tuple(batch_axes), self._padded)
        for value, spec in zip(block.params, specs, strict=True):
            if value.info.dtype == VARIANT:
                self._fix(self.cell(value), spec)
        self._grew = True
        while self._grew:
            self._grew = False
            self._forward(block)
        # A DTensor's shards are even.
        block.wanted = [mesh.fit(x.dims, pad(x.spec, x.rank), tuple(padded)) for x in block.results]
        self._refine(block)

    def cell(self, value: Value) -> Cell:
        if value not in self._cells:
            self._cells[value] = Cell(members=[value])
        return self._cells[value]

    def _unite(self, values: Iterable[Value]) -> Cell:
        cells = sorted({self.cell(value): None for value in values}, key=lambda c: -len(c.members))
        for other in cells[1:]:
            cells[0].shapes += other.shapes
            cells[0].members += other.members
            self._cells.update(dict.fromkeys(other.members, cells[0]))
        return cells[0] if cells else Cell()

    def _fix(self, cell: Cell, spec: Spec) -> None:
        conflicts = cell.fixed and any(cell.spec + spec) and cell.spec != spec
        if conflicts or (any(spec) and None in cell.shapes):
            raise ValueError(
                "A list of sharded tensors passes from one tf.function to another that cannot "
                "take it sharded. Open the GradientTape inside the tf.function."
            )
        cell.spec, cell.fixed = spec, True

    def _classify(self, op: Op) -> None:
        containers = [value for value in op.inputs + op.outputs if value.info.dtype == VARIANT]
        access = access_of(op.type, [value.info for value in op.inputs], len(op.outputs))
        if op.blocks:
            self._link_blocks(op)
        elif access is not None:
            self.accesses[op] = access
            cell = self._unite(containers)
            element = _element_of(op, access)
            if element is not None:
                shape = element.info.shape if element.info.dtype not in OPAQUE else None
                cell.shapes.append(shape and shape[access.stacked :])
        elif (rule := rule_of(op)) is not None and not containers and not op.is_local:
            if not self._static_only or all(x.info.is_static for x in op.inputs + op.outputs):
                self.rules[op] = rule
        elif op.type != "FakeParam":
            for value in containers:
                self.cell(value).shapes.append(None)  # The op needs whole elements.

    def _link_blocks(self, op: Op) -> None:
        arguments = op.inputs if op.type == "While" else op.inputs[1:]
        for index, argument in enumerate(arguments):
            if argument.info.dtype == VARIANT:
                self._unite([argument, *(block.params[index] for block in op.blocks)])
        for index, output in enumerate(op.outputs):
            if output.info.dtype == VARIANT:
                self._unite([output, *self._sources(op, index)])
            elif output.info.dtype not in OPAQUE:
                self.cell(output).shapes.append(output.info.shape)

    @staticmethod
    def _sources(op: Op, index: int) -> list[Value]:
        """Returns the values that can become a loop's or conditional's result."""
        if op.type == "While":
            return [op.inputs[index], op.blocks[1].results[index]]
        return [block.results[index] for block in op.blocks]

    def _forward(self, block: Block) -> None:
        for value in block.results:
            value.spec = value.spec or value.replicated
        for op in block.ops:
            for value in op.inputs:
                value.spec = value.spec or value.replicated
            op.wanted = [value.replicated for value in op.inputs]
            variable = [value.from_variables for value in op.inputs if value.info.const is None]
            for value in op.outputs:
                value.spec, value.partial = value.replicated, ()
                value.from_variables = op.type == "ReadVariableOp" or all(variable or [False])
            if op in self.rules:
                self._apply(op, self._splitter.choose(op, self.rules[op]))
                if op.type == "Reshape":
                    self._keep_tokens_split(op.inputs[0], op.outputs[0])
            elif op in self.accesses:
                self._container(op, self.accesses[op])
            elif op.blocks:
                self._control_flow(op)
            elif op.type == manual_ops.MANUAL:
                op.wanted[0] = manual_ops.end_spec(op, "enter") or op.wanted[0]
                op.outputs[0].spec = manual_ops.end_spec(op, "leave") or op.outputs[0].replicated
            elif op.is_local:
                _check_stays_local(op)
            elif op.type == TERMS:
                asked = close(terms_spec(op), ((), *op.inputs[0].spec))
                op.outputs[0].spec = self.mesh.without_unit_axes(
                    self._fit(op.outputs[0].dims, asked)
                )
                op.wanted[0] = op.outputs[0].spec[1:]
            elif op.type == CONSTRAINT:
                op.wanted[0] = op.outputs[0].spec = self._constrained(op, op.inputs[0].spec)
            elif variable_ops.acts_on_shards(op):
                op.wanted = variable_ops.wanted_specs(op)
                if op.type == "ReadVariableOp":
                    op.outputs[0].spec = op.inputs[0].info.home or ()

    def _constrained(self, op: Op, current: Spec) -> Spec:
        value, asked = op.inputs[0], json.loads(op.attrs["spec"])
        if asked is None or len(asked) != value.rank or value.info.dtype in OPAQUE:
            return current
        known = self.mesh.sizes
        spec = tuple(None if x is None else tuple(n for n in x if n in known) for x in asked)
        return self.mesh.without_unit_axes(self._fit(value.dims, close(spec, current)))

    def _apply(self, op: Op, split: Split) -> None:
        rule = self.rules[op]
        self.splits[op] = split
        op.wanted = [spec_under(split, dims) for dims in rule.inputs]
        passed = op.inputs[0].partial if self._can_pass_partial_sums(op) else ()
        self.passed_terms[op] = dict.fromkeys(range(len(_terms(op))), passed) if passed else {}
        for dims, value in zip(rule.outputs, op.outputs, strict=True):
            value.spec = spec_under(split, dims)
            value.partial = passed + (partial_axes(split, dims) if rule.reducer else ())
            value.reducer = rule.reducer or "AddN"

    def _keep_tokens_split(self, before: Value, after: Value) -> None:
        """Moves the sequence's axes from the features back to the tokens after a reshape.

        Merging or splitting batch and sequence puts them there, which replicates the next matmul.
        """
        after.written_as = ()
        if {before.rank, after.rank} != {2, 3} or before.dims[-1] != after.dims[-1]:
            return
        *outer, tokens, features = after.spec
        of_tokens = self._sequence_axes.intersection(before.spec[-2])
        moved = tuple(name for name in features if name in of_tokens)
        spec = *outer, tokens + moved, tuple(name for name in features if name not in moved)
        is_activation = not before.from_variables and not after.partial
        if moved and is_activation and self.mesh.fit(after.dims, spec) == spec:
            after.written_as, after.spec = after.spec, spec

    def _can_pass_partial_sums(self, op: Op) -> bool:
        """Whether to add up terms first and reduce across devices once, later."""
        rule = self.rules[op]
        terms = _terms(op)
        return rule.linear and all(
            term.partial
            and (term.partial, term.reducer, term.uses) == (terms[0].partial, "AddN", 1)
            and term.spec == wanted
            and not set(term.partial) & set(axes_of(self.splits[op]))
            for term, wanted in zip(terms, op.wanted, strict=False)
        )

    def _container(self, op: Op, access: Access) -> None:
        element = _element_of(op, access)
        if element is None:
            return
        cell = self.container_cell(op)
        if access.writes is not None:
            self._grew |= cell.admit(self._fit, element.spec[access.stacked :])
        spec = replicated(access.stacked) + cell.spec if any(cell.spec) else element.replicated
        if access.writes is not None:
            op.wanted[access.writes] = spec
        else:
            element.spec = spec

    def container_cell(self, op: Op) -> Cell:
        return self.cell(next(v for v in op.inputs + op.outputs if v.info.dtype == VARIANT))

    def _control_flow(self, op: Op) -> None:
        is_loop = op.type == "While"
        first = 0 if is_loop else 1
        if (op.blocks[0].results if is_loop else op.inputs)[0].info.varying:
            raise ValueError(
                f"The condition of {op.name!r} is local to a manual region, but on TensorFlow all "
                "devices take one branch. Reduce it over the devices first, or use ops.where."
            )
        for index, argument in enumerate(op.inputs[first:]):
            spec = argument.spec
            if is_loop and argument.info.dtype not in OPAQUE:
                spec = self._agree(op.outputs[index], [argument])
            op.wanted[first + index] = spec if any(spec) else argument.replicated
            for block in op.blocks:
                param = block.params[index]
                unchanged = not is_loop or op.blocks[1].results[index] is op.blocks[1].params[index]
                param.spec = spec if any(spec) else param.replicated
                param.from_variables = argument.from_variables and unchanged
        for block in op.blocks:
            self._forward(block)
        for index, output in enumerate(op.outputs):
            if output.info.dtype not in OPAQUE:
                output.spec = self._agree(output, self._sources(op, index))
        for block in op.blocks:
            is_condition = is_loop and block is op.blocks[0]
            block.wanted = [
                output.spec if any(output.spec) and not is_condition else result.replicated
                for output, result in zip(op.outputs, block.results, strict=False)
            ]

    def _agree(self, output: Value, sources: list[Value]) -> Spec:
        cell = self.cell(output)
        for source in sources:
            self._grew |= cell.admit(self._fit, source.spec)
        return cell.spec_for(output.rank)

    def _refine(self, block: Block) -> None:
        """Walks backwards, and shards an op further if all its users want only shards."""
        wishes: defaultdict[Value, list[Spec]] = defaultdict(list)
        for value, spec in zip(block.results, block.wanted, strict=True):
            wishes[value].append(spec)
        for op in reversed(block.ops):
            rule = self.rules.get(op)
            result = op.outputs[0] if rule and len(op.outputs) == 1 else None
            if rule and result and wishes[result] and not result.written_as:
                shared = tuple(map(common_prefix, zip(*wishes[result], strict=True)))
                old = self.splits[op]
                new = self._splitter.extend(op, rule, old, rule.outputs[0], shared, result.partial)
                if new != old:
                    self.splits[op] = new
                    op.wanted = [spec_under(new, dims) for dims in rule.inputs]
                    result.spec = spec_under(new, rule.outputs[0])
            for value, spec in zip(op.inputs, op.wanted, strict=True):
                wishes[value].append(spec if len(spec) == value.rank else value.replicated)
            for inner in op.blocks:
                self._refine(inner)


def terms_spec(op: Op) -> OpenSpec:
    return tuple(None if axes is None else tuple(axes) for axes in json.loads(op.attrs["spec"]))


def _padded_sizes(mesh: Mesh, variable: Value) -> list[int]:
    shape = (variable.info.content.shape if variable.info.content else None) or ()
    pairs = zip(shape, variable.info.home or (), strict=False)
    return [size for size, axes in pairs if size and size % mesh.count(axes)]


def _check_stays_local(op: Op) -> None:
    shards_it = op.type == CONSTRAINT and any(json.loads(op.attrs["spec"]) or ())
    if shards_it or variable_ops.acts_on_shards(op):
        raise ValueError(
            f"{op.name!r} gets a tensor that is local to a manual region, such as the gradient of "
            "a variable that a loop's body there reads by itself. Bring that variable into the "
            "region with keras_dist.enable_manual_sharding."
        )


def _terms(op: Op) -> list[Value]:
    return op.inputs if op.type.startswith(("Add", "Sub")) else op.inputs[:1]


def _element_of(op: Op, access: Access) -> Value | None:
    """Returns the tensor that the op writes or reads. None for a container, which shares a cell."""
    element = None
    if access.writes is not None:
        element = op.inputs[access.writes]
    elif access.reads is not None:
        element = op.outputs[access.reads]
    return None if element is None or element.info.dtype == VARIANT else element
