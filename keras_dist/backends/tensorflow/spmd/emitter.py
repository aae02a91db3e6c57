"""Writing a planned program as one function, with a copy of each op for each local device."""

import functools
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tensorflow.core.framework import attr_value_pb2

from keras_dist.backends.tensorflow.flops import trips_of
from keras_dist.backends.tensorflow.spmd import manual_ops, opdefs, padding, variable_ops
from keras_dist.backends.tensorflow.spmd.buckets import Buckets
from keras_dist.backends.tensorflow.spmd.builder import TRUE, Builder, Ref, Refs, dtypes_of
from keras_dist.backends.tensorflow.spmd.ir import (
    CONSTRAINT,
    OPAQUE,
    RESOURCE,
    TERMS,
    Block,
    Op,
    Value,
)
from keras_dist.backends.tensorflow.spmd.planner import Plan
from keras_dist.backends.tensorflow.spmd.rules.rule import Results, Site, unchanged
from keras_dist.backends.tensorflow.spmd.transfers import Network, Sharded, Window, local_shape
from keras_dist.backends.tensorflow.spmd.transport import Transfer, Waits
from keras_dist.backends.tensorflow.spmd.write_order import is_barrier
from keras_dist.core.collectives import Exchange
from keras_dist.core.op_rules import axes_of
from keras_dist.core.resharding import gathered_dims
from keras_dist.core.spec import Axes, Spec, used_axes, without
from keras_dist.core.types import Size

CPU_SHORTCUTS = "KERAS_DIST_CPU_SHORTCUTS"
"""An environment variable. If it is 0, CPU devices run the same program as accelerators."""
# Under `jit_compile` these give other numbers than their kernels, or have no kernel.
_NEEDS_XLA = tuple("Conv DepthwiseConv MaxPool AvgPool Stateless Xla".split())


@dataclass(frozen=True)
class Gather:
    """The record of an all-gather: an op takes an input less sharded than it was."""

    node: str
    op_type: str
    shape: tuple[Size, ...]
    nbytes: int
    """The bytes that one device holds afterwards."""
    from_variables: bool
    forced: bool
    """Whether the op cannot run on that sharding at all, as opposed to its inputs disagreeing."""


def shares_memory(devices: Sequence[str]) -> bool:
    """Whether the devices are CPUs, which share memory and cores within a process.

    If so, replicated results are computed once, and copies replace the slower collectives.
    """
    return all("CPU" in name for name in devices) and os.environ.get(CPU_SHORTCUTS) != "0"


