"""A function partitioned for particular arguments, ready to run."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context, execute

from keras_dist.backends.tensorflow.spmd.builder import process_of
from keras_dist.backends.tensorflow.spmd.emitter import Emitter, Gather
from keras_dist.backends.tensorflow.spmd.ir import RESOURCE, VARIANT, Block, Info
from keras_dist.backends.tensorflow.spmd.planner import Plan
from keras_dist.backends.tensorflow.spmd.reader import Reader, Source
from keras_dist.backends.tensorflow.spmd.write_order import order_writes
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec, pad
from keras_dist.core.types import Tensor


class Operand(NamedTuple):
    """An argument or result of a program."""

    info: Info
    spec: Spec
    """Its layout. For a container, that of its elements."""
    device: str | None = None
    """Where it is, if it is an ordinary tensor and not one shard on each device."""


class Program:
    def __init__(
        self,
        source: Source,
        arguments: Sequence[Operand],
        mesh: Mesh,
        devices: Sequence[str],
        reader: Reader,
    ) -> None:
        block = reader.read(source, [argument.info for argument in arguments])
        block.prune()
        plan = _plan(block, arguments, mesh, len(set(map(process_of, devices))) > 1)
        self.gathers: list[Gather] = []
        computed = [value for op in block.walk() for value in op.outputs]
        self.layouts = {(value.dims, value.spec) for value in computed}
        self.largest_replicated = max((v.nbytes for v in computed if not any(v.spec)), default=0)
        """The bytes of the largest tensor that is computed in one piece."""
        self.sharded_op_types = {op.type for op, split in plan.splits.items() if split}

        order_writes(block, plan)
        library: list[Any] = []
        emitter = Emitter(plan, devices, library, self.gathers)
        builder = emitter.builder
        for value, argument in zip(block.params, arguments, strict=True):
            if argument.device is None:
                emitter.refs[value] = [builder.param(value.info.dtype, d) for d in devices]
            else:
                param = builder.param(value.info.dtype, "")._replace(device=argument.device)
                emitter.refs[value] = emitter.everywhere(param)
        self.results: list[Operand] = []
        flat = []
        for value, spec, refs in zip(block.results, block.wanted, emitter.emit(block), strict=True):
            if value.info.dtype == VARIANT:
                spec = plan.cell(value).spec
            own = emitter.own(refs)
            is_single = (
                len(own) > 1 and len(set(own)) == 1 and not any(spec) and not value.info.varying
            )
            once = value.info.const is not None or is_single
            self.results.append(Operand(value.info, spec, own[0].device if once else None))
            flat += own[:1] if once else emitter.own(emitter.on_own_devices(refs))
        builder.finish(flat)
        self.definition = builder.function
        self._result_count = len(flat)
        for function in library:
            context.context().add_function_def(function)
        names = [function.signature.name for function in library]
        weakref.finalize(self, _unregister, names).atexit = False

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        """Takes and returns all the shards of each operand in turn."""
        ctx = context.context()
        options = tuple(x for pair in ctx.function_call_options.as_attrs().items() for x in pair)
        name = self.definition.signature.name
        with ctx.device(None):
            return execute.quick_execute(name, self._result_count, tensors, options, ctx) or []


def _plan(block: Block, arguments: Sequence[Operand], mesh: Mesh, static_only: bool) -> Plan:
    elements = {}
    for value, argument in zip(block.params, arguments, strict=True):
        if value.info.dtype == VARIANT:
            elements[value] = argument.spec
        elif value.info.dtype != RESOURCE:
            value.spec = pad(argument.spec, value.rank)
    plan = Plan(mesh, block, elements, static_only)
    plan.refine(block)
    return plan


def _unregister(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(tf.errors.OpError):
            context.remove_function(name)
