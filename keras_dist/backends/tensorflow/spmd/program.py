"""A function partitioned for particular arguments, ready to run."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context, execute

from keras_dist.backends.scopes import is_dry_run
from keras_dist.backends.tensorflow import meshes
from keras_dist.backends.tensorflow.memory import temporary_bytes
from keras_dist.backends.tensorflow.spmd import replica_sums
from keras_dist.backends.tensorflow.spmd.builder import Ref, process_of
from keras_dist.backends.tensorflow.spmd.emitter import Emitter, Gather
from keras_dist.backends.tensorflow.spmd.failures import ending_together
from keras_dist.backends.tensorflow.spmd.ir import VARIANT, Block, Info
from keras_dist.backends.tensorflow.spmd.planner import Plan
from keras_dist.backends.tensorflow.spmd.write_order import order_writes
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec, used_axes
from keras_dist.core.types import Tensor


class Operand(NamedTuple):
    """An argument or result of a program."""

    info: Info
    spec: Spec
    """Its layout. For a container, that of its elements."""
    device: str | None = None
    """Its device, if it is an ordinary tensor and not one shard on each device."""


class Program:
    def __init__(
        self, block: Block, arguments: Sequence[Operand], mesh: Mesh, padded: Sequence[int]
    ) -> None:
        """Partitions the block. Results may have uneven shards only for the sizes in `padded`."""
        devices = meshes.device_names(mesh)
        block.prune()
        self._spans_processes = len(set(map(process_of, devices))) > 1
        plan = Plan(mesh, block, [x.spec for x in arguments], self._spans_processes, padded)
        replica_sums.keep_pending(plan, block)
        self.gathers: list[Gather] = []
        computed = [value for op in block.walk() for value in op.outputs]
        self.layouts = {(value.dims, value.spec) for value in computed}
        self.largest_replicated = max((v.nbytes for v in computed if not any(v.spec)), default=0)
        """The bytes of the largest tensor that is computed in one piece."""
        self.sharded_op_types = {op.type for op, split in plan.splits.items() if split}

        self.temporary_bytes = 0
        """The estimated peak bytes of intermediates on one device. Only a dry run sets it."""
        if is_dry_run():
            self.temporary_bytes = temporary_bytes(block, lambda x: mesh.count(used_axes(x.spec)))

        order_writes(block, plan, ends_together=self._spans_processes)
        library: list[Any] = []
        emitter = Emitter(plan, devices, library, self.gathers)
        builder = emitter.builder
        for value, argument in zip(block.params, arguments, strict=True):
            dtype = value.info.dtype
            if argument.device is None:
                emitter.refs[value] = {d: builder.param(dtype, devices[d]) for d in emitter.own}
            else:
                param = builder.param(dtype, "")._replace(device=argument.device)
                emitter.refs[value] = dict.fromkeys(emitter.own, param)
        self.results: list[Operand] = []
        flat: list[Ref] = []
        for value, spec, refs in zip(block.results, block.wanted, emitter.emit(block), strict=True):
            if value.info.dtype == VARIANT:
                spec = plan.cell(value).spec
            own = list(refs.values())
            is_single = len(own) > 1 and len(set(own)) == 1 and not any(spec)
            once = value.info.const is not None or (is_single and not value.info.varying)
            self.results.append(Operand(value.info, spec, own[0].device if once else None))
            flat += own[:1] if once else emitter.on_own_devices(refs).values()
        builder.finish(flat)
        self.definition, self.sent = builder.function, emitter.network.sent
        self._has_collectives = emitter.network.collectives.has_written
        self._lock, self._result_count = threading.Lock(), len(flat)
        for function in library:
            context.context().add_function_def(function)
        names = [function.signature.name for function in library]
        weakref.finalize(self, _unregister, names).atexit = False

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        """Runs the program. Both lists are flat: all the shards of one operand, then the next's."""
        if not self._has_collectives:
            return self._execute(tensors, None)
        # Two runs at once would share their collectives' keys.
        with self._lock, ending_together(self._spans_processes) as cancellation:
            return self._execute(tensors, cancellation)

    def _execute(self, tensors: list[Tensor], cancellation: Any) -> list[Tensor]:
        ctx = context.context()
        attrs = ctx.function_call_options.as_attrs()
        attrs["config_proto"] = _keeping_sums(attrs["config_proto"])
        options = tuple(x for pair in attrs.items() for x in pair)
        arguments = self.definition.signature.name, self._result_count, tensors, options, ctx
        with ctx.device(None):
            if cancellation is None:
                return execute.quick_execute(*arguments) or []
            return execute.execute_with_cancellation(*arguments, cancellation) or []


@functools.cache
def _keeping_sums(config: bytes) -> bytes:
    """Turns off Grappler's arithmetic pass, whose AddN sums in another order on each replica."""
    parsed = tf.compat.v1.ConfigProto.FromString(config)
    rewrites = parsed.graph_options.rewrite_options
    rewrites.arithmetic_optimization = rewrites.OFF
    return parsed.SerializeToString()


def _unregister(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(tf.errors.OpError):
            context.remove_function(name)
