"""Running a function or a single op on DTensors, through the partitioner."""

import json
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import is_spread
from keras_dist.backends.tensorflow import meshes, reports, tensors
from keras_dist.backends.tensorflow.spmd import groups, opdefs
from keras_dist.backends.tensorflow.spmd.builder import Builder
from keras_dist.backends.tensorflow.spmd.emitter import Gather
from keras_dist.backends.tensorflow.spmd.inference import constant, is_foldable
from keras_dist.backends.tensorflow.spmd.ir import CONSTRAINT_ATTR, RESOURCE, VARIANT, Value
from keras_dist.backends.tensorflow.spmd.program import Operand, Program
from keras_dist.backends.tensorflow.spmd.reader import Reader, Source
from keras_dist.backends.tensorflow.spmd.variable_ops import SHARDED_CAPTURE
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.padding import corner
from keras_dist.core.spec import OpenSpec, replicated
from keras_dist.core.types import Tensor
from keras_dist.runtime.scoped import Scoped

_IS_CONST = "_keras_dist_is_const"
# Op arguments with these names configure the op, so a program is specialized to their values.
_SETTINGS = frozenset(
    """
    alg axis begin block_shape crops depth dim dimension dims end fft_length filter_sizes
    input_sizes k multiples num_segments orig_input_shape output_shape paddings perm
    reduction_indices shape size size_indices size_splits split_dim strides
    """.split()
)


class Programs:
    """A thread-safe LRU cache of partitioned programs."""

    def __init__(self, limit: int) -> None:
        self._lock = threading.RLock()
        self.by_key: cachetools.LRUCache[Hashable, Program] = cachetools.LRUCache(limit)

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        with self._lock:
            return self.by_key.get(key) or self.by_key.setdefault(key, make())


_op_programs = Programs(limit=4096)
_function_programs: weakref.WeakKeyDictionary[Any, Programs] = weakref.WeakKeyDictionary()
"""The programs of each traced graph. Weak keys free them along with their model."""

observed: Scoped[list[Program] | None] = Scoped(None)
"""A list that collects each newly partitioned program, for tests and benchmarks to inspect."""


class Call:
    """The arguments of one call, unpacked into shards, and the cache key of their program."""

    def __init__(
        self, args: Sequence[Tensor], mesh: Mesh | None = None, const: Sequence[bool] = ()
    ) -> None:
        found = [tensors.shards_of(arg) for arg in args]
        self.mesh = mesh or _common_mesh(found)
        self.flat: list[Any] = []
        self._arguments: list[Any] = []
        is_shared = len(meshes.own_devices(self.mesh)) < len(self.mesh.devices)
        # A failed run may have left data under its collectives' keys, so its program is not reused.
        keys: list[Hashable] = [self.mesh, groups.failures[is_shared]]
        for index, (arg, shards) in enumerate(zip(args, found, strict=True)):
            is_const = (const and const[index]) or _IS_CONST in arg.__dict__
            if shards and not is_const and shards.placement.mesh == self.mesh:
                self.flat += shards.parts
                self._arguments.append(shards.operand)
                keys.append(shards.key)
                continue
            plain = to_plain(arg)
            info = tensors.describe(plain)
            if is_const and is_foldable(info):
                info = constant(plain.numpy(), info.dtype)
            self.flat.append(plain)
            self._arguments.append(Operand(info, (), plain.device))
            keys.append((info.key, plain.device))
        self.key = tuple(keys)

    def partition(
        self, source: Source, reader: Reader, layer: str = "", padded: Sequence[int] = ()
    ) -> Program:
        block = reader.read(source, [argument.info for argument in self._arguments])
        program = Program(block, self._arguments, self.mesh, padded)
        reports.report_gathers(program.gathers, layer)
        if (programs := observed.get()) is not None:
            programs.append(program)
        return program

    def run(self, program: Program) -> list[Tensor]:
        flat = iter(program(self.flat))
        results = []
        for operand in program.results:
            if operand.device is None:
                parts = [next(flat) for _ in meshes.own_devices(self.mesh)]
                results.append(tensors.pack(parts, self.mesh, operand))
            else:
                results.append(next(flat))
                # A forward function hands shapes and axes to its gradient function.
                if operand.info.const is not None and results[-1].dtype.is_integer:
                    setattr(results[-1], _IS_CONST, True)
        return results


def _common_mesh(found: Sequence[tensors.Shards | None]) -> Mesh:
    """Returns the variables' mesh, or else the first tensor's. Other tensors move via the host."""
    placed = [shards for shards in found if shards]
    homes = {s.placement.mesh: None for s in placed if s.operand.info.dtype == RESOURCE}
    if len(homes) > 1:
        raise ValueError(
            f"One tf.function uses variables on the meshes {' and '.join(map(str, homes))}. "
            "Move its models to one distribution with keras_dist.distribute(model, distribution)."
        )
    return next(iter(homes), None) or placed[0].placement.mesh


def _registered(name: str) -> Source:
    return Source(context.get_function_def(name), None)