class Emitter:
    def __init__(
        self, plan: Plan, devices: Sequence[str], library: list[Any], gathers: list[Gather]
    ) -> None:
        self.builder = Builder(library)
        self.refs: dict[Value, Refs] = {}
        """Each value's tensor on each device. A value computed once has the same one for all."""
        self._plan, self._mesh, self._devices, self._gathers = plan, plan.mesh, devices, gathers
        self.own = [index for index, name in enumerate(devices) if self.builder.is_own(name)]
        self._writers = {device: self.builder.on(devices[device]) for device in self.own}
        self._shares_memory = shares_memory(devices)
        self.network = Network(self.builder, plan.mesh, devices, self._shares_memory)
        self._resharded: dict[Hashable, Refs] = {}
        self._nodes: dict[Op, dict[int | None, list[str]]] = {}
        """The names of the nodes written for each op, by device, or under None if it runs once."""

    def emit(self, block: Block) -> list[Refs]:
        self._buckets = Buckets(block, self._plan)
        for op in block.ops:
            self.builder.label = op.name
            self._nodes[op] = {}
            if op.blocks:
                self._control_flow(op)
                continue
            by_device = self._terms(op) if op.type == TERMS else self._write(op, self._inputs(op))
            for index, value in enumerate(op.outputs):
                self.refs[value] = {device: own[index] for device, own in by_device.items()}
                if value.written_as:
                    written = Sharded(self.refs[value], value.dims, value.written_as)
                    self.refs[value] = self.network.reshard(written, value.spec)
                self._buckets.note_written(value)
        self.builder.label = "result"
        passed, results = (
            self._plan.passed_terms[block],
            zip(block.results, block.wanted, strict=True),
        )
        return [self._as_terms(*pair, passed.get(n, ())) for n, pair in enumerate(results)]

    def on_own_devices(self, refs: Refs) -> Refs:
        if refs[self.own[0]].dtype in OPAQUE:
            return refs
        return {device: on.fetch(refs[device]) for device, on in self._writers.items()}

    def _once(self, op: Op, local: Results) -> Results:
        return dict.fromkeys(self.own, self._node(op, None, local[self.own[0]]))

    def _write(self, op: Op, inputs: list[Refs]) -> Results:
        local = {device: [refs[device] for refs in inputs] for device in self.own}
        if op.type == CONSTRAINT:
            return {device: [ref] for device, ref in self.on_own_devices(inputs[0]).items()}
        if op.type == manual_ops.MANUAL:
            refs = manual_ops.write(op, inputs[0], self._mesh, self._writers, self.network)
            return {device: [ref] for device, ref in refs.items()}
        if op in self._plan.rules:
            return self._write_by_rule(op, local)
        if op in self._plan.accesses:
            return {device: self._container(op, device, own) for device, own in local.items()}
        if is_barrier(op) and len(self.own) < len(self._devices):
            return self._barrier_of_all(op)
        if not variable_ops.acts_on_shards(op) and not op.is_local:
            return self._once(op, local)
        if op.type in variable_ops.SCATTERS and (op.inputs[0].info.home or [()])[0]:
            for d, on in self._writers.items():
                local[d] = variable_ops.keep_own_rows(on, op, local[d], self._mesh, d)
        return {device: self._node(op, device, own) for device, own in local.items()}

    def _terms(self, op: Op) -> Results:
        refs = self._as_terms(op.inputs[0], op.wanted[0], op.outputs[0].spec[0])
        return {d: [on.op("ExpandDims", refs[d], on.ints(0))] for d, on in self._writers.items()}

    def _as_terms(self, value: Value, spec: Spec, axes: Axes, window: Window = None) -> Refs:
        """Devices along `axes` keep their own terms. Of a finished sum, only the first has any."""
        if not axes or value.info.absent:
            return self._laid_out(value, spec, window)
        pending = without(axes, without(axes, value.partial)) if value.reducer == "AddN" else ()
        if pending:
            terms = replace(value, partial=without(value.partial, pending))
            self.refs[terms], value = self.refs[value], terms
        refs = self._laid_out(value, spec, window)
        return {
            d: on.op("ZerosLike", refs[d])
            if self._mesh.shard_index(d, without(axes, pending))
            else refs[d]
            for d, on in self._writers.items()
        }

    def _barrier_of_all(self, op: Op) -> Results:
        """Writes a barrier across processes, which none passes if one has failed before it."""
        zeros = {device: on.const(np.zeros((), np.float32)) for device, on in self._writers.items()}
        everyone = Transfer(Exchange("all_reduce", self._mesh.axis_names), ())
        waits = {device: self._waits(op, device) for device in self.own}
        passed = self.network.collectives(everyone, zeros, waits)
        self._nodes[op] = {device: [ref.node] for device, ref in passed.items()}
        return {}

    def _write_by_rule(self, op: Op, local: Results) -> Results:
        split, rule = self._plan.splits[op], self._plan.rules[op]
        if any(map(self._mesh.pads, (value.dims for value in op.inputs), op.wanted)):
            for device, on in self._writers.items():
                local[device] = padding.neutralized(on, op, rule, local[device], self._mesh, device)
        run = functools.partial(self._node, op)
        site = Site(op, self._mesh, split, self._writers, self.network, local, run)
        if split and self._shares_memory and rule.lowering is unchanged and not rule.window:
            return self._once_for_each_shard(site, (*axes_of(split), *op.outputs[0].partial))
        if split or rule.window:
            return rule.lowering(site)
        computed = [index for index, value in enumerate(op.inputs) if value.info.const is None]
        first, last = local[self.own[0]], local[self.own[-1]]
        is_shared = len(self.own) > 1 or len(self._devices) == 1
        if computed and is_shared and all(first[index] == last[index] for index in computed):
            return self._once(op, local)  # Its inputs exist only once.
        if self._shares_memory and not op.outputs[0].partial:
            return self._once_for_each_shard(site, ())
        return unchanged(site)

    def _once_for_each_shard(self, site: Site, axes: Axes) -> Results:
        """Computes each distinct shard once, so replicas match though AddN sums in any order."""
        computed: dict[int, list[Ref]] = {}
        results = {}
        for device in self.own:
            if (shard := self._mesh.shard_index(device, axes)) not in computed:
                computed[shard] = site.run(device, site.inputs[device])
            results[device] = [x._replace(device=self._devices[device]) for x in computed[shard]]
        return results

    def _node(self, op: Op, device: int | None, inputs: list[Ref], attrs: Any = None) -> list[Ref]:
        """Writes the op itself on a device, or once, wherever its resources are."""
        attrs = attrs or op.attrs
        uses_resource = any(value.info.dtype == RESOURCE for value in op.inputs)
        place = self._devices[self.own[0] if device is None else device]
        place = "" if device is None and uses_resource else place
        if op.type == "AddN" and len(inputs) > 2 and inputs[0].dtype not in OPAQUE:
            # Its kernel starts from whichever buffer is free, so replicas would drift apart.
            on = self.builder.on(place)
            inputs = [functools.reduce(functools.partial(on.op, "AddV2"), inputs[:-1]), inputs[-1]]
            attrs = {**attrs, "N": attr_value_pb2.AttrValue(i=2)}
        write: Any = self.builder.node
        if op.xla and op.type.startswith(_NEEDS_XLA):
            write = functools.partial(self.builder.called_node, marks={"_XlaMustCompile": TRUE})
        elif op.xla and op in self._plan.rules:
            attrs = {**attrs, "_XlaCompile": TRUE}
        name, results = write(op.type, inputs, attrs, place, self._waits(op, device))
        self._nodes[op].setdefault(device, []).append(name)
        if op.stateful:
            self.builder.must_run(name)
        return results

    def _waits(self, op: Op, device: int | None) -> list[str]:
        names: list[str] = []
        for earlier in op.after:
            nodes = self._nodes.get(earlier, {})
            own = device is not None and device in nodes
            names += nodes[device] if own else [name for group in nodes.values() for name in group]
        return list(dict.fromkeys(names))

    def _inputs(self, op: Op) -> list[Refs]:
        rule = self._plan.rules.get(op)
        inputs: dict[int, Refs] = {}
        late = []
        for index, (value, wanted) in enumerate(zip(op.inputs, op.wanted, strict=True)):
            window = rule.window if rule and index == 0 else None
            gathers = self._note_gather(op, index, window)
            if axes := self._plan.passed_terms[op].get(index):
                inputs[index] = self._as_terms(value, wanted, axes, window)
            elif gathers and value.from_variables and rule and not window:
                late.append(index)
            else:
                inputs[index] = self._laid_out(value, wanted, window)
        # A weight is all-gathered anew for each use, and only once the op's other inputs are ready.
        # Otherwise the executor would all-gather every weight at the start of the step.
        computed = (i for i in inputs if op.inputs[i].producer and op.const(i) is None)
        others = [inputs[index] for index in computed]
        for index in late:
            after = {
                device: [refs[device].node for refs in others if ":" in refs[device].name]
                for device in self.own
            }
            inputs[index] = self._moved(op.inputs[index], op.wanted[index], None, after)
        return [inputs[index] for index in range(len(op.inputs))]

    def _note_gather(self, op: Op, index: int, window: Window) -> bool:
        value, kept = op.inputs[index], used_axes(op.wanted[index])
        lost = gathered_dims(value.spec, op.wanted[index])
        if not lost or value.info.const is not None:
            return False
        forced = not (op.type in (CONSTRAINT, manual_ops.MANUAL) or variable_ops.acts_on_shards(op))
        if rule := self._plan.rules.get(op):
            forced = any(rule.inputs[index][dim] is None for dim in lost)
        needed = op.outputs[0] if window else value
        nbytes = needed.nbytes // self._mesh.count(kept)
        gather = Gather(op.name, op.type, needed.dims, nbytes, value.from_variables, forced)
        self._gathers.append(gather)
        return True

    def _laid_out(self, value: Value, spec: Spec, window: Window = None) -> Refs:
        if value.info.const is not None:
            refs = {device: on.const(value.info.const) for device, on in self._writers.items()}
            if not any(spec) and not window:
                return refs
            value = Value(value.info, spec=value.replicated)
            self.refs[value] = refs
        same = value.spec == spec or not (any(value.spec) or any(spec))
        if value.info.absent or (same and not value.partial and not window):
            return self.refs[value]
        key = (value, spec, window and tuple(window))
        bucket = self._buckets.take_with(value) if same and not window else []
        if len(bucket) > 1:
            totals = self.network.all_reduce_together(list(map(self._sharded, bucket)))
            self._resharded.update(zip(((x, x.spec, None) for x in bucket), totals, strict=True))
        if key not in self._resharded:
            self._resharded[key] = self._moved(value, spec, window, None)
        return self._resharded[key]

    def _sharded(self, value: Value) -> Sharded:
        spec = value.spec if any(value.spec) else value.replicated
        return Sharded(self.refs[value], value.dims, spec, value.partial, value.reducer)

    def _moved(self, value: Value, spec: Spec, window: Window, after: Waits | None) -> Refs:
        source, spec = self._sharded(value), spec if any(spec) else value.replicated
        if window:
            return self.network.window(source, spec, window)
        return self.network.reshard(source, spec, after)

    def _container(self, op: Op, device: int, inputs: list[Ref]) -> list[Ref]:
        access, cell = self._plan.accesses[op], self._plan.container_cell(op)
        attrs = dict(op.attrs)
        holds_containers = "element_dtype" in attrs and attrs["element_dtype"].type in OPAQUE
        if any(cell.spec) and access.element_shape is not None and not holds_containers:
            sizes = local_shape(self._mesh, cell.shape or (), cell.spec)
            shape = [-1 if size is None else size for size in sizes]
            position = access.element_shape
            inputs[position] = self._writers[device].like(inputs[position], np.array(shape))
        if op.type == "OptionalGetValue":
            attrs |= opdefs.attr_values(op.type, {"output_shapes": [None]})
        return self._node(op, device, inputs, attrs)

    def _after_collectives(self, outputs: list[Ref]) -> list[Ref]:
        """Makes a loop's outputs wait for all devices' collectives, so that none is pruned."""
        latest = [name for names in self.network.collectives.latest.values() for name in names]
        first = self._writers[self.own[0]]
        return [
            first.op("Identity", x, after=latest)
            if latest and x.device == first.device and x.dtype not in OPAQUE
            else x
            for x in outputs
        ]

    def _control_flow(self, op: Op) -> None:
        """Writes one loop or conditional that carries all devices' values, except constants."""
        is_loop = op.type == "While"
        inputs = self._inputs(op)
        carried = [i for i, param in enumerate(op.blocks[0].params) if param.info.const is None]
        returned = [i for i, value in enumerate(op.outputs) if value.info.const is None]
        arguments = inputs if is_loop else inputs[1:]
        flat = [ref for index in carried for ref in self.on_own_devices(arguments[index]).values()]
        functions, has_collectives = [], False
        for block in op.blocks:
            inner = Emitter(self._plan, self._devices, self.builder.library, self._gathers)
            inner.builder.depth = self.builder.depth + 1
            for index in carried:
                inner.refs[block.params[index]] = {
                    device: inner.builder.param(ref.dtype, self._devices[device])
                    for device, ref in arguments[index].items()
                }
            results = inner.emit(block)
            if is_loop and block is op.blocks[0]:
                outputs = [results[0][self.own[0]]]
            else:
                own = (inner.on_own_devices(results[index]) for index in returned)
                outputs = [ref for refs in own for ref in refs.values()]
            if is_loop:
                outputs = inner._after_collectives(outputs)
            functions.append(inner.builder.finish(outputs))
            has_collectives |= inner.network.collectives.has_written
            runs = trips_of(op) if is_loop else 1
            for x in inner.network.sent:
                each = x.runs if is_loop else x.runs_in_a_round
                self.network.sent.append(x._replace(runs=x.runs * runs, runs_in_a_round=each))
        types = opdefs.attr_values("If", {"Tin": dtypes_of(flat), "Tout": dtypes_of(outputs)})
        if is_loop:
            attrs = {"T": types["Tin"], "cond": functions[0], "body": functions[1]}
            attrs["parallel_iterations"] = op.attrs["parallel_iterations"]
            if has_collectives:
                attrs["parallel_iterations"] = attr_value_pb2.AttrValue(i=1)
        elif op.type == "If":
            attrs = types | {"then_branch": functions[0], "else_branch": functions[1]}
            attrs["Tcond"] = op.attrs["Tcond"]
        else:
            attrs = types | {"branches": attr_value_pb2.AttrValue()}
            attrs["branches"].list.func.extend(function.func for function in functions)
        # Only lowered control flow can span devices.
        attrs["_lower_using_switch_merge"] = TRUE
        flat = flat if is_loop else [inputs[0][self.own[0]], *flat]
        waits, order = self._waits(op, None), self.network.collectives
        if has_collectives:
            waits += [name for names in order.latest.values() for name in names]
        name, flat_results = self.builder.node(op.type, flat, attrs, "", dict.fromkeys(waits))
        self._nodes[op][None] = [name]
        if has_collectives:
            order.latest, order.has_written = dict.fromkeys(self.own, (name,)), True
        if op.stateful or has_collectives:
            self.builder.must_run(name)
        remaining = iter(flat_results)
        for index in returned:
            refs = {d: next(remaining)._replace(device=self._devices[d]) for d in self.own}
            self.refs[op.outputs[index]] = refs