def sources_of(function: Any) -> Callable[[str], Source]:
    """Returns a lookup by name of an `AtomicFunction` and of every function that it calls."""
    callees, pending = {}, [function]
    while pending:
        callee = pending.pop()
        # A function of the older kind has no graph, and is found in the runtime's library.
        if hasattr(callee, "children") and tf.compat.as_str(callee.name) not in callees:
            callees[tf.compat.as_str(callee.name)] = callee
            pending += callee.children

    def find(name: str) -> Source:
        if name not in callees:
            return _registered(name)
        return Source(callees[name].cached_definition, callees[name]._cached_graph)

    return find


def partition_function(function: Any, call: Call, padded: Sequence[int] = ()) -> Program:
    find = sources_of(function)
    return call.partition(find(tf.compat.as_str(function.name)), Reader(find), padded=padded)


def run_function(function: Any, args: Sequence[Tensor]) -> list[Tensor]:
    call = Call(args)
    graph = function._cached_graph
    programs = _op_programs if graph is None else _function_programs.setdefault(graph, Programs(32))
    key = (function.name, len(function.function_type.flat_outputs), call.key)
    return call.run(programs.get(key, lambda: partition_function(function, call)))


def run_op(
    op_type: str, args: Sequence[Tensor], settings: dict[str, Any], mesh: Mesh | None = None
) -> list[Tensor]:
    """Runs an eager op. `settings` are its attributes, as Python values."""
    constraint = settings.pop(CONSTRAINT_ATTR, None)
    attrs = opdefs.complete_attrs(op_type, opdefs.attr_values(op_type, settings))
    names = opdefs.flat_args(opdefs.op_def(op_type).input_arg, attrs)
    const = [name in _SETTINGS and tf.as_dtype(dtype).is_integer for name, _, dtype in names]
    call = Call(args, mesh, const)

    def partition() -> Program:
        builder = Builder([])
        params = [builder.param(dtype, "") for _, _, dtype in names]
        _, results = builder.node(op_type, params, attrs, "")
        if constraint is not None:
            builder.function.node_def[0].attr[CONSTRAINT_ATTR].s = constraint
        builder.finish(results)
        layer = compat.current_path() or reports.NO_LAYER
        return call.partition(Source(builder.function, None), Reader(_registered), layer)

    key = (op_type, opdefs.frozen(attrs), constraint, call.key)
    return call.run(_op_programs.get(key, partition))


def relayout(x: tf.Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
    settings = {"T": x.dtype.as_datatype_enum, CONSTRAINT_ATTR: json.dumps(spec).encode()}
    return run_op("Identity", [x], settings, mesh)[0]


def report_eager_gathers(op_type: str, args: Sequence[Tensor]) -> None:
    """Reports a layer's all-gathers for an op with no rule. Outside layers they are intended."""
    layer = compat.current_path()
    gathers = []
    for arg in args if layer else ():
        shards = tensors.shards_of(arg)
        if shards and any(shards.operand.spec):
            value = Value(shards.operand.info)
            gathers.append(Gather("", op_type, value.dims, value.nbytes, False, forced=True))
    reports.report_gathers(gathers, layer)


def _check_is_global(shards: tensors.Shards) -> None:
    if shards.operand.info.varying:
        raise ValueError(
            "A tensor in a manual region differs between devices, and has no one value."
        )


def to_host(tensor: tf.Tensor, shards: tensors.Shards) -> Any:
    _check_is_global(shards)
    mesh, spec = shards.placement.mesh, shards.placement.spec
    if not mesh.splits(spec):
        return shards.parts[0]._numpy()
    shape = tensor._shape_tuple()
    if is_spread(shards.placement):
        label = f"a gather of an array of shape {shape}"
        with backend().processes.around_gather(label), context.eager_mode():
            return relayout(tensor, mesh, replicated(len(shape)))._numpy()
    return joined(shards.parts, shape, shards.placement)


def joined(parts: Sequence[Tensor], shape: Sequence[int], placement: Placement) -> np.ndarray:
    """Assembles the whole array, without padding. This process must hold every shard."""
    mesh, result = placement.mesh, np.empty(shape, parts[0].dtype.as_numpy_dtype)
    boxes = (mesh.box(index, shape, placement.spec) for index in meshes.own_devices(mesh))
    pairs = zip(boxes, parts, strict=True)
    for box, part in {repr(box): (box, part) for box, part in pairs}.values():
        result[box] = part._numpy()[corner(result[box].shape)]
    return result


def to_plain(tensor: tf.Tensor) -> Any:
    """Returns an ordinary tensor with the same value, cut off from any gradient tape."""
    shards = tensors.shards_of(tensor) if isinstance(tensor, ops.EagerTensor) else None
    if shards is None:
        return tensor
    _check_is_global(shards)
    if shards.operand.info.dtype == VARIANT and any(shards.operand.spec):
        raise ValueError("This op cannot take a list of sharded tensors. Stack the list first.")
    if not shards.placement.mesh.splits(shards.placement.spec):
        return shards.parts[0]
    if shards.operand.info.dtype == RESOURCE:
        raise ValueError(SHARDED_CAPTURE)
    with tf.device("/device:CPU:0"):
        return tf.constant(to_host(tensor, shards))
